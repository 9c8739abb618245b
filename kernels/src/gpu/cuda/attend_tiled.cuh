// Attention in prefill, on tensor cores. A block takes 64 rows of one head, and 32 positions at a time.
//
// A warp has too few registers for a head of 512. There two warps take half of the head each and add up their scores,
// and a block takes 32 rows and 16 positions, which keeps it within 48 KiB of shared memory.
#pragma once
#include "cache.cuh"

constexpr u32 TILED_THREADS = 128, TILED_WARPS = TILED_THREADS / WARP;

// As halves, with the values transposed. The padding spreads rows over the banks.
template <u32 DIM, u32 POSITIONS> struct KvTile {
    Quad<u32> keys[POSITIONS][DIM / 8 + 1];
    u32 values[DIM][POSITIONS / 2 + 4];

    // Positions after `last` may hold anything, so they become zero.
    template <u32 STORED> DEVICE void load(const Cache& cache, RowEntry entry, u32 kv_head, u32 start, u32 last) {
        constexpr u32 STEP_DIMS = 8 * TILED_THREADS / (POSITIONS / 2);
        const u32 pair = thread_index() % (POSITIONS / 2);
        const Cache value_cache = cache.of_values();
        const u8* key_plane = cache.plane(entry, start, kv_head);
        const u8* value_plane = value_cache.plane(entry, start, kv_head);
        UNROLL for (u32 step = 0; step < DIM / STEP_DIMS; step++) {
            const u32 dim = STEP_DIMS * step + 8 * (thread_index() / (POSITIONS / 2));
            KvChunk<STORED> key[2] = {}, value[2] = {};
            UNROLL for (u32 i = 0; i < 2; i++) {
                const u32 position = start + 2 * pair + i;
                if (position > last || dim >= cache.padded_dim) continue;
                key[i] = KvChunk<STORED>::load(cache, key_plane, position, dim);
                if (dim < cache.padded_value_dim)
                    value[i] = KvChunk<STORED>::load(value_cache, value_plane, position, dim);
            }
            UNROLL for (u32 i = 0; i < 2; i++) {
                keys[2 * pair + i][dim / 8] = {
                    {key[i].halves(0), key[i].halves(1), key[i].halves(2), key[i].halves(3)}};
            }
            UNROLL for (u32 i = 0; i < 8; i++) {
                values[dim + i][pair] =
                    pick_bytes(value[0].halves(i / 2), value[1].halves(i / 2), i % 2 ? 0x7632 : 0x5410);
            }
        }
    }
};

// Gives both warps of a pair the sum of their scores. The whole block calls this, and syncs before it does so again.
template <u32 COLUMNS> DEVICE void add_pair_scores(float (&scores)[COLUMNS][4]) {
    SHARED Quad<float> halves[TILED_WARPS][COLUMNS][WARP];
    const u32 warp = thread_index() / WARP, lane = thread_index() % WARP;
    UNROLL for (u32 n = 0; n < COLUMNS; n++)
        halves[warp][n][lane] = {{scores[n][0], scores[n][1], scores[n][2], scores[n][3]}};
    sync_block();
    UNROLL for (u32 n = 0; n < COLUMNS; n++) {
        const Quad<float> other = halves[warp ^ 1][n][lane];
        UNROLL for (u32 i = 0; i < 4; i++) scores[n][i] += other.at[i];
    }
}

