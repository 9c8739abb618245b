// What several kernels share: the batch's tables, activations, warp and block reductions, and quantization to int8.
#pragma once
#include "hardware.cuh"

constexpr u32 ABSENT = 0xffffffff;
constexpr u32 ELSEWHERE = 0xffffffff;
constexpr u32 GROUP = 32;
// Below every score, yet finite, so that the difference of two is never NaN.
constexpr float LOWEST = -3.0e38f;

struct RowEntry {
    u32 token, position, pages, ahead;
};

// Rows of one sequence, with the slots from which their recurrent state is read and to which it goes.
struct Run {
    u32 first, rows, from, to;
};

// As `Run::from`, a state of zeros.
constexpr u32 FRESH = 0xffffffff;

struct Choice {
    u32 expert;
    float weight;
};

// A group of activations: value `i` is `scale * q[i]`. `sum` adds up the values of each half.
struct alignas(16) Quantized {
    u32 q[8];
    float scale, total, sum[2];
};

DEVICE u32 least(u32 a, u32 b) { return a < b ? a : b; }
DEVICE u32 most(u32 a, u32 b) { return a < b ? b : a; }

// Unlike `larger` and `smaller`, these three keep NaN, which must reach the logits to be noticed.
DEVICE float larger_magnitude(float a, float b) {
    return as_float(most(as_bits(a) & 0x7fffffff, as_bits(b) & 0x7fffffff));
}
DEVICE float at_most(float value, float limit) { return value > limit ? limit : value; }
DEVICE float at_least(float value, float limit) { return value < limit ? limit : value; }

DEVICE float sigmoid(float value) { return 1.0f / (1.0f + exponential(-value)); }
DEVICE float silu(float value) { return value * sigmoid(value); }
DEVICE float softplus(float value) { return larger(value, 0.0f) + log_one_plus(exponential(-magnitude(value))); }
DEVICE bool is_finite(float value) { return (as_bits(value) & 0x7fffffff) < 0x7f800000; }
DEVICE u32 pack_halves(float low, float high) { return float_to_half(low) | (u32)float_to_half(high) << 16; }
DEVICE int signed_byte(u32 word, u32 index) { return (signed char)(word >> 8 * index); }

struct Activation {
    float sharpness, cubic, gate_limit, limit, up_scale, up_offset;

    DEVICE float operator()(float gate, float up) const {
        gate = at_most(gate, gate_limit);
        const float opened = gate * sigmoid((sharpness + cubic * gate * gate) * gate);
        return at_most(opened, limit) * (up_scale * at_most(at_least(up, -limit), limit) + up_offset);
    }
};

// Over each aligned run of `LANES` lanes.
template <u32 LANES, typename T> DEVICE T lanes_sum(T value) {
    UNROLL for (u32 mask = LANES / 2; mask > 0; mask /= 2) value += shuffle_xor(value, mask);
    return value;
}

template <u32 LANES> DEVICE float lanes_max(float value) {
    UNROLL for (u32 mask = LANES / 2; mask > 0; mask /= 2) value = larger(value, shuffle_xor(value, mask));
    return value;
}

template <u32 LANES> DEVICE float lanes_peak(float value) {
    UNROLL for (u32 mask = LANES / 2; mask > 0; mask /= 2) value = larger_magnitude(value, shuffle_xor(value, mask));
    return value;
}

// `scratch` holds a float per warp, and must not be in use.
template <u32 THREADS> DEVICE float block_sum(float value, float* scratch) {
    value = lanes_sum<WARP>(value);
    if (thread_index() % WARP == 0) scratch[thread_index() / WARP] = value;
    sync_block();
    float sum = 0;
    UNROLL for (u32 warp = 0; warp < THREADS / WARP; warp++) sum += scratch[warp];
    return sum;
}

template <u32 THREADS> DEVICE float block_max(float value, float* scratch) {
    value = lanes_max<WARP>(value);
    if (thread_index() % WARP == 0) scratch[thread_index() / WARP] = value;
    sync_block();
    UNROLL for (u32 warp = 0; warp < THREADS / WARP; warp++) value = larger(value, scratch[warp]);
    return value;
}

// Four values of a row of `width`, from a column that is a multiple of four. Past the end they are zero.
//
// `WHOLE` promises that the width is a multiple of four. Callers test that once for all their loads, since a
// branch around each would keep them from being in flight together.
template <bool WHOLE> DEVICE Quad<float> load_four(const float* row, u32 column, u32 width) {
    Quad<float> four = {};
    if constexpr (WHOLE) {
        if (column < width) four = *(const Quad<float>*)(row + column);
    } else {
        UNROLL for (u32 i = 0; i < 4; i++)
            if (column + i < width) four.at[i] = row[column + i];
    }
    return four;
}

DEVICE void store_four(float* row, u32 column, u32 width, Quad<float> four) {
    if (width % 4 == 0) {
        if (column < width) *(Quad<float>*)(row + column) = four;
    } else {
        UNROLL for (u32 i = 0; i < 4; i++)
            if (column + i < width) row[column + i] = four.at[i];
    }
}

DEVICE float peak_of(Quad<float> four) {
    float peak = 0;
    UNROLL for (u32 i = 0; i < 4; i++) peak = larger_magnitude(peak, four.at[i]);
    return peak;
}

// Eight neighbouring lanes hold a group, and `peak` becomes 127. The whole warp calls this.
DEVICE void store_quantized(Quantized* row, u32 column, u32 width, Quad<float> four, float peak) {
    const float scale = peak / 127.0f;
    const float inverse = scale > 1.0e-37f ? 1.0f / scale : 0.0f;
    u32 word = 0;
    UNROLL for (u32 i = 0; i < 4; i++) word |= (u32)(round_to_int(four.at[i] * inverse) & 0xff) << 8 * i;
    const int half = lanes_sum<4>(dp4a(word, 0x01010101, 0));
    const int other = shuffle_xor(half, 4);
    if (column >= width) return;
    Quantized& group = row[column / GROUP];
    group.q[column % GROUP / 4] = word;
    if (column % GROUP == 0) {
        *(Quad<float>*)&group.scale = {{scale, scale * (half + other), scale * half, scale * other}};
    }
}

DEVICE void store_quantized(Quantized* row, u32 column, u32 width, Quad<float> four) {
    store_quantized(row, column, width, four, lanes_peak<8>(peak_of(four)));
}
