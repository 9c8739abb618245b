// What both GEMMs share. A block takes 128 rows of weights, and multiplies them by one tile of items after another.
#pragma once
#include "product.cuh"

constexpr u32 GEMM_THREADS = 256, TILE_ROWS = 128;

// The items of this block's matrix: all of them, or the choices of its expert.
struct ItemRange {
    u32 slot, begin, end;

    // It is empty if the expert has no slot.
    static DEVICE ItemRange of(const MultiplyArgs& args) {
        if (!args.groups) return {0, 0, args.items};
        const u32 slot = args.slots[block_z()];
        if (slot == ABSENT) return {};
        return {slot, args.groups[block_z()], args.groups[block_z() + 1]};
    }

    // Items past the end repeat the last.
    DEVICE u32 item(const MultiplyArgs& args, u32 index) const {
        index = least(index, end - 1);
        return args.groups ? args.groups[args.experts + 1 + index] : index;
    }
};

// An integer sum that starts from these bits is converted and scaled by one multiply-add. That is exact, since no scale
// has more than 22 significant bits.
constexpr int BIASED_ZERO = 0x4b400000;
DEVICE float scale_biased(float scale, int sum) { return multiply_add(scale, as_float(sum), -12582912.0f * scale); }

// The biased sums of one group, in sixteen rows of weights by eight items. Halves that differ in scale stay apart.
template <typename F> DEVICE void biased_dots(TwoWords a0, TwoWords a1, TwoWords b, int (&dots)[2][4]) {
    UNROLL for (u32 i = 0; i < 4; i++) dots[0][i] = dots[1][i] = BIASED_ZERO;
    if constexpr (F::HALVES) {
        mma_s8(dots[0], a0.first, a1.first, b.first);
        mma_s8(dots[1], a0.second, a1.second, b.second);
    } else {
        mma_s8(dots[0], a0, a1, b);
    }
}

// A block's finished sums, which pass through shared memory so that a warp writes neighbouring results.
template <u32 ITEMS> struct TileResults {
    float sums[ITEMS][TILE_ROWS + 4];

    // This thread's row of weights, for every second item. `factors` has one for each item, or is null.
    template <typename F> DEVICE void store(const Product& product, u32 slot, u32 tile, const u32* items,
                                            const float* factors, u32 count) const {
        constexpr u32 STRIDE = GEMM_THREADS / TILE_ROWS, AHEAD = 4;
        const u32 row = tile * TILE_ROWS + thread_index() % TILE_ROWS;
        if (row >= product.matrix.rows) return;
        const Epilogue finish = Epilogue::of<F>(product, block_z(), slot, row);
        NO_UNROLL for (u32 first = thread_index() / TILE_ROWS; first < count; first += AHEAD * STRIDE) {
            float *places[AHEAD], gates[AHEAD];
            UNROLL for (u32 i = 0; i < AHEAD; i++) {
                places[i] = product.out + (u64)items[first + i * STRIDE] * product.width + row;
                gates[i] = product.gated && first + i * STRIDE < count ? *places[i] : 0.0f;
            }
            UNROLL for (u32 i = 0; i < AHEAD; i++) {
                const u32 item = first + i * STRIDE;
                const float value = finish((factors ? factors[item] : 1.0f) * sums[item][row % TILE_ROWS]);
                if (item < count) *places[i] = product.gated ? product.activation(gates[i], value) : value;
            }
        }
    }
};