// For heads of up to `HEAD` values, of which a warp takes `DIM`.
template <u32 HEAD> DEVICE void attend_tiled(const AttendArgs& args) {
    constexpr u32 PARTS = HEAD > 256 ? 2 : 1, DIM = HEAD / PARTS;
    constexpr u32 ROWS = 16 * TILED_WARPS / PARTS, POSITIONS = 32 / PARTS;
    SHARED KvTile<HEAD, POSITIONS> tile;
    SHARED RowEntry entries[ROWS];
    const Cache& cache = args.cache;
    const u32 head = block_x(), kv_head = head / (cache.heads / cache.kv_heads);
    const u32 first_row = block_y() * ROWS, rows = least(args.rows - first_row, ROWS);
    const u32 g = thread_index() % WARP / 4, t = thread_index() % 4;
    const u32 warp = thread_index() / WARP, first_dim = warp % PARTS * DIM;
    const u32 own[2] = {16 * (warp / PARTS) + g, 16 * (warp / PARTS) + g + 8};
    if (thread_index() < ROWS) entries[thread_index()] = cache.entry(first_row + least(thread_index(), rows - 1));

    u32 q[DIM / 8][2];
    UNROLL for (u32 r = 0; r < 2; r++) {
        const float* from =
            args.queries + ((u64)(first_row + least(own[r], rows - 1)) * cache.heads + head) * cache.head_dim;
        UNROLL for (u32 k = 0; k < DIM / 8; k++) {
            const u32 dim = first_dim + 8 * k + 2 * t;
            q[k][r] = dim < cache.head_dim ? pack_halves(from[dim], from[dim + 1]) : 0;
        }
    }
    sync_block();

    // A sink is the first score of the first lane of a row.
    const float sink = args.sinks ? larger(args.sinks[head], LOWEST) : LOWEST, sink_total = args.sinks && t == 0;
    // Each sequence's run of rows in turn. The other rows' sums are thrown away, since a NaN of this one spoils them.
    for (u32 run = 0, run_end = 0; run < rows; run = run_end) {
        float sums[DIM / 8][4] = {}, peaks[2] = {sink, sink}, totals[2] = {sink_total, sink_total};
        const RowEntry entry = entries[run];
        while (run_end < rows && entries[run_end].pages == entry.pages) run_end++;
        const u32 last = entries[run_end - 1].position + entries[run_end - 1].ahead;
        u32 from[2], to[2];
        UNROLL for (u32 r = 0; r < 2; r++) {
            from[r] = cache.first_visible(entries[own[r]].position);
            to[r] = own[r] >= run && own[r] < run_end ? entries[own[r]].position + entries[own[r]].ahead + 1 : 0;
        }
        const u32 begin = cache.first_visible(entry.position) / POSITIONS * POSITIONS;
        for (u32 start = begin; start <= last; start += POSITIONS) {
            sync_block();
            if (cache.format == KV_F16) tile.template load<KV_F16>(cache, entry, kv_head, start, last);
            else tile.template load<KV_Q8>(cache, entry, kv_head, start, last);
            sync_block();

            float scores[POSITIONS / 8][4] = {};
            UNROLL for (u32 k = 0; k < DIM / 8; k += 2)
                UNROLL for (u32 n = 0; n < POSITIONS / 8; n++) {
                    const Quad<u32>* key = tile.keys[8 * n + g] + first_dim / 8 + k;
                    mma_f16(scores[n], {q[k][0], q[k + 1][0]}, {q[k][1], q[k + 1][1]}, {key[0].at[t], key[1].at[t]});
                }
            if constexpr (PARTS > 1) add_pair_scores(scores);
            TwoWords weights[POSITIONS / 16][2];
            UNROLL for (u32 r = 0; r < 2; r++) {
                float peak = peaks[r];
                UNROLL for (u32 n = 0; n < POSITIONS / 8; n++)
                    UNROLL for (u32 i = 0; i < 2; i++) {
                        const u32 position = start + 8 * n + 2 * t + i;
                        float& score = scores[n][2 * r + i];
                        score = position >= from[r] && position < to[r] ? score * cache.scale : LOWEST;
                        peak = larger(peak, score);
                    }
                peak = lanes_max<4>(peak);
                const float rescale = exponential(peaks[r] - peak);
                peaks[r] = peak, totals[r] *= rescale;
                UNROLL for (u32 k = 0; k < DIM / 8; k++) sums[k][2 * r] *= rescale, sums[k][2 * r + 1] *= rescale;
                UNROLL for (u32 n = 0; n < POSITIONS / 8; n++) {
                    float pair[2];
                    UNROLL for (u32 i = 0; i < 2; i++) {
                        pair[i] = scores[n][2 * r + i] == LOWEST ? 0.0f : exponential(scores[n][2 * r + i] - peak);
                    }
                    totals[r] += pair[0] + pair[1];
                    (n % 2 ? weights[n / 2][r].second : weights[n / 2][r].first) = pack_halves(pair[0], pair[1]);
                }
            }
            UNROLL for (u32 n = 0; n < POSITIONS / 8; n += 2)
                UNROLL for (u32 k = 0; k < DIM / 8; k++) {
                    const u32* value = tile.values[first_dim + 8 * k + g] + 4 * n + t;
                    mma_f16(sums[k], weights[n / 2][0], weights[n / 2][1], {value[0], value[4]});
                }
        }

        UNROLL for (u32 r = 0; r < 2; r++) {
            const float inverse = 1.0f / lanes_sum<4>(totals[r]);
            float* out = args.out + ((u64)(first_row + own[r]) * cache.heads + head) * cache.value_dim;
            UNROLL for (u32 k = 0; k < DIM / 8; k++) {
                const u32 dim = first_dim + 8 * k + 2 * t;
                if (own[r] < run || own[r] >= run_end || dim >= cache.value_dim) continue;
                out[dim] = sums[k][2 * r] * inverse, out[dim + 1] = sums[k][2 * r + 1] * inverse;
            }
        }
    }
}

BOUNDED_KERNEL(attend_tiled_64, TILED_THREADS, 4, AttendArgs) { attend_tiled<64>(args); }
BOUNDED_KERNEL(attend_tiled_128, TILED_THREADS, 3, AttendArgs) { attend_tiled<128>(args); }
KERNEL(attend_tiled_256, TILED_THREADS, AttendArgs) { attend_tiled<256>(args); }
KERNEL(attend_tiled_512, TILED_THREADS, AttendArgs) { attend_tiled<512>(args); }
