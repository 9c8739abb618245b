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

    // The norm's common factor can wait until after the rotation.
    float x[HELD] = {}, squares = 0;
    UNROLL for (u32 i = 0; i < HELD; i++) {
        const u32 own = lane + i * WARP;
        if (own >= dim) continue;
        const bool second = args.neighbours ? own % 2 : own >= pairs;
        const u32 other = args.neighbours ? own ^ 1 : second ? own - pairs : own + pairs;
        const u32 pair = args.neighbours ? own / 2 : least(own, other);
        const float a = from[own] * (norm ? norm[own] : 1.0f), b = from[other] * (norm ? norm[other] : 1.0f);
        x[i] = is_value ? a : a * angles[pair] + (second ? b : -b) * angles[pairs + pair];
        squares += from[own] * from[own];
    }
    u8* plane = (is_value ? cache.values : cache.keys) + cache.plane(entry, entry.position, is_query ? 0 : head);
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
