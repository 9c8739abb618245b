// Attention for a prompt, on tensor cores. A block takes 64 rows of one head, and 32 positions at a time.
#pragma once
#include "cache.cuh"

constexpr u32 TILED_THREADS = 128, TILED_ROWS = 64, TILED_POSITIONS = 32;

// As halves, with the values transposed. The padding spreads rows over the banks.
template <u32 DIM> struct KvTile {
    Quad<u32> keys[TILED_POSITIONS][DIM / 8 + 1];
    u32 values[DIM][TILED_POSITIONS / 2 + 4];

    // Positions after `last` may hold anything, so they become zero.
    template <u32 STORED> DEVICE void load(const Cache& cache, u64 plane, u32 start, u32 last) {
        const u32 pair = thread_index() % (TILED_POSITIONS / 2);
        UNROLL for (u32 step = 0; step < DIM / 64; step++) {
            const u32 dim = 64 * step + 8 * (thread_index() / (TILED_POSITIONS / 2));
            Eight<STORED> key[2] = {}, value[2] = {};
            UNROLL for (u32 i = 0; i < 2; i++) {
                const u32 position = start + 2 * pair + i;
                if (position > last || dim >= cache.padded_dim) continue;
                key[i] = Eight<STORED>::load(cache, cache.keys + plane, position, dim);
                value[i] = Eight<STORED>::load(cache, cache.values + plane, position, dim);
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

template <u32 DIM> DEVICE void attend_tiled(const AttendArgs& args) {
    SHARED KvTile<DIM> tile;
    SHARED RowEntry entries[TILED_ROWS];
    const Cache& cache = args.cache;
    const u32 head = block_x(), kv_head = head / (cache.heads / cache.kv_heads);
    const u32 first_row = block_y() * TILED_ROWS, rows = least(args.rows - first_row, TILED_ROWS);
    const u32 g = thread_index() % WARP / 4, t = thread_index() % 4;
    const u32 own[2] = {16 * (thread_index() / WARP) + g, 16 * (thread_index() / WARP) + g + 8};
    if (thread_index() < TILED_ROWS) entries[thread_index()] = cache.rows[first_row + least(thread_index(), rows - 1)];

    u32 q[DIM / 8][2];
    UNROLL for (u32 r = 0; r < 2; r++) {
        const float* from =
            args.queries + ((u64)(first_row + least(own[r], rows - 1)) * cache.heads + head) * cache.head_dim;
        UNROLL for (u32 k = 0; k < DIM / 8; k++) {
            const u32 dim = 8 * k + 2 * t;
            q[k][r] = dim < cache.head_dim ? pack_halves(from[dim], from[dim + 1]) : 0;
        }
    }
    sync_block();

    // A sink is the first score of the first lane of a row.
    const float sink = args.sinks ? larger(args.sinks[head], LOWEST) : LOWEST, sunk = args.sinks && t == 0;
    // Each sequence's run of rows in turn. The other rows' sums are thrown away, since a NaN of this one spoils them.
    for (u32 run = 0, run_end = 0; run < rows; run = run_end) {
        float sums[DIM / 8][4] = {}, peaks[2] = {sink, sink}, totals[2] = {sunk, sunk};
        const RowEntry entry = entries[run];
        while (run_end < rows && entries[run_end].pages == entry.pages) run_end++;
        const u32 last = entries[run_end - 1].position;
        u32 from[2], to[2];
        UNROLL for (u32 r = 0; r < 2; r++) {
            from[r] = cache.first_visible(entries[own[r]].position);
            to[r] = own[r] >= run && own[r] < run_end ? entries[own[r]].position + 1 : 0;
        }
        const u32 begin = cache.first_visible(entry.position) / TILED_POSITIONS * TILED_POSITIONS;
        for (u32 start = begin; start <= last; start += TILED_POSITIONS) {
            const u64 plane = cache.plane(entry, start, kv_head);
            sync_block();
            if (cache.format == KV_F16) tile.template load<KV_F16>(cache, plane, start, last);
            else tile.template load<KV_Q8>(cache, plane, start, last);
            sync_block();

            float scores[TILED_POSITIONS / 8][4] = {};
            UNROLL for (u32 k = 0; k < DIM / 8; k += 2)
                UNROLL for (u32 n = 0; n < TILED_POSITIONS / 8; n++) {
                    const Quad<u32>* key = tile.keys[8 * n + g] + k;
                    mma_f16(scores[n], {q[k][0], q[k + 1][0]}, {q[k][1], q[k + 1][1]}, {key[0].at[t], key[1].at[t]});
                }
            TwoWords weights[TILED_POSITIONS / 16][2];
            UNROLL for (u32 r = 0; r < 2; r++) {
                float peak = peaks[r];
                UNROLL for (u32 n = 0; n < TILED_POSITIONS / 8; n++)
                    UNROLL for (u32 i = 0; i < 2; i++) {
                        const u32 position = start + 8 * n + 2 * t + i;
                        float& score = scores[n][2 * r + i];
                        score = position >= from[r] && position < to[r] ? score * cache.scale : LOWEST;
                        peak = larger(peak, score);
                    }
                peak = lanes_max<4>(peak);
                const float fade = exponential(peaks[r] - peak);
                peaks[r] = peak, totals[r] *= fade;
                UNROLL for (u32 k = 0; k < DIM / 8; k++) sums[k][2 * r] *= fade, sums[k][2 * r + 1] *= fade;
                UNROLL for (u32 n = 0; n < TILED_POSITIONS / 8; n++) {
                    float pair[2];
                    UNROLL for (u32 i = 0; i < 2; i++) {
                        pair[i] = scores[n][2 * r + i] == LOWEST ? 0.0f : exponential(scores[n][2 * r + i] - peak);
                    }
                    totals[r] += pair[0] + pair[1];
                    (n % 2 ? weights[n / 2][r].second : weights[n / 2][r].first) = pack_halves(pair[0], pair[1]);
                }
            }
            UNROLL for (u32 n = 0; n < TILED_POSITIONS / 8; n += 2)
                UNROLL for (u32 k = 0; k < DIM / 8; k++) {
                    const u32* value = tile.values[8 * k + g] + 4 * n + t;
                    mma_f16(sums[k], weights[n / 2][0], weights[n / 2][1], {value[0], value[4]});
                }
        }

        UNROLL for (u32 r = 0; r < 2; r++) {
            const float inverse = 1.0f / lanes_sum<4>(totals[r]);
            float* out = args.out + ((u64)(first_row + own[r]) * cache.heads + head) * cache.head_dim;
            UNROLL for (u32 k = 0; k < DIM / 8; k++) {
                const u32 dim = 8 * k + 2 * t;
                if (own[r] < run || own[r] >= run_end || dim >= cache.head_dim) continue;
                out[dim] = sums[k][2 * r] * inverse, out[dim + 1] = sums[k][2 * r + 1] * inverse;
            }
        }
    }
}

CROWDED_KERNEL(attend_tiled_64, TILED_THREADS, 4, AttendArgs) { attend_tiled<64>(args); }
CROWDED_KERNEL(attend_tiled_128, TILED_THREADS, 3, AttendArgs) { attend_tiled<128>(args); }
KERNEL(attend_tiled_256, TILED_THREADS, AttendArgs) { attend_tiled<256>(args); }
