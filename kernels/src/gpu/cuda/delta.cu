// Delta attention or Mamba-2, in three launches. Only the second goes through a sequence's rows in order.
//
// A slot holds each head's state with the key's channel innermost, and then the last inputs of the convolution.
#include "basics.cuh"

constexpr u32 DELTA_THREADS = 128, DELTA_WARPS = DELTA_THREADS / WARP, MAX_DIM = 256, TAPS = 4;
constexpr float LENGTH_EPS = 1.0e-6f;

struct DeltaArgs {
    // Queries, keys and values.
    const float *inputs[3], *convolutions[3];
    const float *decay, *decay_bias, *rates, *beta, *norm, *gate;
    // Null except in Mamba-2. The biases run through the values, the keys and the queries.
    const float *biases, *skips;
    const Run* runs;
    float* states;
    // What `delta_prepare` makes of the inputs, of `decay` and of `beta`, each in the same shape.
    float *convolved[3], *fades, *strengths;
    float* out;
    u64 slot_floats;
    u32 run_count, heads, key_heads, key_dim, value_dim, decays, tiled, silu_gate, has_floor;
    float decay_floor, eps;
    u32 is_mamba;

    DEVICE u32 width(u32 input) const { return input < 2 ? key_heads * key_dim : heads * value_dim; }

    DEVICE float bias(u32 input, u32 channel) const {
        return biases[(input < 2 ? width(2) + (1 - input) * width(0) : 0) + channel];
    }

    // Where a slot keeps one channel of an input, from `TAPS - 1 - tap` rows before the next.
    DEVICE float& earlier(u32 slot, u32 input, u32 tap, u32 channel) const {
        const u32 before = heads * key_dim * value_dim + (TAPS - 1) * input * width(0);
        return states[slot * slot_floats + before + tap * width(input) + channel];
    }

    // What tap `tap` of the convolution sees in row `index` of a run.
    DEVICE float tapped(Run run, u32 index, u32 tap, u32 input, u32 channel) const {
        const u32 at = index + tap;
        if (at >= TAPS - 1) return inputs[input][(u64)(run.first + at - (TAPS - 1)) * width(input) + channel];
        return run.from == FRESH ? 0.0f : earlier(run.from, input, at, channel);
    }
};

DEVICE void prepare_decays(const DeltaArgs& args, u64 row, u32 head, u32 lane) {
    const u64 unit = row * args.heads + head;
    const float rate = args.rates[head];
    if (lane == 0 && !args.is_mamba) args.strengths[unit] = sigmoid(args.beta[unit]);
    NO_UNROLL for (u32 i = lane; i < args.decays; i += WARP) {
        const float a = args.decay[unit * args.decays + i] + args.decay_bias[head * args.decays + i];
        const float step = softplus(a);
        if (args.is_mamba) args.strengths[unit] = step;
        args.fades[unit * args.decays + i] =
            exponential(args.has_floor ? args.decay_floor * sigmoid(rate * a) : -rate * step);
    }
}

// A warp takes one head of one row: of the queries, the keys, the values, or else the decays.
KERNEL(delta_prepare, DELTA_THREADS, DeltaArgs) {
    constexpr u32 HELD = MAX_DIM / WARP;
    const u32 row = block_x(), lane = thread_index() % WARP, unit = block_y() * DELTA_WARPS + thread_index() / WARP;
    const u32 input = least(unit / args.key_heads, 2), head = unit - input * args.key_heads;
    if (head >= 2 * args.heads) return;
    if (head >= args.heads) return prepare_decays(args, row, head - args.heads, lane);
    u32 low = 0;
    for (u32 high = args.run_count; high - low > 1;) {
        const u32 middle = (low + high) / 2;
        if (args.runs[middle].first <= row) low = middle;
        else high = middle;
    }
    const Run run = args.runs[low];
    const u32 dim = input < 2 ? args.key_dim : args.value_dim;
    float x[HELD] = {}, squares = 0;
    UNROLL for (u32 i = 0; i < HELD; i++) {
        if (lane + i * WARP >= dim) break;
        const u32 channel = head * dim + lane + i * WARP;
        const Quad<float> taps = ((const Quad<float>*)args.convolutions[input])[channel];
        if (args.is_mamba) x[i] = args.bias(input, channel);
        UNROLL for (u32 tap = 0; tap < TAPS; tap++)
            x[i] += taps.at[tap] * args.tapped(run, row - run.first, tap, input, channel);
    }
    UNROLL for (u32 i = 0; i < HELD; i++) x[i] = silu(x[i]), squares += x[i] * x[i];
    squares = lanes_sum<WARP>(squares) + LENGTH_EPS;
    const float factor = input == 2 || args.is_mamba ? 1.0f : inverse_sqrt(input == 0 ? squares * dim : squares);
    float* out = args.convolved[input] + (u64)row * args.width(input) + head * dim;
    UNROLL for (u32 i = 0; i < HELD; i++)
        if (lane + i * WARP < dim) out[lane + i * WARP] = x[i] * factor;
}

