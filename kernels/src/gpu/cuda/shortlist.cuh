// A partial top-k of the logits. A block sorts one span of a row with a bitonic network, and lists the highest.
#pragma once
#include "basics.cuh"

constexpr u32 SHORTLIST_THREADS = 256, SHORTLIST_SPAN = 2048, SHORTLIST_KEPT = 64;

struct Candidate {
    u32 token;
    float logit;
};

struct ShortlistArgs {
    const float* logits;
    Candidate* out;
    u32 width, spans;
};

// Rises with the value, and is never zero.
DEVICE u32 logit_rank(float logit) {
    const u32 size = as_bits(logit) & 0x7fffffff;
    if (!is_finite(logit)) return 0xffffffff;
    return as_bits(logit) == size ? 0x80000000 + size : 0x80000000 - size;
}

KERNEL(shortlist, SHORTLIST_THREADS, ShortlistArgs) {
    // The rank, and below it the token's complement, so that the earlier of two equal logits has the greater key.
    SHARED u64 keys[SHORTLIST_SPAN];
    const float* row = args.logits + (u64)block_x() * args.width;
    for (u32 i = thread_index(); i < SHORTLIST_SPAN; i += SHORTLIST_THREADS) {
        const u32 token = block_y() * SHORTLIST_SPAN + i;
        keys[i] = (u64)(token < args.width ? logit_rank(row[token]) : 0) << 32 | ~token;
    }
    sync_block();
    NO_UNROLL for (u32 run = 2; run <= SHORTLIST_SPAN; run *= 2) {
        NO_UNROLL for (u32 gap = run / 2; gap > 0; gap /= 2) {
            for (u32 pair = thread_index(); pair < SHORTLIST_SPAN / 2; pair += SHORTLIST_THREADS) {
                const u32 low = 2 * pair - (pair & (gap - 1));
                const u64 first = keys[low], second = keys[low + gap];
                const bool falls = (low & run) == 0;
                if ((first < second) == falls) {
                    keys[low] = second;
                    keys[low + gap] = first;
                }
            }
            sync_block();
        }
    }
    if (thread_index() >= SHORTLIST_KEPT) return;
    const u32 token = least(~(u32)keys[thread_index()], args.width - 1);
    args.out[(block_x() * args.spans + block_y()) * SHORTLIST_KEPT + thread_index()] = {token, row[token]};
}
