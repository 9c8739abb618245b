// Norms and rotates heads, and caches keys and values. A warp takes one head of one row.
#pragma once
#include "cache.cuh"

constexpr u32 ROTATE_THREADS = 128;

struct RotateArgs {
    Cache cache;
    const float *q, *k, *v, *angles;
    // The queries' norm, then the keys'. Null if there is none.
    const float* norms[2];
    float* queries;
    float eps[2];
    u32 neighbours, padding;
};

KERNEL(rotate, ROTATE_THREADS, RotateArgs) {
    constexpr u32 HELD = MAX_HEAD_DIM / WARP;
    const Cache& cache = args.cache;
    const u32 lane = thread_index() % WARP, row = block_x(), dim = cache.head_dim, pairs = dim / 2;
    // The query heads, then the keys', then the values'.
    const u32 unit = block_y() * (ROTATE_THREADS / WARP) + thread_index() / WARP;
    if (unit >= cache.heads + 2 * cache.kv_heads) return;
    const bool is_query = unit < cache.heads, is_value = unit >= cache.heads + cache.kv_heads;
    const u32 head = is_query ? unit : unit - cache.heads - (is_value ? cache.kv_heads : 0);
    const u64 start = ((u64)row * (is_query ? cache.heads : cache.kv_heads) + head) * dim;
    const float* from = (is_query ? args.q : is_value ? args.v : args.k) + start;
    const float* norm = is_value ? nullptr : args.norms[!is_query];
    const float* angles = args.angles + (u64)row * dim;
    const RowEntry entry = cache.rows[row];

    // All loads come first, so that they are in flight together. Lanes past the head's end repeat its last value.
    float values[HELD][2], weights[HELD][2], turns[HELD][2];
    bool is_second[HELD];
    UNROLL for (u32 i = 0; i < HELD; i++) {
        const u32 own = least(lane + i * WARP, dim - 1);
        is_second[i] = args.neighbours ? own % 2 : own >= pairs;
        const u32 other = args.neighbours ? own ^ 1 : is_second[i] ? own - pairs : own + pairs;
        const u32 pair = args.neighbours ? own / 2 : least(own, other);
        values[i][0] = from[own], values[i][1] = from[other];
        weights[i][0] = norm ? norm[own] : 1.0f, weights[i][1] = norm ? norm[other] : 1.0f;
        turns[i][0] = angles[pair], turns[i][1] = angles[pairs + pair];
    }
    u8* plane = (is_value ? cache.values : cache.keys) + cache.plane(entry, entry.position, is_query ? 0 : head);

    // The norm's common factor can wait until after the rotation.
    float x[HELD], squares = 0;
    UNROLL for (u32 i = 0; i < HELD; i++) {
        const float real = lane + i * WARP < dim ? values[i][0] : 0.0f;
        const float a = real * weights[i][0], b = lane + i * WARP < dim ? values[i][1] * weights[i][1] : 0.0f;
        x[i] = is_value ? a : a * turns[i][0] + (is_second[i] ? b : -b) * turns[i][1];
        squares += real * real;
    }
    const float factor = norm ? inverse_sqrt(lanes_sum<WARP>(squares) / dim + args.eps[!is_query]) : 1.0f;

    UNROLL for (u32 i = 0; i < HELD; i++) {
        if (i * WARP >= cache.padded_dim) break;
        const u32 own = lane + i * WARP, index = entry.position % PAGE_TOKENS * cache.padded_dim + own;
        const float value = x[i] * factor;
        if (is_query) {
            if (own < dim) args.queries[start + own] = value;
        } else if (cache.format == KV_Q8) {
            const float scale = lanes_max<WARP>(magnitude(value)) / 127.0f;
            if (own < cache.padded_dim) plane[index] = (u8)(scale > 0 ? round_to_int(value / scale) : 0);
            if (lane == 0) *(float*)(plane + cache.scale_offset(entry.position, own)) = scale;
        } else if (own < cache.padded_dim) {
            if (cache.format == KV_F16) ((u16*)plane)[index] = float_to_half(value);
            else ((float*)plane)[index] = value;
        }
    }
}