// A team of lanes keeps one column of a head's state in its registers.
constexpr u32 TEAM = 8, SCAN_COLUMNS = DELTA_THREADS / TEAM;

// Some rows' operands, brought in together so that no row waits for memory. Past a key's end they are zero.
template <u32 DIM> struct ScanInputs {
    static constexpr u32 QUADS = DIM / 4, ROWS = 4 * DELTA_THREADS / QUADS;
    Quad<float> queries[ROWS][QUADS], keys[ROWS][QUADS], fades[ROWS][QUADS];
    float values[ROWS][SCAN_COLUMNS], strengths[ROWS];

    DEVICE void load(const DeltaArgs& args, u64 first, u32 count, u32 head) {
        const u32 key_head = args.tiled ? head % args.key_heads : head / (args.heads / args.key_heads);
        const u32 quad = thread_index() % QUADS, own = thread_index() % SCAN_COLUMNS;
        UNROLL for (u32 step = 0; step < ROWS; step += DELTA_THREADS / QUADS) {
            const u32 index = step + thread_index() / QUADS;
            const u64 row = first + least(index, count - 1), start = (row * args.key_heads + key_head) * args.key_dim;
            const float* fade = args.fades + (row * args.heads + head) * args.decays;
            queries[index][quad] = load_four<true>(args.convolved[0] + start, 4 * quad, args.key_dim);
            keys[index][quad] = load_four<true>(args.convolved[1] + start, 4 * quad, args.key_dim);
            fades[index][quad] = args.decays == 1 ? Quad<float>{{*fade, *fade, *fade, *fade}}
                                                  : load_four<true>(fade, 4 * quad, args.key_dim);
        }
        const u32 column = least(block_x() * SCAN_COLUMNS + own, args.value_dim - 1);
        UNROLL for (u32 step = 0; step < ROWS; step += DELTA_THREADS / SCAN_COLUMNS) {
            const u32 index = step + thread_index() / SCAN_COLUMNS;
            const u64 unit = (first + least(index, count - 1)) * args.heads + head;
            values[index][own] = args.convolved[2][unit * args.value_dim + column];
            if (own == 0) strengths[index] = args.strengths[unit];
        }
    }
};

// The blocks of a run share this out. `delta_prepare` has read the old inputs by now.
DEVICE void keep_last_inputs(const DeltaArgs& args, Run run) {
    const u32 keys = args.width(0), stride = args.heads * blocks_x() * DELTA_THREADS;
    const u32 first = (block_y() * blocks_x() + block_x()) * DELTA_THREADS + thread_index();
    NO_UNROLL for (u32 index = first; index < 2 * keys + args.width(2); index += stride) {
        const u32 input = least(index / keys, 2), channel = index - input * keys;
        float last[TAPS - 1];
        UNROLL for (u32 tap = 0; tap < TAPS - 1; tap++) last[tap] = args.tapped(run, run.rows, tap, input, channel);
        UNROLL for (u32 tap = 0; tap < TAPS - 1; tap++) args.earlier(run.to, input, tap, channel) = last[tap];
    }
}

