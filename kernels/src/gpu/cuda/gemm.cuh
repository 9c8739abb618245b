// The tiled product for many input rows, where arithmetic limits the speed.
//
// A block takes 128 rows of weights and 64 of input. It unpacks a panel of each into shared memory, and each
// warp multiplies 32 by 32 of them. A thread's sums lie as `mma` leaves them, whichever way they are made.
#pragma once
#include "product.cuh"

constexpr u32 GEMM_THREADS = 256, TILE_ROWS = 128, TILE_ITEMS = 64;

typedef float TileSums[2][4][4];

// A thread's first rows of both panels, and how many of its warp's inputs are real.
struct Corner {
    u32 row, item, t, live_items;
};

// Four groups of each row, multiplied in eight bits.
template <typename F> struct IntegerPanels {
    static constexpr u32 PIECES = 4, COLUMNS = PIECES * GROUP;
    // The padding spreads rows over the banks.
    template <typename T> struct Row {
        T groups[PIECES];
        Quad<u32> padding;
    };
    Row<Unpacked> weights[TILE_ROWS];
    Row<Quantized> inputs[TILE_ITEMS];

    template <bool WHOLE>
    DEVICE void load_weights(const MultiplyArgs& args, u32 row, const u8* from, u32 start, u32 piece) {
        weights[row].groups[piece] = unpack_group<F>(from, least(start / GROUP + piece, args.columns / GROUP - 1));
    }

    template <bool WHOLE>
    DEVICE void load_input(const MultiplyArgs& args, u32 item, u64 input_row, u32 start, u32 piece) {
        const u32 group = start / GROUP + piece, groups = args.columns / GROUP;
        Quantized x = args.quantized[input_row * groups + least(group, groups - 1)];
        // Past the end, the last group counts for nothing.
        if (group >= groups) x.scale = x.sum[0] = x.sum[1] = x.total = 0;
        inputs[item].groups[piece] = x;
    }

    DEVICE void multiply(Corner at, TileSums& sums) const {
        // An integer added to these bits is read back by one subtraction, which is faster than a conversion.
        constexpr int BIAS_BITS = 0x4b400000;
        constexpr float BIAS = 12582912.0f;
        NO_UNROLL for (u32 piece = 0; piece < PIECES; piece++) {
            u32 a[4][2];
            Quad<float> scales[4];
            UNROLL for (u32 r = 0; r < 4; r++) {
                const Unpacked& w = weights[at.row + 8 * r].groups[piece];
                a[r][0] = w.q[at.t], a[r][1] = w.q[at.t + 4];
                scales[r] = *(const Quad<float>*)w.scale;
            }
            UNROLL for (u32 n = 0; n < 4; n++) {
                if (8 * n >= at.live_items) break;
                const Quantized& x = inputs[at.item + 8 * n].groups[piece];
                const u32 b[2] = {x.q[at.t], x.q[at.t + 4]};
                Quad<float> own[2];
                UNROLL for (u32 i = 0; i < 2; i++) {
                    own[i] = *(const Quad<float>*)&inputs[(at.item & ~7) + 8 * n + 2 * at.t + i].groups[piece].scale;
                }
                UNROLL for (u32 m = 0; m < 2; m++) {
                    int dots[2][4];
                    UNROLL for (u32 i = 0; i < 4; i++) dots[0][i] = dots[1][i] = BIAS_BITS;
                    UNROLL for (u32 half = 0; half < 2; half++) {
                        mma_s8(dots[F::HALVES ? half : 0], a[2 * m][half], a[2 * m + 1][half], b[half]);
                    }
                    UNROLL for (u32 i = 0; i < 4; i++) {
                        const float (&w)[4] = scales[2 * m + i / 2].at, (&input)[4] = own[i % 2].at;
                        float dot = w[0] * (as_float(dots[0][i]) - BIAS);
                        if constexpr (F::HALVES) dot += w[1] * (as_float(dots[1][i]) - BIAS);
                        float& sum = sums[m][n][i];
                        sum += input[0] * dot;
                        if constexpr (F::HALVES) sum = sum - w[2] * input[1] - w[3] * input[2];
                        else if constexpr (F::HAS_MIN) sum -= w[2] * input[3];
                    }
                }
            }
        }
    }
};

