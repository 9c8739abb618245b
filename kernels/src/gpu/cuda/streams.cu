// Hyper-connections, with which a model has several residual streams. A thread takes one column of every stream, and a
// block a span of one row.
#include "basics.cuh"

constexpr u32 MAX_STREAMS = 8, STREAM_THREADS = 256;

// Each kernel reads only its own fields. `operand` is the gates, the logits or the update.
struct StreamsArgs {
    const float *input, *operand, *scales, *bias;
    float *mixing, *out;
    u32 count, width, rounds, has_matrix;
    float norm_eps, eps;
};

DEVICE u32 own_column() { return block_y() * STREAM_THREADS + thread_index(); }
DEVICE u64 narrow_place(const StreamsArgs& args) { return (u64)block_x() * args.width + own_column(); }
DEVICE u64 wide_place(const StreamsArgs& args, u32 stream) {
    return ((u64)block_x() * args.count + stream) * args.width + own_column();
}

// The thread's column of each stream. Past the last they are zero.
struct Column {
    float at[MAX_STREAMS];

    static DEVICE Column load(const StreamsArgs& args, const float* rows) {
        Column column;
        UNROLL for (u32 i = 0; i < MAX_STREAMS; i++) column.at[i] = i < args.count ? rows[wide_place(args, i)] : 0.0f;
        return column;
    }
};

KERNEL(streams_repeat, STREAM_THREADS, StreamsArgs) {
    if (own_column() >= args.width) return;
    const float value = args.input[narrow_place(args)];
    NO_UNROLL for (u32 stream = 0; stream < args.count; stream++) args.out[wide_place(args, stream)] = value;
}

KERNEL(streams_mean, STREAM_THREADS, StreamsArgs) {
    if (own_column() >= args.width) return;
    Column values = Column::load(args, args.input);
    if (args.operand) {
        const Column gates = Column::load(args, args.operand);
        UNROLL for (u32 i = 0; i < MAX_STREAMS; i++) values.at[i] *= sigmoid(gates.at[i]);
    }
    float sum = 0;
    UNROLL for (u32 i = 0; i < MAX_STREAMS; i++) sum += values.at[i];
    args.out[narrow_place(args)] = sum / args.count;
}

KERNEL(streams_add, STREAM_THREADS, StreamsArgs) {
    if (own_column() >= args.width) return;
    const float* gates = args.mixing + (u64)block_x() * args.count * (args.has_matrix ? 1 + args.count : 1);
    const float* matrix = gates + args.count;
    const Column values = Column::load(args, args.input);
    const float update = args.operand[narrow_place(args)];
    UNROLL for (u32 to = 0; to < MAX_STREAMS; to++) {
        if (to >= args.count) continue;
        float sum = args.has_matrix ? 0.0f : values.at[to];
        UNROLL for (u32 from = 0; from < MAX_STREAMS; from++)
            if (args.has_matrix && from < args.count) sum += matrix[from * args.count + to] * values.at[from];
        args.out[wide_place(args, to)] = sum + 2.0f * sigmoid(gates[to]) * update;
    }
}

// One row's logits, with their norm, scale and bias.
struct Logits {
    const StreamsArgs& args;
    float norm;

    DEVICE float operator()(u32 section, u32 place) const {
        const u32 index = section * args.count + place, per_row = args.count * (args.rounds ? 2 + args.count : 1);
        return args.operand[(u64)block_x() * per_row + index] * norm * args.scales[section] + args.bias[index];
    }
};

// Divides each row or each column by its sum. Those past the last stream stay zero.
template <bool ROWS, u32 SIZE> DEVICE void normalize_lines(const StreamsArgs& args, float (&matrix)[SIZE][SIZE]) {
    UNROLL for (u32 line = 0; line < SIZE; line++) {
        float total = 0;
        UNROLL for (u32 i = 0; i < SIZE; i++) total += ROWS ? matrix[line][i] : matrix[i][line];
        const float factor = line < args.count ? 1.0f / (total + args.eps) : 0.0f;
        UNROLL for (u32 i = 0; i < SIZE; i++) (ROWS ? matrix[line][i] : matrix[i][line]) *= factor;
    }
}

// The matrix is so small that one thread's registers beat any sharing.
template <u32 SIZE> DEVICE void write_mixing(const StreamsArgs& args, const Logits& logit) {
    const u32 count = args.count;
    float matrix[SIZE][SIZE];
    UNROLL for (u32 i = 0; i < SIZE; i++) {
        float peak = LOWEST, total = 0;
        UNROLL for (u32 j = 0; j < SIZE; j++) {
            matrix[i][j] = most(i, j) < count ? logit(2, i * count + j) : LOWEST;
            peak = larger(peak, matrix[i][j]);
        }
        UNROLL for (u32 j = 0; j < SIZE; j++) total += matrix[i][j] = exponential(matrix[i][j] - peak);
        const float share = 1.0f / total;
        UNROLL for (u32 j = 0; j < SIZE; j++) matrix[i][j] = most(i, j) < count ? matrix[i][j] * share + args.eps : 0.0f;
    }
    NO_UNROLL for (u32 round = 0; round < args.rounds; round++) {
        if (round > 0) normalize_lines<true>(args, matrix);
        normalize_lines<false>(args, matrix);
    }
    float* gates = args.mixing + (u64)block_x() * count * (1 + count);
    UNROLL for (u32 i = 0; i < SIZE; i++) {
        if (i < count) gates[i] = logit(1, i);
        UNROLL for (u32 j = 0; j < SIZE; j++)
            if (most(i, j) < count) gates[(1 + i) * count + j] = matrix[i][j];
    }
}

template <bool WHOLE> DEVICE float own_squares(const float* row, u32 width) {
    constexpr u32 STEP = 4 * STREAM_THREADS;
    float squares = 0;
    NO_UNROLL for (u32 first = 4 * thread_index(); first < width; first += 4 * STEP) {
        Quad<float> parts[4];
        UNROLL for (u32 i = 0; i < 4; i++) parts[i] = load_four<WHOLE>(row, first + i * STEP, width);
        UNROLL for (u32 i = 0; i < 16; i++) squares += parts[i / 4].at[i % 4] * parts[i / 4].at[i % 4];
    }
    return squares;
}

// Here a thread takes four columns, and a block past the row's end makes its mixing.
// Each block finds the row's norm itself, which is quicker than a second launch.
KERNEL(streams_connect, STREAM_THREADS, StreamsArgs) {
    SHARED float scratch[STREAM_THREADS / WARP];
    const u32 wide = args.count * args.width, column = 4 * own_column();
    const float* row = args.input + (u64)block_x() * wide;
    const float squares = wide % 4 == 0 ? own_squares<true>(row, wide) : own_squares<false>(row, wide);
    const Logits logit = {args, inverse_sqrt(block_sum<STREAM_THREADS>(squares, scratch) / wide + args.norm_eps)};
    if (column >= args.width) {
        if (thread_index() > 0) return;
        if (args.count <= 4) write_mixing<4>(args, logit);
        else write_mixing<MAX_STREAMS>(args, logit);
        return;
    }
    Quad<float> sum = {};
    NO_UNROLL for (u32 stream = 0; stream < args.count; stream++) {
        const Quad<float> four = load_four<false>(row + stream * args.width, column, args.width);
        const float weight = sigmoid(logit(0, stream)) + args.eps;
        UNROLL for (u32 i = 0; i < 4; i++) sum.at[i] += weight * four.at[i];
    }
    store_four(args.out + (u64)block_x() * args.width, column, args.width, sum);
}