// A block takes 16 columns of one head, through one run.
template <u32 DIM, bool MAMBA> DEVICE void scan(const DeltaArgs& args) {
    constexpr u32 HELD = DIM / 4 / TEAM;
    SHARED ScanInputs<DIM> stage;
    const Run run = args.runs[block_z()];
    const u32 head = block_y(), team = thread_index() / TEAM, lane = thread_index() % TEAM;
    const u32 column = block_x() * SCAN_COLUMNS + team, dim = column < args.value_dim ? args.key_dim : 0;
    const auto stored = [&](u32 slot) {
        return args.states + slot * args.slot_floats + (head * args.value_dim + column) * args.key_dim;
    };
    const float skip = MAMBA ? args.skips[head] : 0.0f;
    Quad<float> state[HELD] = {};
    if (run.from != FRESH) {
        UNROLL for (u32 m = 0; m < HELD; m++) state[m] = load_four<true>(stored(run.from), 4 * (lane + m * TEAM), dim);
    }
    NO_UNROLL for (u32 done = 0; done < run.rows; done += stage.ROWS) {
        const u32 count = least(run.rows - done, stage.ROWS);
        sync_block();
        stage.load(args, run.first + done, count, head);
        sync_block();
        NO_UNROLL for (u32 index = 0; index < count; index++) {
            Quad<float> keys[HELD];
            float known[4] = {}, read[4] = {};
            UNROLL for (u32 m = 0; m < HELD; m++) {
                const Quad<float> fades = stage.fades[index][lane + m * TEAM];
                keys[m] = stage.keys[index][lane + m * TEAM];
                UNROLL for (u32 i = 0; i < 4; i++) known[i] += keys[m].at[i] * (state[m].at[i] *= fades.at[i]);
            }
            const float value = stage.values[index][team];
            const float recalled = MAMBA ? 0.0f : lanes_sum<TEAM>((known[0] + known[1]) + (known[2] + known[3]));
            const float change = stage.strengths[index] * (value - recalled);
            UNROLL for (u32 m = 0; m < HELD; m++) {
                const Quad<float> query = stage.queries[index][lane + m * TEAM];
                UNROLL for (u32 i = 0; i < 4; i++) read[i] += query.at[i] * (state[m].at[i] += keys[m].at[i] * change);
            }
            const float out = lanes_sum<TEAM>((read[0] + read[1]) + (read[2] + read[3]));
            const u64 unit = (u64)(run.first + done + index) * args.heads + head;
            if (lane == 0 && dim > 0) args.out[unit * args.value_dim + column] = MAMBA ? out + skip * value : out;
        }
    }
    UNROLL for (u32 m = 0; m < HELD; m++)
        if (4 * (lane + m * TEAM) < dim) ((Quad<float>*)stored(run.to))[lane + m * TEAM] = state[m];
    keep_last_inputs(args, run);
}

KERNEL(delta_scan_128, DELTA_THREADS, DeltaArgs) { scan<128, false>(args); }
KERNEL(delta_scan_256, DELTA_THREADS, DeltaArgs) { scan<256, false>(args); }
KERNEL(delta_scan_mamba_128, DELTA_THREADS, DeltaArgs) { scan<128, true>(args); }
KERNEL(delta_scan_mamba_256, DELTA_THREADS, DeltaArgs) { scan<256, true>(args); }

// Norms and gates the output in place. A warp takes one head of one row.
KERNEL(delta_finish, DELTA_THREADS, DeltaArgs) {
    constexpr u32 HELD = MAX_DIM / WARP;
    const u32 lane = thread_index() % WARP, head = block_y() * DELTA_WARPS + thread_index() / WARP;
    if (head >= args.heads) return;
    const u64 start = ((u64)block_x() * args.heads + head) * args.value_dim;
    float x[HELD], gates[HELD], weights[HELD], squares = 0;
    UNROLL for (u32 i = 0; i < HELD; i++) {
        const u32 own = least(lane + i * WARP, args.value_dim - 1);
        x[i] = args.out[start + own], gates[i] = args.gate[start + own], weights[i] = args.norm[own];
    }
    UNROLL for (u32 i = 0; i < HELD; i++) squares += lane + i * WARP < args.value_dim ? x[i] * x[i] : 0.0f;
    const float factor = inverse_sqrt(lanes_sum<WARP>(squares) / args.value_dim + args.eps);
    UNROLL for (u32 i = 0; i < HELD; i++) {
        const float gate = sigmoid(gates[i]) * (args.silu_gate ? gates[i] : 1.0f);
        if (lane + i * WARP < args.value_dim) args.out[start + lane + i * WARP] = x[i] * factor * weights[i] * gate;
    }
}

// Mamba-2 gates first, and then norms. A block takes one group of one row.
KERNEL(delta_finish_mamba, DELTA_THREADS, DeltaArgs) {
    SHARED float sums[DELTA_WARPS];
    const u32 width = args.width(2) / args.key_heads, first = block_y() * width;
    const u64 start = (u64)block_x() * args.width(2) + first;
    float squares = 0;
    for (u32 i = thread_index(); i < width; i += DELTA_THREADS) {
        const float x = args.out[start + i] * silu(args.gate[start + i]);
        args.out[start + i] = x;
        squares += x * x;
    }
    const float factor = inverse_sqrt(block_sum<DELTA_THREADS>(squares, sums) / width + args.eps);
    for (u32 i = thread_index(); i < width; i += DELTA_THREADS) args.out[start + i] *= factor * args.norm[first + i];
}
