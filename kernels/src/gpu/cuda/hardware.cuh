// The CUDA intrinsics and inline PTX that the kernels use. The simulator supplies the same names in plain C++.
//
// Blocks are one-dimensional and whole warps. Every lane of a warp takes part in each shuffle and each `mma`.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

constexpr u32 WARP = 32;

// Sixteen bytes that move in one access, and so must be aligned.
template <typename T> struct alignas(16) Quad {
    T at[4];
};

// Starts the definition of a kernel of which a multiprocessor must hold `blocks`. Its one parameter is `args`.
// It takes two steps, so that a name made by a macro is expanded before it is pasted.
#define BOUNDED_KERNEL(name, threads, blocks, Args) NAMED_KERNEL(name, threads, blocks, Args, (void))
// `ahead(args)` runs before the kernels before this one have ended, so it may do nothing but `prefetch`.
#define PREFETCHING_KERNEL(name, threads, blocks, Args, ahead) NAMED_KERNEL(name, threads, blocks, Args, ahead)
// With no number of blocks at all, the assembler saves registers by putting off loads.
#define KERNEL(name, threads, Args) BOUNDED_KERNEL(name, threads, 1, Args)

#ifndef __CUDACC__
#include "simulated_hardware.h"
#else

// Starts a line of PTX that is a comment until the module is loaded on such a card. That spares a third bundle.
#define FROM_SM_90 "//sm_90 "

// From sm_90 a kernel is launched while those before it still run, and waits here for them to end.
#define NAMED_KERNEL(name, threads, blocks, Args, ahead)                                                    \
    DEVICE void run_##name(const Args& args);                                                               \
    extern "C" __global__ void __launch_bounds__(threads, blocks) name(const __grid_constant__ Args args) { \
        asm volatile(FROM_SM_90 "griddepcontrol.launch_dependents;");                                       \
        ahead(args);                                                                                        \
        asm volatile(FROM_SM_90 "griddepcontrol.wait;" ::: "memory");                                       \
        run_##name(args);                                                                                   \
    }                                                                                                       \
    DEVICE void run_##name(const Args& args)
#define DEVICE __device__ __forceinline__
#define SHARED __shared__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

DEVICE u32 thread_index() { return threadIdx.x; }
DEVICE u32 block_threads() { return blockDim.x; }
DEVICE u32 block_x() { return blockIdx.x; }
DEVICE u32 block_y() { return blockIdx.y; }
DEVICE u32 block_z() { return blockIdx.z; }
DEVICE u32 blocks_x() { return gridDim.x; }

DEVICE void sync_block() { __syncthreads(); }
// `T` is 32 bits wide.
template <typename T> DEVICE T shuffle(T value, u32 lane) { return __shfl_sync(~0u, value, lane); }
template <typename T> DEVICE T shuffle_xor(T value, u32 mask) { return __shfl_xor_sync(~0u, value, mask); }
// On shared or global memory. Returns the old value.
DEVICE u32 atomic_add(u32* place, u32 amount) { return atomicAdd(place, amount); }

// Brings the line of 128 bytes around an address into the second cache. Before sm_90 that cache may be too small to
// keep what all blocks ask for, so nothing is done.
DEVICE void prefetch(const void* address) {
    asm volatile(FROM_SM_90 "prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

// The shared memory that the launch asked for, which may be more than the 48 KiB that a kernel can declare.
template <typename T> DEVICE T& dynamic_shared() {
    extern __shared__ Quad<u32> launch_shared[];
    return *(T*)launch_shared;
}

DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Before sm_80 there are none of the next three.
constexpr bool HAS_ASYNC_COPIES = __CUDA_ARCH__ >= 800;

// Starts a copy of 4, 8 or 16 aligned bytes to shared memory. They are there once this thread has committed it and
// waited for it, and for other threads after a barrier that follows.
template <u32 BYTES> DEVICE void copy_async(void* to, const void* from) {
    const u64 source = __cvta_generic_to_global(from);
    // Only whole quads can pass the first cache by.
    if constexpr (BYTES == 16) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(source) : "memory");
    } else {
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(to)), "l"(source), "n"(BYTES)
                     : "memory");
    }
}

// Makes a group of the copies that this thread has started since the last.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Waits for all of this thread's groups but the `LATEST`.
template <u32 LATEST> DEVICE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(LATEST) : "memory");
}

