// The gate and the convolution that bring an n-gram embedding into the residual streams.
#include "basics.cuh"

constexpr u32 NGRAM_THREADS = 256;

struct NgramGateArgs {
    const float *x, *keys, *value, *norms[3];
    float *sum, *normed;
    u32 streams, width;
    float eps, least_score;
};

// A block takes one stream of one row.
KERNEL(ngram_gate, NGRAM_THREADS, NgramGateArgs) {
    SHARED float scratch[4][NGRAM_THREADS / WARP];
    const u32 row = block_x(), first = block_y() * args.width;
    const u64 start = (u64)row * args.streams * args.width + first;
    const float *x = args.x + start, *key = args.keys + start, *value = args.value + (u64)row * args.width;
    float x_squares = 0, key_squares = 0, value_squares = 0, product = 0;
    for (u32 i = thread_index(); i < args.width; i += NGRAM_THREADS) {
        x_squares += x[i] * x[i];
        key_squares += key[i] * key[i];
        value_squares += value[i] * value[i];
        product += x[i] * args.norms[0][first + i] * key[i] * args.norms[1][first + i];
    }
    const float width = args.width;
    const float x_factor = inverse_sqrt(block_sum<NGRAM_THREADS>(x_squares, scratch[0]) / width + args.eps);
    const float key_factor = inverse_sqrt(block_sum<NGRAM_THREADS>(key_squares, scratch[1]) / width + args.eps);
    const float value_square = block_sum<NGRAM_THREADS>(value_squares, scratch[2]) / width;
    const float score = block_sum<NGRAM_THREADS>(product, scratch[3]) * x_factor * key_factor * inverse_sqrt(width);
    const float size = larger_magnitude(score, args.least_score), root = size * inverse_sqrt(size);
    const float gate = sigmoid(score == 0 ? 0.0f : score < 0 ? -root : root);
    const float factor = gate * inverse_sqrt(gate * gate * value_square + args.eps);
    for (u32 i = thread_index(); i < args.width; i += NGRAM_THREADS) {
        args.sum[start + i] = x[i] + gate * value[i];
        args.normed[start + i] = value[i] * factor * args.norms[2][first + i];
    }
}

struct DilatedConvolutionArgs {
    const float *input, *residual, *weights;
    const Run* runs;
    float *states, *out;
    u64 slot_floats;
    u32 channels, taps, dilation, earlier_rows;

    // A channel's input at a step of a run. The run's first row is step `earlier_rows`.
    DEVICE float input_at(Run run, u32 step, u32 channel) const {
        if (step >= earlier_rows) return input[(u64)(run.first + step - earlier_rows) * channels + channel];
        return run.from == FRESH ? 0.0f : states[run.from * slot_floats + step * channels + channel];
    }
};

// A thread takes one channel through the rows of one run, so no other touches its part of a slot.
KERNEL(ngram_convolve, NGRAM_THREADS, DilatedConvolutionArgs) {
    const Run run = args.runs[block_x()];
    const u32 channel = block_y() * NGRAM_THREADS + thread_index();
    if (channel >= args.channels) return;
    for (u32 row = 0; row < run.rows; row++) {
        float sum = 0;
        for (u32 tap = 0; tap < args.taps; tap++)
            sum += args.weights[tap * args.channels + channel] * args.input_at(run, row + tap * args.dilation, channel);
        const u64 at = (u64)(run.first + row) * args.channels + channel;
        args.out[at] = args.residual[at] + silu(sum);
    }
    // Oldest first: a slot may be both read and written.
    for (u32 step = 0; step < args.earlier_rows; step++)
        args.states[run.to * args.slot_floats + step * args.channels + channel] =
            args.input_at(run, run.rows + step, channel);
}
