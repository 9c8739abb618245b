// The embedding lookup. A block takes 1,024 values of a token's row, and a thread four.
#pragma once
#include "hadamard.cuh"
#include "weights.cuh"

struct EmbedArgs {
    Matrix table;
    const void* codebook;
    const RowEntry* rows;
    float* out;
    u32 first_token, columns, rotated;
    float scale;
};

constexpr u32 EMBED_THREADS = MAX_HADAMARD / 4;

template <typename F> DEVICE void embed(const EmbedArgs& args) {
    const u32 token = args.rows[block_x()].token - args.first_token;
    const u32 column = block_y() * MAX_HADAMARD + 4 * thread_index();
    if (token >= args.table.rows) return;
    const Row row = args.table.row(0, token);
    const float factor = args.scale * row.factor<F>();
    Quad<float> four = {};
    if constexpr (F::INTEGER) {
        const Unpacked w = unpack_group<F>(row.bytes, least(column, args.columns - 1) / GROUP, args.codebook);
        const bool second = column & 16;
        u32 word = 0;
        UNROLL for (u32 i = 0; i < 8; i++) word = i == column % GROUP / 4 ? w.q[i] : word;
        UNROLL for (u32 i = 0; i < 4; i++) {
            four.at[i] = (second ? w.scale[1] : w.scale[0]) * signed_byte(word, i) - (second ? w.min[1] : w.min[0]);
        }
    } else {
        const u32 skipped = column % FloatWeights<F>::COUNT;
        const FloatWeights<F> w = FloatWeights<F>::template load<false>(row, column - skipped, args.columns);
        UNROLL for (u32 i = 0; i < 4; i++) four.at[i] = skipped ? w.at(FloatWeights<F>::COUNT - 4 + i) : w.at(i);
    }
    if constexpr (F::ROW_SCALE) {
        SHARED Quad<float> exchange[EMBED_THREADS];
        if (args.rotated) four = flip_signs(hadamard(four, args.columns, exchange), column);
    }
    UNROLL for (u32 i = 0; i < 4; i++) four.at[i] *= factor;
    store_four(args.out + (u64)block_x() * args.columns, column, args.columns, four);
}
