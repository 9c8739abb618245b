// Choosing experts, and sorting the choices.
#pragma once
#include "basics.cuh"

constexpr u32 MAX_EXPERTS = 1024, ROUTING_THREADS = 256;

struct ClaimArgs {
    Choice* choices;
    const u32* slots;
    Choice *taken, *left;
    u32 count, padding;
};

DEVICE void store_claimed(const ClaimArgs& args, u32 index, Choice choice, bool present) {
    args.taken[index] = {present ? choice.expert : ELSEWHERE, choice.weight};
    args.left[index] = {present ? ELSEWHERE : choice.expert, choice.weight};
}

KERNEL(claim, ROUTING_THREADS, ClaimArgs) {
    const u32 index = block_x() * ROUTING_THREADS + thread_index();
    if (index >= args.count) return;
    const Choice choice = args.choices[index];
    store_claimed(args, index, choice, choice.expert != ELSEWHERE && args.slots[choice.expert] != ABSENT);
}

struct RouteArgs {
    const float* scores;
    // The choices go here. If there are slots, they are claimed too.
    ClaimArgs claim;
    u32 experts, used, normalize, padding;
};

// A block per row. Each expert counts those that beat it, which takes no round per choice.
KERNEL(route, ROUTING_THREADS, RouteArgs) {
    SHARED Quad<float> quads[MAX_EXPERTS / 4];
    SHARED u32 ranked[MAX_EXPERTS];
    SHARED bool present[MAX_EXPERTS];
    SHARED float scratch[ROUTING_THREADS / WARP];
    float* scores = (float*)quads;
    const u32 padded = (args.experts + 3) / 4 * 4;
    for (u32 expert = thread_index(); expert < padded; expert += ROUTING_THREADS) {
        const bool real = expert < args.experts;
        present[expert] = real && args.claim.slots && args.claim.slots[expert] != ABSENT;
        scores[expert] = real ? larger(args.scores[(u64)block_x() * args.experts + expert], LOWEST) : LOWEST;
    }
    sync_block();
    for (u32 expert = thread_index(); expert < args.experts; expert += ROUTING_THREADS) {
        const float own = scores[expert];
        u32 rank = 0;
        for (u32 other = 0; other < padded; other += 4) {
            const Quad<float> four = quads[other / 4];
            UNROLL for (u32 i = 0; i < 4; i++) rank += other + i < expert ? four.at[i] >= own : four.at[i] > own;
        }
        ranked[rank] = expert;
    }
    sync_block();
    const float best = scores[ranked[0]];
    float sum = 0;
    for (u32 rank = thread_index(); rank < (args.normalize ? args.used : args.experts); rank += ROUTING_THREADS) {
        sum += exponential(scores[ranked[rank]] - best);
    }
    sum = block_sum<ROUTING_THREADS>(sum, scratch);
    for (u32 rank = thread_index(); rank < args.used; rank += ROUTING_THREADS) {
        const Choice choice = {ranked[rank], exponential(scores[ranked[rank]] - best) / sum};
        args.claim.choices[block_x() * args.used + rank] = choice;
        if (args.claim.slots) store_claimed(args.claim, block_x() * args.used + rank, choice, present[choice.expert]);
    }
}

struct GroupArgs {
    const Choice* choices;
    u32* groups;
    u32 count, experts;
};

// A counting sort, in one block.
KERNEL(group, ROUTING_THREADS, GroupArgs) {
    SHARED u32 counts[MAX_EXPERTS], cursors[MAX_EXPERTS + 1];
    for (u32 expert = thread_index(); expert < args.experts; expert += ROUTING_THREADS) counts[expert] = 0;
    sync_block();
    for (u32 index = thread_index(); index < args.count; index += ROUTING_THREADS) {
        if (args.choices[index].expert != ELSEWHERE) atomic_add(&counts[args.choices[index].expert], 1);
    }
    sync_block();
    for (u32 expert = thread_index(); expert <= args.experts; expert += ROUTING_THREADS) {
        u32 start = 0;
        for (u32 earlier = 0; earlier < expert; earlier++) start += counts[earlier];
        args.groups[expert] = cursors[expert] = start;
    }
    sync_block();
    for (u32 index = thread_index(); index < args.count; index += ROUTING_THREADS) {
        const u32 expert = args.choices[index].expert;
        if (expert != ELSEWHERE) args.groups[args.experts + 1 + atomic_add(&cursors[expert], 1)] = index;
    }
}