// 64 sixteen-bit floats of each row, multiplied on tensor cores.
template <typename F> struct HalfPanels {
    static constexpr u32 PIECES = 8, COLUMNS = 8 * PIECES;
    Quad<u32> weights[TILE_ROWS][PIECES + 1], inputs[TILE_ITEMS][PIECES + 1];

    template <bool WHOLE>
    DEVICE void load_weights(const MultiplyArgs& args, u32 row, const u8* from, u32 start, u32 piece) {
        weights[row][piece] = Stored<F>::template load<WHOLE>(from, start + 8 * piece, args.columns).words;
    }

    template <bool WHOLE>
    DEVICE void load_input(const MultiplyArgs& args, u32 item, u64 input_row, u32 start, u32 piece) {
        Quad<u32> words;
        UNROLL for (u32 i = 0; i < 2; i++) {
            const Quad<float> x =
                load_four<WHOLE>(args.input + input_row * args.columns, start + 8 * piece + 4 * i, args.columns);
            words.at[2 * i] = F::narrow(x.at[0]) | F::narrow(x.at[1]) << 16;
            words.at[2 * i + 1] = F::narrow(x.at[2]) | F::narrow(x.at[3]) << 16;
        }
        inputs[item][piece] = words;
    }

    // The order of the columns is free, so a lane takes whole pieces in one load each.
    DEVICE void multiply(Corner at, TileSums& sums) const {
        UNROLL for (u32 step = 0; step < PIECES / 4; step++) {
            const u32 piece = 2 * at.t + step;
            Quad<u32> a[4];
            UNROLL for (u32 r = 0; r < 4; r++) a[r] = weights[at.row + 8 * r][piece];
            UNROLL for (u32 n = 0; n < 4; n++) {
                if (8 * n >= at.live_items) break;
                const Quad<u32> b = inputs[at.item + 8 * n][piece];
                UNROLL for (u32 k = 0; k < 4; k++)
                    UNROLL for (u32 m = 0; m < 2; m++) {
                        F::mma(sums[m][n], a[2 * m].at[k], a[2 * m + 1].at[k], b.at[k]);
                    }
            }
        }
    }
};

// 32 floats of each row, multiplied exactly.
template <typename F> struct FloatPanels {
    static constexpr u32 COUNT = Stored<F>::COUNT, COLUMNS = 32, PIECES = COLUMNS / COUNT;
    Quad<float> weights[TILE_ROWS][COLUMNS / 4 + 1], inputs[TILE_ITEMS][COLUMNS / 4 + 1];

    template <bool WHOLE>
    DEVICE void load_weights(const MultiplyArgs& args, u32 row, const u8* from, u32 start, u32 piece) {
        const Stored<F> stored = Stored<F>::template load<WHOLE>(from, start + COUNT * piece, args.columns);
        UNROLL for (u32 i = 0; i < COUNT; i++) weights[row][COUNT / 4 * piece + i / 4].at[i % 4] = stored.at(i);
    }

    template <bool WHOLE>
    DEVICE void load_input(const MultiplyArgs& args, u32 item, u64 input_row, u32 start, u32 piece) {
        UNROLL for (u32 i = 0; i < COUNT / 4; i++) {
            const u32 quad = COUNT / 4 * piece + i;
            inputs[item][quad] =
                load_four<WHOLE>(args.input + input_row * args.columns, start + 4 * quad, args.columns);
        }
    }

    DEVICE void multiply(Corner at, TileSums& sums) const {
        NO_UNROLL for (u32 quad = 0; quad < COLUMNS / 4; quad++) {
            Quad<float> a[4];
            UNROLL for (u32 r = 0; r < 4; r++) a[r] = weights[at.row + 8 * r][quad];
            UNROLL for (u32 n = 0; n < 4; n++)
                UNROLL for (u32 i = 0; i < 2; i++) {
                    if (8 * n >= at.live_items) break;
                    const Quad<float> b = inputs[(at.item & ~7) + 8 * n + 2 * at.t + i][quad];
                    UNROLL for (u32 r = 0; r < 4; r++)
                        UNROLL for (u32 k = 0; k < 4; k++) {
                            sums[r / 2][n][2 * (r % 2) + i] += a[r].at[k] * b.at[k];
                        }
                }
        }
    }
};