// Each lane names a quad of shared memory. Result `i` is word `lane % 4` of the quad of lane `8 * i + lane / 4`.
DEVICE Quad<u32> load_matrices(const Quad<u32>* own) {
    Quad<u32> words;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
                 : "r"(shared_address(own)));
    return words;
}

DEVICE u32 count_bits(u32 word) { return __popc(word); }
DEVICE float as_float(u32 bits) { return __uint_as_float(bits); }
DEVICE u32 as_bits(float value) { return __float_as_uint(value); }
// Ties go to even, and NaN to zero.
DEVICE int round_to_int(float value) { return __float2int_rn(value); }
// With one rounding.
DEVICE float multiply_add(float a, float b, float c) { return __fmaf_rn(a, b, c); }
DEVICE float exponential(float value) { return __expf(value); }
DEVICE float log_one_plus(float value) { return log1pf(value); }
DEVICE float inverse_sqrt(float value) { return rsqrtf(value); }
// If one is NaN, the other.
DEVICE float larger(float a, float b) { return fmaxf(a, b); }
DEVICE float smaller(float a, float b) { return fminf(a, b); }
DEVICE float magnitude(float value) { return fabsf(value); }

DEVICE float half_to_float(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

DEVICE u16 float_to_half(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

// `sum` plus the products of four signed bytes.
DEVICE int dp4a(u32 a, u32 b, int sum) {
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
}

// Byte `i` of the result is the byte of `high:low` that the low three bits of nibble `i` of `picks` name.
DEVICE u32 pick_bytes(u32 low, u32 high, u32 picks) { return __byte_perm(low, high, picks); }

// The matrix products: `sums (16x8) += a (16xK) * b (8xK) transposed`. With `g = lane / 4` and `t = lane % 4`,
// `sums` holds [g][2t], [g][2t + 1], [g + 8][2t] and [g + 8][2t + 1]. A row of an operand is four words:
// `a0` is word `t` of row `g`, `a1` word `t` of row `g + 8`, and `b` word `t` of row `g`.

// K is 16 signed bytes.
DEVICE void mma_s8(int (&sums)[4], u32 a0, u32 a1, u32 b) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(a0), "r"(a1), "r"(b));
#else
    asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
        : "+r"(sums[0]), "+r"(sums[1])
        : "r"(a0), "r"(b));
    asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
        : "+r"(sums[2]), "+r"(sums[3])
        : "r"(a1), "r"(b));
#endif
}

// K is 8 halves.
DEVICE void mma_f16(float (&sums)[4], u32 a0, u32 a1, u32 b) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a0), "r"(a1), "r"(b));
}

// Before sm_80 there is no `mma_bf16`.
constexpr bool HAS_BF16_MMA = __CUDA_ARCH__ >= 800;

// Rounds to the nearest. Like `mma_bf16`, it needs sm_80.
DEVICE u32 pack_bfloats(float low, float high) {
    u32 both = 0;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
#endif
    return both;
}

// K is 8 bfloats.
DEVICE void mma_bf16(float (&sums)[4], u32 a0, u32 a1, u32 b) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a0), "r"(a1), "r"(b));
#endif
}

#endif

struct TwoWords {
    u32 first, second;
};

// Each of these is two of the above along K, which from sm_80 is one instruction.
#if __CUDA_ARCH__ >= 800
#define MMA_TWICE(name, Sum, shape_and_types, kind)                                                       \
    DEVICE void name(Sum (&sums)[4], TwoWords a0, TwoWords a1, TwoWords b) {                              \
        asm("mma.sync.aligned." shape_and_types " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"  \
            : kind(sums[0]), kind(sums[1]), kind(sums[2]), kind(sums[3])                                  \
            : "r"(a0.first), "r"(a1.first), "r"(a0.second), "r"(a1.second), "r"(b.first), "r"(b.second)); \
    }
#else
#define MMA_TWICE(name, Sum, shape_and_types, kind)                          \
    DEVICE void name(Sum (&sums)[4], TwoWords a0, TwoWords a1, TwoWords b) { \
        name(sums, a0.first, a1.first, b.first);                             \
        name(sums, a0.second, a1.second, b.second);                          \
    }
#endif
MMA_TWICE(mma_s8, int, "m16n8k32.row.col.s32.s8.s8.s32", "+r")
MMA_TWICE(mma_f16, float, "m16n8k16.row.col.f32.f16.f16.f32", "+f")
MMA_TWICE(mma_bf16, float, "m16n8k16.row.col.f32.bf16.bf16.f32", "+f")
