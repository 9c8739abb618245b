// Quantizes activations to int8 with one scale per row, for the formats that have one per row. A block takes a row.
#pragma once
#include "hadamard.cuh"

constexpr u32 MAX_QUANTIZE_THREADS = 1024;

struct QuantizeRowsArgs {
    const float* input;
    // Null unless the rows are rotated.
    float* rotated;
    Quantized* quantized;
    u32 width, padding;
};

KERNEL(quantize_rows, MAX_QUANTIZE_THREADS, QuantizeRowsArgs) {
    SHARED Quad<float> exchange[MAX_QUANTIZE_THREADS];
    SHARED float peaks[MAX_QUANTIZE_THREADS / WARP];
    const u64 start = (u64)block_x() * args.width;
    const u32 own = 4 * thread_index(), span = 4 * block_threads(), lane = thread_index() % WARP;
    float peak = 0;
    NO_UNROLL for (u32 first = 0; first < args.width; first += span) {
        Quad<float> four = load_four<true>(args.input + start, first + own, args.width);
        if (args.rotated) {
            four = hadamard(flip_signs(four, first + own), args.width, exchange);
            store_four(args.rotated + start, first + own, args.width, four);
        }
        peak = larger_magnitude(peak, peak_of(four));
    }
    peak = lanes_peak<WARP>(peak);
    if (lane == 0) peaks[thread_index() / WARP] = peak;
    sync_block();
    peak = lanes_peak<WARP>(lane < block_threads() / WARP ? peaks[lane] : 0.0f);

    const float* row = (args.rotated ? args.rotated : args.input) + start;
    NO_UNROLL for (u32 first = 0; first < args.width; first += span) {
        const Quad<float> four = load_four<true>(row, first + own, args.width);
        store_quantized(args.quantized + start / GROUP, first + own, args.width, four, peak);
    }
}
