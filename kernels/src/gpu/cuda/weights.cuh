// A weight matrix in GPU memory: where its rows and side scales lie, and loads of float weights.
#pragma once
#include "codebook_formats.cuh"

struct Row {
    const u8* bytes;
    // The side scales along it, each for `tile_columns`. Null if there are none.
    const float* scales;
    u32 tile_columns;

    // What `unpack_group` and `FloatWeights` leave out, since it is the same for the whole row.
    template <typename F> DEVICE float factor() const {
        return (F::ROW_SCALE ? *(const float*)bytes : 1.0f) * (scales && !F::TILED ? *scales : 1.0f);
    }
};

struct Matrix {
    const u8* data;
    // The second is zero if there are no side scales.
    u64 slot_bytes, scales_offset;
    u32 rows, row_bytes, tile_rows, tile_columns, scales_per_row, padding;

    DEVICE Row row(u32 slot, u32 index) const {
        const u8* start = data + slot * slot_bytes;
        const float* scales = (const float*)(start + scales_offset);
        return {start + (u64)index * row_bytes, scales_offset ? scales + index / tile_rows * scales_per_row : nullptr,
                tile_columns};
    }
};

// A few weights of a float format, as stored.
template <typename F> struct FloatWeights {
    typedef typename F::Bits Bits;
    static constexpr u32 PER_WORD = 4 / sizeof(Bits), COUNT = PER_WORD == 1 ? 4 : 8, WORDS = COUNT / PER_WORD;
    struct alignas(4 * WORDS) Words {
        u32 at[WORDS];
    } words;
    float scale;

    // From a column that is a multiple of `COUNT`. Past the end they are zero. `WHOLE` is as for `load_four`.
    template <bool WHOLE> static DEVICE FloatWeights load(Row row, u32 column, u32 columns) {
        const Bits* from = (const Bits*)row.bytes + column;
        FloatWeights out = {{}, 1.0f};
        if (F::TILED && row.scales && column < columns) out.scale = row.scales[column / row.tile_columns];
        if constexpr (WHOLE) {
            if (column < columns) out.words = *(const Words*)from;
        } else {
            UNROLL for (u32 i = 0; i < COUNT; i++) {
                if (column + i < columns) out.words.at[i / PER_WORD] |= (u32)from[i] << 32 / PER_WORD * (i % PER_WORD);
            }
        }
        return out;
    }

    DEVICE float at(u32 i) const {
        const float value = F::widen(words.at[i / PER_WORD], i % PER_WORD);
        return F::TILED ? value * (E4M3_UNIT * scale) : value;
    }
};
