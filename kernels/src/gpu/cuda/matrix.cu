// The kernels that read weights. This is compiled once for each format, which `FORMAT` names.
#include "embed.cuh"
#include "gemm.cuh"
#include "gemv.cuh"

#define JOIN(kernel, format) kernel##_##format
#define NAMED(kernel, format) JOIN(kernel, format)

KERNEL(NAMED(embed, FORMAT), EMBED_THREADS, EmbedArgs) { embed<FORMAT>(args); }
CROWDED_KERNEL(NAMED(gemv, FORMAT), GEMV_THREADS, 4, MultiplyArgs) { gemv<FORMAT>(args); }
CROWDED_KERNEL(NAMED(gemm, FORMAT), GEMM_THREADS, 2, MultiplyArgs) { gemm<FORMAT>(args); }
