// Kernels that move or reshape rows. A thread takes four values, and a block a span of one row.
#pragma once
#include "basics.cuh"

constexpr u32 ROW_THREADS = 256, SPAN = 4 * ROW_THREADS;

DEVICE u32 own_column() { return block_y() * SPAN + 4 * thread_index(); }

struct PrepareArgs {
    const float *input, *addend, *second;
    float* sum;
    const float* weight;
    float* normed;
    Quantized* quantized;
    u32 width;
    float scale, eps;
    u32 padding;
};

DEVICE Quad<float> load_summed(const PrepareArgs& args, u64 start, u32 column) {
    Quad<float> x = load_four(args.input + start, column, args.width), addend = {}, second = {};
    if (args.addend) addend = load_four(args.addend + start, column, args.width);
    if (args.second) second = load_four(args.second + start, column, args.width);
    UNROLL for (u32 i = 0; i < 4; i++) x.at[i] += args.scale * (addend.at[i] + second.at[i]);
    return x;
}

// Each block of a row finds the whole row's norm itself, which is quicker than a second launch.
KERNEL(prepare, ROW_THREADS, PrepareArgs) {
    SHARED float scratch[ROW_THREADS / WARP];
    const u64 start = (u64)block_x() * args.width;
    const u32 column = own_column();
    const Quad<float> summed = load_summed(args, start, column);
    Quad<float> x = summed;
    if (args.weight) {
        const Quad<float> weight = load_four(args.weight, column, args.width);
        float squares = 0;
        NO_UNROLL for (u32 first = 4 * thread_index(); first < args.width; first += 4 * SPAN) {
            Quad<float> parts[4];
            UNROLL for (u32 i = 0; i < 4; i++) parts[i] = load_summed(args, start, first + i * SPAN);
            UNROLL for (u32 i = 0; i < 16; i++) squares += parts[i / 4].at[i % 4] * parts[i / 4].at[i % 4];
        }
        const float factor = inverse_sqrt(block_sum<ROW_THREADS>(squares, scratch) / args.width + args.eps);
        UNROLL for (u32 i = 0; i < 4; i++) x.at[i] = x.at[i] * factor * weight.at[i];
        store_four(args.normed + start, column, args.width, x);
    }
    if (args.sum) store_four(args.sum + start, column, args.width, summed);
    if (args.quantized) store_quantized(args.quantized + start / GROUP, column, args.width, x);
}

struct MixArgs {
    const float* parts;
    const Choice* choices;
    float* out;
    u32 used, width;
};

KERNEL(mix, ROW_THREADS, MixArgs) {
    Quad<float> sum = {};
    NO_UNROLL for (u32 first = 0; first < args.used; first += 8) {
        Choice choices[8];
        Quad<float> parts[8] = {};
        const u64 item = (u64)block_x() * args.used + first;
        UNROLL for (u32 k = 0; k < 8; k++) choices[k] = first + k < args.used ? args.choices[item + k] : Choice{ELSEWHERE, 0};
        UNROLL for (u32 k = 0; k < 8; k++) {
            if (choices[k].expert == ELSEWHERE) choices[k].weight = 0;
            else parts[k] = load_four(args.parts + (item + k) * args.width, own_column(), args.width);
        }
        UNROLL for (u32 k = 0; k < 8; k++) UNROLL for (u32 i = 0; i < 4; i++) sum.at[i] += choices[k].weight * parts[k].at[i];
    }
    store_four(args.out + (u64)block_x() * args.width, own_column(), args.width, sum);
}

struct GatherArgs {
    const float* input;
    const u32* indices;
    float* out;
    u32 width, padding;
};

KERNEL(gather, ROW_THREADS, GatherArgs) {
    const Quad<float> four = load_four(args.input + (u64)args.indices[block_x()] * args.width, own_column(), args.width);
    store_four(args.out + (u64)block_x() * args.width, own_column(), args.width, four);
}

struct TransferArgs {
    struct {
        const u32* from;
        u32* to;
        u64 words;
    } pieces[8];
};

// Either end may be pinned host memory. For small copies this is quicker than a copy engine.
KERNEL(transfer, ROW_THREADS, TransferArgs) {
    const auto& piece = args.pieces[block_x()];
    const u32 word = own_column();
    if (word + 4 <= piece.words) *(Quad<u32>*)(piece.to + word) = *(const Quad<u32>*)(piece.from + word);
    else for (u32 last = word; last < piece.words; last++) piece.to[last] = piece.from[last];
}
