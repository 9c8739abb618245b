// The kernels that treat each row on its own: norms, quantization, copies and elementwise functions. Unless a kernel
// says otherwise, a thread takes four values, and a block a span of one row.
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
    u32 weight_sets;
};

// Four columns of each input. An absent one has no width, and so reads as zero.
template <bool WHOLE> struct PrepareInputs {
    Quad<float> input, addend, second;

    static DEVICE PrepareInputs load(const PrepareArgs& args, u64 start, u32 column) {
        const auto term = [&](const float* rows) {
            return load_four<WHOLE>((rows ? rows : args.input) + start, column, rows ? args.width : 0);
        };
        return {term(args.input), term(args.addend), term(args.second)};
    }

    DEVICE float sum(float scale, u32 i) const { return input.at[i] + scale * (addend.at[i] + second.at[i]); }
};

// Each block of a row finds the whole row's norm itself, which is quicker than a second launch.
template <bool WHOLE> DEVICE void prepare_span(const PrepareArgs& args, float* scratch) {
    const u64 start = (u64)block_x() * args.width;
    const u32 column = own_column();
    const PrepareInputs<WHOLE> own = PrepareInputs<WHOLE>::load(args, start, column);
    Quad<float> summed, weight = {{1, 1, 1, 1}};
    float factor = 1;
    if (args.weight) {
        weight = load_four<WHOLE>(args.weight + block_x() % args.weight_sets * args.width, column, args.width);
    }
    if (args.normed) {
        float squares = 0;
        NO_UNROLL for (u32 first = 4 * thread_index(); first < args.width; first += 4 * SPAN) {
            PrepareInputs<WHOLE> parts[4];
            UNROLL for (u32 i = 0; i < 4; i++) parts[i] = PrepareInputs<WHOLE>::load(args, start, first + i * SPAN);
            UNROLL for (u32 i = 0; i < 16; i++) {
                const float value = parts[i / 4].sum(args.scale, i % 4);
                squares += value * value;
            }
        }
        factor = inverse_sqrt(block_sum<ROW_THREADS>(squares, scratch) / args.width + args.eps);
    }
    Quad<float> x;
    UNROLL for (u32 i = 0; i < 4; i++) {
        summed.at[i] = own.sum(args.scale, i);
        x.at[i] = summed.at[i] * factor * weight.at[i];
    }
    if (args.sum) store_four(args.sum + start, column, args.width, summed);
    if (args.normed) store_four(args.normed + start, column, args.width, x);
    if (args.quantized) store_quantized(args.quantized + start / GROUP, column, args.width, x);
}

BOUNDED_KERNEL(prepare, ROW_THREADS, 3, PrepareArgs) {
    SHARED float scratch[ROW_THREADS / WARP];
    if (args.width % 4 == 0) prepare_span<true>(args, scratch);
    else prepare_span<false>(args, scratch);
}

struct QuantizeChosenArgs {
    const float* input;
    const u32 *slots, *groups;
    Quantized* quantized;
    u32 width, experts, shares, padding;
};

// `shares` blocks take the rows of one expert's choices in turn.
BOUNDED_KERNEL(quantize_chosen, ROW_THREADS, 3, QuantizeChosenArgs) {
    const u32 expert = block_x() / args.shares;
    if (args.slots[expert] == ABSENT) return;
    const u32 first = args.groups[expert] + block_x() % args.shares, end = args.groups[expert + 1];
    NO_UNROLL for (u32 place = first; place < end; place += args.shares) {
        const u64 start = (u64)args.groups[args.experts + 1 + place] * args.width;
        const Quad<float> four = load_four<true>(args.input + start, own_column(), args.width);
        store_quantized(args.quantized + start / GROUP, own_column(), args.width, four);
    }
}

struct LayerNormArgs {
    const float *input, *weight, *bias;
    float* out;
    u32 width;
    float eps;
};

// A block takes a whole row.
KERNEL(layer_norm, ROW_THREADS, LayerNormArgs) {
    SHARED float scratch[2][ROW_THREADS / WARP];
    const float* row = args.input + (u64)block_x() * args.width;
    float* out = args.out + (u64)block_x() * args.width;
    float sum = 0, squares = 0;
    for (u32 i = thread_index(); i < args.width; i += ROW_THREADS) sum += row[i];
    const float mean = block_sum<ROW_THREADS>(sum, scratch[0]) / args.width;
    for (u32 i = thread_index(); i < args.width; i += ROW_THREADS) squares += (row[i] - mean) * (row[i] - mean);
    const float factor = inverse_sqrt(block_sum<ROW_THREADS>(squares, scratch[1]) / args.width + args.eps);
    for (u32 i = thread_index(); i < args.width; i += ROW_THREADS)
        out[i] = (row[i] - mean) * factor * args.weight[i] + args.bias[i];
}

struct MixArgs {
    const float* parts;
    const Choice* choices;
    float* out;
    u32 used, width;
};

