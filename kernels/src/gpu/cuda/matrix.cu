// The kernels that read weights. This is compiled once for each format, which `FORMAT` names.
#include "embed.cuh"
#include "gemm.cuh"
#include "gemv.cuh"

#define JOIN(kernel, format) kernel##_##format
#define NAMED(kernel, format) JOIN(kernel, format)

KERNEL(NAMED(embed, FORMAT), EMBED_THREADS, EmbedArgs) { embed<FORMAT>(args); }
PREFETCHING_KERNEL(NAMED(gemv, FORMAT), GEMV_THREADS, 4, MultiplyArgs, prefetch_weights<FORMAT>) { gemv<FORMAT>(args); }
PREFETCHING_KERNEL(NAMED(gemv_few, FORMAT), GEMV_THREADS, 4, MultiplyArgs, prefetch_weights<FORMAT>) {
    gemv_few<FORMAT>(args);
}
// Most cards have shared memory for one pipelined block, so that may as well have all the registers.
BOUNDED_KERNEL(NAMED(gemm, FORMAT), GEMM_THREADS, IS_PIPELINED<FORMAT> ? 1 : 2, MultiplyArgs) { gemm<FORMAT>(args); }
