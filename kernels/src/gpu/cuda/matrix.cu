// The kernels that read weights. This is compiled once for each format, which `FORMAT` names.
#include "gemm.cuh"
#include "gemv.cuh"

struct EmbedArgs {
    const u8* table;
    const RowEntry* rows;
    float* out;
    u32 first_token, tokens, columns, row_bytes;
    float scale;
    u32 padding;
};

constexpr u32 EMBED_THREADS = 128;

template <typename F> DEVICE void embed(const EmbedArgs& args) {
    const u32 token = args.rows[block_x()].token - args.first_token;
    if (token >= args.tokens) return;
    const u8* row = args.table + (u64)token * args.row_bytes;
    float* out = args.out + (u64)block_x() * args.columns;
    if constexpr (F::INTEGER) {
        for (u32 group = thread_index(); group < args.columns / GROUP; group += EMBED_THREADS) {
            const Unpacked w = unpack_group<F>(row, group);
            UNROLL for (u32 i = 0; i < 8; i++) {
                Quad<float> four;
                UNROLL for (u32 j = 0; j < 4; j++) {
                    four.at[j] = args.scale * (w.scale[i / 4] * signed_byte(w.q[i], j) - w.min[i / 4]);
                }
                ((Quad<float>*)out)[8 * group + i] = four;
            }
        }
    } else {
        for (u32 column = thread_index(); column < args.columns; column += EMBED_THREADS) {
            out[column] = args.scale * F::widen(((const typename F::Bits*)row)[column]);
        }
    }
}

#define JOIN(kernel, format) kernel##_##format
#define NAMED(kernel, format) JOIN(kernel, format)

KERNEL(NAMED(embed, FORMAT), EMBED_THREADS, EmbedArgs) { embed<FORMAT>(args); }
CROWDED_KERNEL(NAMED(gemv, FORMAT), GEMV_THREADS, 5, MultiplyArgs) { gemv<FORMAT>(args); }
CROWDED_KERNEL(NAMED(gemm, FORMAT), GEMM_THREADS, 2, MultiplyArgs) { gemm<FORMAT>(args); }
