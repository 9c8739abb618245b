// Head norms, RoPE and the KV cache's store. A warp takes one head of one row.
#pragma once
#include "cache.cuh"

constexpr u32 ROTATE_THREADS = 128;

struct RotateArgs {
    Cache cache;
    // Without `k` and `v`, nothing is cached.
    const float *q, *k, *v, *angles;
    // The queries' norm, then the keys'. Null if there is none.
    const float* norms[2];
    float* queries;
    float eps[2];
    u32 neighbours, rotary;
};

// For heads of up to `DIM` values.
template <u32 DIM> DEVICE void rotate(const RotateArgs& args) {
    constexpr u32 HELD = DIM / WARP;
    const u32 lane = thread_index() % WARP, row = block_x(), heads = args.cache.heads, kv_heads = args.cache.kv_heads;
    // The query heads, then the keys', then the values'.
    const u32 unit = block_y() * (ROTATE_THREADS / WARP) + thread_index() / WARP;
    if (unit >= heads + (args.k ? 2 * kv_heads : 0)) return;
    const bool is_query = unit < heads, is_value = unit >= heads + kv_heads;
    const Cache cache = is_value ? args.cache.of_values() : args.cache;
    const u32 dim = cache.head_dim;
    const u32 head = is_query ? unit : unit - heads - (is_value ? kv_heads : 0);
    const u64 start = ((u64)row * (is_query ? heads : kv_heads) + head) * dim;
    const float* from = (is_query ? args.q : is_value ? args.v : args.k) + start;
    const float* norm = is_value ? nullptr : args.norms[!is_query];
    const float* angles = args.angles + (u64)cache.batch_row(row) * args.rotary;
    const RowEntry entry = cache.entry(row);

    // All loads come first, so that they are in flight together. Lanes past the head's end repeat its last value.
    float values[HELD][2], weights[HELD][2];
    RopePair pairs[HELD];
    UNROLL for (u32 i = 0; i < HELD; i++) {
        const u32 own = least(lane + i * WARP, dim - 1);
        pairs[i] = RopePair::of(own, args.rotary, args.neighbours, angles);
        const u32 other = is_value ? own : pairs[i].partner;
        values[i][0] = from[own], values[i][1] = from[other];
        weights[i][0] = norm ? norm[own] : 1.0f, weights[i][1] = norm ? norm[other] : 1.0f;
    }
    u8* plane = cache.plane(entry, entry.position, is_query ? 0 : head);

    // The norm's common factor can wait until after the rotation.
    float x[HELD], squares = 0;
    UNROLL for (u32 i = 0; i < HELD; i++) {
        const float real = lane + i * WARP < dim ? values[i][0] : 0.0f;
        const float a = real * weights[i][0], b = lane + i * WARP < dim ? values[i][1] * weights[i][1] : 0.0f;
        x[i] = is_value ? a : a * pairs[i].cosine + b * pairs[i].sine;
        squares += real * real;
    }
    const float factor = norm ? inverse_sqrt(lanes_sum<WARP>(squares) / dim + args.eps[!is_query]) : 1.0f;

    UNROLL for (u32 i = 0; i < HELD; i++) {
        if (i * WARP >= cache.padded_dim) break;
        const u32 own = lane + i * WARP;
        if (!is_query) cache.store(plane, entry.position, own, x[i] * factor);
        else if (own < dim) args.queries[start + own] = x[i] * factor;
    }
}

KERNEL(rotate_256, ROTATE_THREADS, RotateArgs) { rotate<256>(args); }
KERNEL(rotate_512, ROTATE_THREADS, RotateArgs) { rotate<512>(args); }

struct RotateHeadsArgs {
    const float *input, *angles;
    float* out;
    u32 count, width, head_dim, first, rotary, neighbours;
};

// With no norm and no cache. A thread takes one value.
KERNEL(rotate_heads, 256, RotateHeadsArgs) {
    const u32 index = block_x() * block_threads() + thread_index(), column = index % args.head_dim;
    if (index >= args.count) return;
    float value = args.input[index];
    if (column >= args.first && column < args.first + args.rotary) {
        const float* angles = args.angles + (u64)(index / args.width) * args.rotary;
        const RopePair pair = RopePair::of(column - args.first, args.rotary, args.neighbours, angles);
        value = value * pair.cosine + args.input[index - column + args.first + pair.partner] * pair.sine;
    }
    args.out[index] = value;
}
