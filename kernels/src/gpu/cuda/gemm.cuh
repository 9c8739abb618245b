// GEMM: the tiled product for many input rows, which is compute-bound. An *item* is a row of the result.
//
// A block takes 128 rows of weights and 64 of input. It brings a panel of each into shared memory, and each
// warp multiplies 32 by 32 of them.
#pragma once
#include "gemm_pipelined.cuh"
#include "panels.cuh"

// A thread's pieces of both panels, on their way from memory.
template <typename Panels> struct Pieces {
    static constexpr u32 STRIDE = GEMM_THREADS / Panels::PIECES, ROWS = TILE_ROWS / STRIDE, ITEMS = TILE_ITEMS / STRIDE;
    Row rows[ROWS];
    u32 input_rows[ITEMS];
    typename Panels::Weights weights[ROWS];
    typename Panels::Inputs inputs[ITEMS];

    static DEVICE u32 own(u32 i) { return thread_index() / Panels::PIECES + i * STRIDE; }

    template <bool WHOLE> DEVICE void load(const MultiplyArgs& args, u32 panel) {
        const u32 piece = panel * Panels::PIECES + thread_index() % Panels::PIECES;
        UNROLL for (u32 i = 0; i < ITEMS; i++)
            inputs[i] = Panels::template load_inputs<WHOLE>(args, input_rows[i], piece);
        UNROLL for (u32 i = 0; i < ROWS; i++) weights[i] = Panels::template load_weights<WHOLE>(args, rows[i], piece);
    }

    // Divides each item's floats by its factor.
    DEVICE void shrink_inputs(const float* factors) {
        UNROLL for (u32 i = 0; i < ITEMS; i++) {
            const float inverse = 1.0f / factors[own(i)];
            UNROLL for (u32 j = 0; j < 8; j++) inputs[i].quads[j / 4].at[j % 4] *= inverse;
        }
    }

    DEVICE void put(Panels& panels) const {
        const u32 piece = thread_index() % Panels::PIECES;
        UNROLL for (u32 i = 0; i < ITEMS; i++) panels.put_inputs(own(i), piece, inputs[i]);
        UNROLL for (u32 i = 0; i < ROWS; i++) panels.put_weights(own(i), piece, weights[i]);
    }
};

// What a row of input must be divided by to stay within the range of halves.
DEVICE float shrink_factor(const float* row, u32 columns) {
    constexpr float LARGEST = 32768.0f;
    float peak = LARGEST;
    for (u32 column = 0; column < columns; column++) peak = larger(peak, magnitude(row[column]));
    return peak / LARGEST;
}

// F16 weights take their inputs as halves, which a residual stream may overflow. That is rare, so a block first tries
// them as they are. If its sums are not finite, it starts again and shrinks them.
template <typename F, typename Panels> DEVICE void gemm_with(const MultiplyArgs& args) {
    SHARED union {
        Panels panels;
        TileResults<TILE_ITEMS> results;
    } shared;
    SHARED u32 items[TILE_ITEMS];
    SHARED float factors[TILE_ITEMS];
    SHARED bool overflowed;
    bool shrinks = false;
    const ItemRange range = ItemRange::of(args);
    u32 tile = block_y();
    const Product& product = find_product(args, tile);
    const u32 thread = thread_index(), warp = thread / WARP, lane = thread % WARP;

    for (u32 first = range.begin + block_x() * TILE_ITEMS; first < range.end;) {
        const u32 count = least(range.end - first, TILE_ITEMS), warp_items = 32 * (warp / 4);
        sync_block();
        if (thread < TILE_ITEMS) {
            const u32 item = items[thread] = range.item(args, first + thread);
            factors[thread] = 1;
            const u64 input_row = item / args.items_per_input;
            if constexpr (F::NARROW_RANGE) {
                if (thread == 0) overflowed = false;
                if (shrinks) factors[thread] = shrink_factor(args.input + input_row * args.columns, args.columns);
            }
            if constexpr (F::ROW_SCALE) {
                factors[thread] = F::STEP * args.quantized[input_row * (args.columns / GROUP)].scale;
            }
        }
        sync_block();
        Pieces<Panels> pieces;
        UNROLL for (u32 i = 0; i < pieces.ITEMS; i++)
            pieces.input_rows[i] = items[pieces.own(i)] / args.items_per_input;
        // Rows past the end repeat the last.
        const u32 last = product.matrix.rows - 1;
        UNROLL for (u32 i = 0; i < pieces.ROWS; i++)
            pieces.rows[i] = product.matrix.row(range.slot, least(tile * TILE_ROWS + pieces.own(i), last));

        const ThreadTile at = {32 * (warp % 4) + lane / 4, warp_items + lane / 4, lane % 4,
                           count - least(count, warp_items)};
        TileSums<typename Panels::Sum> sums = {};
        // Each panel is loaded while the one before it is multiplied.
        NO_UNROLL for (u32 panel = 0;; panel++) {
            const bool more = panel * Panels::COLUMNS < args.columns;
            if (more && (F::INTEGER || args.columns % 8 == 0)) pieces.template load<true>(args, panel);
            else if (more) pieces.template load<false>(args, panel);
            if (panel > 0 && at.live_items > 0) shared.panels.multiply(at, sums);
            sync_block();
            if (!more) break;
            if constexpr (F::NARROW_RANGE) {
                if (shrinks) pieces.shrink_inputs(factors);
            }
            pieces.put(shared.panels);
            sync_block();
        }
        UNROLL for (u32 m = 0; m < 2; m++)
            UNROLL for (u32 n = 0; n < 4; n++)
                UNROLL for (u32 i = 0; i < 4; i++) {
                    const u32 item = warp_items + 8 * n + 2 * at.t + i % 2;
                    shared.results.sums[item][at.row + 16 * m + 8 * (i / 2)] = sums[m][n][i];
                    // An infinite input spoils every sum of its item, so one row of weights tells.
                    const bool tells = F::NARROW_RANGE && at.row == 0 && m == 0 && i < 2;
                    if (tells && !is_finite(sums[m][n][i])) overflowed = true;
                }
        sync_block();
        if (F::NARROW_RANGE && overflowed && !shrinks) {
            shrinks = true;
            continue;
        }
        shared.results.template store<F>(product, range.slot, tile, items, factors, count);
        first += blocks_x() * TILE_ITEMS;
    }
}

template <typename F> DEVICE void gemm(const MultiplyArgs& args) {
    if constexpr (IS_PIPELINED<F>) gemm_pipelined<F>(args);
    else if constexpr (F::ROW_SCALE) gemm_with<F, RowScalePanels<F>>(args);
    else if constexpr (F::INTEGER) gemm_with<F, IntegerPanels<F>>(args);
    else if constexpr (F::MMA) gemm_with<F, HalfPanels<F>>(args);
    else if constexpr (F::TILED && HAS_BF16_MMA) gemm_with<F, SplitPanels<F>>(args);
    else gemm_with<F, FloatPanels<F>>(args);
}