// Fills both panels from column `start`. Rows past the matrix's end repeat its last.
template <bool WHOLE, typename Panels> DEVICE void load_panels(Panels& panels, const MultiplyArgs& args,
                                                               const u8* weights, u32 last_row, const u32* input_rows,
                                                               u32 start) {
    constexpr u32 STRIDE = GEMM_THREADS / Panels::PIECES;
    const u32 piece = thread_index() % Panels::PIECES, first = thread_index() / Panels::PIECES;
    UNROLL for (u32 step = 0; step < TILE_ROWS; step += STRIDE) {
        const u8* from = weights + (u64)least(first + step, last_row) * args.row_bytes;
        panels.template load_weights<WHOLE>(args, first + step, from, start, piece);
    }
    UNROLL for (u32 step = 0; step < TILE_ITEMS; step += STRIDE) {
        panels.template load_input<WHOLE>(args, first + step, input_rows[step / STRIDE], start, piece);
    }
}

template <typename F, typename Panels> DEVICE void gemm_with(const MultiplyArgs& args) {
    SHARED Panels panels;
    SHARED u32 items[TILE_ITEMS];
    u32 slot = 0, begin = 0, end = args.items;
    if (args.groups) {
        if ((slot = args.slots[block_z()]) == ABSENT) return;
        begin = args.groups[block_z()], end = args.groups[block_z() + 1];
    }
    u32 tile = block_y();
    const Product& product = find_product(args, tile);
    const u8* weights = product.weights + slot * product.slot_bytes + (u64)tile * TILE_ROWS * args.row_bytes;
    const u32 last_row = product.rows - 1 - tile * TILE_ROWS;
    const u32 thread = thread_index(), warp = thread / WARP, lane = thread % WARP;
    constexpr u32 STRIDE = GEMM_THREADS / Panels::PIECES;

    for (u32 first = begin + block_x() * TILE_ITEMS; first < end; first += blocks_x() * TILE_ITEMS) {
        const u32 count = least(end - first, TILE_ITEMS), warp_items = 32 * (warp / 4);
        sync_block();
        if (thread < TILE_ITEMS) {
            const u32 index = first + least(thread, count - 1);
            items[thread] = args.groups ? args.groups[args.experts + 1 + index] : index;
        }
        sync_block();
        u32 input_rows[TILE_ITEMS / STRIDE];
        UNROLL for (u32 i = 0; i < TILE_ITEMS / STRIDE; i++) {
            input_rows[i] = items[thread / Panels::PIECES + i * STRIDE] / args.items_per_input;
        }
        const Corner at = {32 * (warp % 4) + lane / 4, warp_items + lane / 4, lane % 4,
                           count - least(count, warp_items)};
        TileSums sums = {};
        for (u32 start = 0; start < args.columns; start += Panels::COLUMNS) {
            sync_block();
            if (F::INTEGER || args.columns % 8 == 0)
                load_panels<true>(panels, args, weights, last_row, input_rows, start);
            else load_panels<false>(panels, args, weights, last_row, input_rows, start);
            sync_block();
            if (at.live_items > 0) panels.multiply(at, sums);
        }
        UNROLL for (u32 m = 0; m < 2; m++)
            UNROLL for (u32 n = 0; n < 4; n++)
                UNROLL for (u32 i = 0; i < 4; i++) {
                    const u32 row = tile * TILE_ROWS + at.row + 16 * m + 8 * (i / 2),
                              item = warp_items + 8 * n + 2 * at.t + i % 2;
                    if (row < product.rows && item < count) store_product(product, items[item], row, sums[m][n][i]);
                }
    }
}

template <typename F> DEVICE void gemm(const MultiplyArgs& args) {
    if constexpr (F::INTEGER) gemm_with<F, IntegerPanels<F>>(args);
    else if constexpr (F::MMA) gemm_with<F, HalfPanels<F>>(args);
    else gemm_with<F, FloatPanels<F>>(args);
}