template <bool WHOLE> DEVICE void mix_span(const MixArgs& args) {
    Quad<float> sum = {};
    NO_UNROLL for (u32 first = 0; first < args.used; first += 8) {
        Choice choices[8];
        Quad<float> parts[8];
        const u32 item = block_x() * args.used + first, last = (block_x() + 1) * args.used - 1;
        UNROLL for (u32 k = 0; k < 8; k++)
            choices[k] = first + k < args.used ? args.choices[item + k] : Choice{ELSEWHERE, 0};
        UNROLL for (u32 k = 0; k < 8; k++) {
            const u32 width = choices[k].expert == ELSEWHERE ? 0 : args.width;
            if (width == 0) choices[k].weight = 0;
            parts[k] = load_four<WHOLE>(args.parts + (u64)least(item + k, last) * args.width, own_column(), width);
        }
        UNROLL for (u32 k = 0; k < 8; k++)
            UNROLL for (u32 i = 0; i < 4; i++) sum.at[i] += choices[k].weight * parts[k].at[i];
    }
    store_four(args.out + (u64)block_x() * args.width, own_column(), args.width, sum);
}

BOUNDED_KERNEL(mix, ROW_THREADS, 3, MixArgs) {
    if (args.width % 4 == 0) mix_span<true>(args);
    else mix_span<false>(args);
}

struct GatherArgs {
    const float* input;
    const u32* indices;
    float* out;
    u32 width, padding;
};

KERNEL(gather, ROW_THREADS, GatherArgs) {
    const float* from = args.input + (u64)args.indices[block_x()] * args.width;
    store_four(args.out + (u64)block_x() * args.width, own_column(), args.width,
               load_four<false>(from, own_column(), args.width));
}

struct SplitArgs {
    const float* input;
    float* outs[2];
    u32 widths[2], parts, padding;
};

// This and the kernels up to `transfer` give each thread one value.
KERNEL(split, ROW_THREADS, SplitArgs) {
    const u32 index = block_x() * ROW_THREADS + thread_index(), width = args.widths[0] + args.widths[1];
    const u32 part = index / width, column = index % width, which = column >= args.widths[0];
    if (part >= args.parts) return;
    args.outs[which][part * args.widths[which] + column - which * args.widths[0]] = args.input[index];
}

struct JoinArgs {
    const float* inputs[2];
    float* out;
    u32 widths[2], parts, padding;
};

KERNEL(join, ROW_THREADS, JoinArgs) {
    const u32 index = block_x() * ROW_THREADS + thread_index(), width = args.widths[0] + args.widths[1];
    const u32 part = index / width, column = index % width, which = column >= args.widths[0];
    if (part >= args.parts) return;
    args.out[index] = args.inputs[which][part * args.widths[which] + column - which * args.widths[0]];
}

struct ColumnsArgs {
    // It starts at the first column that is kept.
    const float* input;
    float* out;
    u32 input_width, width, count, padding;
};

KERNEL(columns, ROW_THREADS, ColumnsArgs) {
    const u32 index = block_x() * ROW_THREADS + thread_index();
    if (index >= args.count) return;
    args.out[index] = args.input[(u64)(index / args.width) * args.input_width + index % args.width];
}

// Each function reads only its own fields. `operand` is the gates, the ups or the factor.
struct ElementwiseArgs {
    const float *input, *operand;
    const RowEntry* rows;
    float* out;
    Activation activation;
    float cap, beta, low, high;
    u32 count, span, period, padding;
};

DEVICE float position_scale(const ElementwiseArgs& args, u32 row) {
    return 1.0f + args.beta * log_one_plus((float)(args.rows[row].position / args.period));
}

// `result` is an expression of the input `x` and its `index`.
#define ELEMENTWISE(name, result)                                   \
    KERNEL(name, ROW_THREADS, ElementwiseArgs) {                    \
        const u32 index = block_x() * ROW_THREADS + thread_index(); \
        if (index >= args.count) return;                            \
        const float x = args.input[index];                          \
        args.out[index] = result;                                   \
    }

ELEMENTWISE(gate, x * sigmoid(args.operand[index / args.span]))
ELEMENTWISE(softplus_gate, x * softplus(args.operand[index / args.span]))
ELEMENTWISE(activate, args.activation(x, args.operand[index]))
ELEMENTWISE(scale, x * args.operand[0])
ELEMENTWISE(scale_by_position, x * position_scale(args, index / args.span))
ELEMENTWISE(soft_cap, is_finite(x) ? args.cap * (2.0f * sigmoid(2.0f * x / args.cap) - 1.0f) : x)
ELEMENTWISE(clamp, at_most(at_least(x, args.low), args.high))

struct SmallCopy {
    const u32* from;
    u32* to;
    u64 words;
};

struct TransferArgs {
    SmallCopy pieces[8];
};

// Either end may be pinned host memory. For small copies this is quicker than a copy engine.
KERNEL(transfer, ROW_THREADS, TransferArgs) {
    const SmallCopy& piece = args.pieces[block_x()];
    const u32 word = own_column();
    if (word + 4 <= piece.words) *(Quad<u32>*)(piece.to + word) = *(const Quad<u32>*)(piece.from + word);
    else
        for (u32 last = word; last < piece.words; last++) piece.to[last] = piece.from[last];
}
