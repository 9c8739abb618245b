// GEMM's shared-memory panels of weights and inputs, with their multiplication: one kind for each class of format.
//
// Each cuts a row of a panel into `PIECES`, which a thread loads into its registers and later puts in their place.
#pragma once
#include "tiles.cuh"

constexpr u32 TILE_ITEMS = 64;

// They lie as `mma` leaves them, whichever way they are made.
template <typename T> using TileSums = T[2][4][4];

// A thread's first rows of both panels, and how many of its warp's inputs are real.
struct ThreadTile {
    u32 row, item, t, live_items;
};

// Four groups of each row, multiplied in eight bits. From sm_80 on, `gemm_pipelined` takes these formats.
template <typename F> struct IntegerPanels {
    static constexpr u32 PIECES = 4, COLUMNS = PIECES * GROUP;
    // The padding spreads rows over the banks.
    template <typename T> struct Padded {
        T groups[PIECES];
        Quad<u32> padding;
    };
    Padded<Unpacked> weights[TILE_ROWS];
    Padded<Quantized> inputs[TILE_ITEMS];

    typedef Unpacked Weights;
    typedef Quantized Inputs;
    typedef float Sum;

    template <bool WHOLE> static DEVICE Weights load_weights(const MultiplyArgs& args, Row row, u32 piece) {
        return unpack_group<F>(row.bytes, least(piece, args.columns / GROUP - 1), args.codebook);
    }

    template <bool WHOLE> static DEVICE Inputs load_inputs(const MultiplyArgs& args, u64 row, u32 piece) {
        const u32 groups = args.columns / GROUP;
        Quantized x = args.quantized[row * groups + least(piece, groups - 1)];
        // Past the end, the last group counts for nothing.
        if (piece >= groups) x.scale = x.sum[0] = x.sum[1] = x.total = 0;
        return x;
    }

    DEVICE void put_weights(u32 row, u32 piece, const Weights& w) { weights[row].groups[piece] = w; }
    DEVICE void put_inputs(u32 item, u32 piece, const Inputs& x) { inputs[item].groups[piece] = x; }

    DEVICE void multiply(ThreadTile at, TileSums<Sum>& sums) const {
        NO_UNROLL for (u32 piece = 0; piece < PIECES; piece++) {
            TwoWords a[4];
            Quad<float> scales[4];
            UNROLL for (u32 r = 0; r < 4; r++) {
                const Unpacked& w = weights[at.row + 8 * r].groups[piece];
                a[r] = {w.q[at.t], w.q[at.t + 4]};
                scales[r] = *(const Quad<float>*)w.scale;
            }
            UNROLL for (u32 n = 0; n < 4; n++) {
                if (8 * n >= at.live_items) break;
                const Quantized& x = inputs[at.item + 8 * n].groups[piece];
                const TwoWords b = {x.q[at.t], x.q[at.t + 4]};
                Quad<float> own[2];
                UNROLL for (u32 i = 0; i < 2; i++) {
                    own[i] = *(const Quad<float>*)&inputs[(at.item & ~7) + 8 * n + 2 * at.t + i].groups[piece].scale;
                }
                UNROLL for (u32 m = 0; m < 2; m++) {
                    int dots[2][4];
                    biased_dots<F>(a[2 * m], a[2 * m + 1], b, dots);
                    UNROLL for (u32 i = 0; i < 4; i++) {
                        const float (&w)[4] = scales[2 * m + i / 2].at, (&input)[4] = own[i % 2].at;
                        float dot = scale_biased(w[0], dots[0][i]);
                        if constexpr (F::HALVES) dot += scale_biased(w[1], dots[1][i]);
                        float& sum = sums[m][n][i];
                        sum += input[0] * dot;
                        if constexpr (F::HALVES) sum = sum - w[2] * input[2] - w[3] * input[3];
                        else if constexpr (F::HAS_MIN) sum -= w[2] * input[1];
                    }
                }
            }
        }
    }
};

// A piece of an input row.
template <u32 COUNT> struct InputPiece {
    Quad<float> quads[COUNT / 4];

    template <bool WHOLE> static DEVICE InputPiece load(const MultiplyArgs& args, u64 row, u32 piece) {
        InputPiece x;
        UNROLL for (u32 i = 0; i < COUNT / 4; i++)
            x.quads[i] = load_four<WHOLE>(args.input + row * args.columns, COUNT * piece + 4 * i, args.columns);
        return x;
    }

    DEVICE float at(u32 i) const { return quads[i / 4].at[i % 4]; }
};

// 128 bytes of each row, which tensor cores take as they are. A lane reads two neighbouring quads of them.
struct RawPanels {
    Quad<u32> weights[TILE_ROWS][9], inputs[TILE_ITEMS][9];

    static DEVICE TwoWords two_words(Quad<u32> quad, u32 first) { return {quad.at[first], quad.at[first + 1]}; }

    // The order of the columns is free, so a lane's operands of two instructions come in one load.
    template <typename F, typename Sum>
    DEVICE void multiply_quads(ThreadTile at, u32 of_weights, u32 of_inputs, TileSums<Sum>& sums) const {
        Quad<u32> a[4];
        UNROLL for (u32 r = 0; r < 4; r++) a[r] = weights[at.row + 8 * r][2 * at.t + of_weights];
        UNROLL for (u32 n = 0; n < 4; n++) {
            if (8 * n >= at.live_items) break;
            const Quad<u32> b = inputs[at.item + 8 * n][2 * at.t + of_inputs];
            UNROLL for (u32 k = 0; k < 4; k += 2)
                UNROLL for (u32 m = 0; m < 2; m++) {
                    F::mma(sums[m][n], two_words(a[2 * m], k), two_words(a[2 * m + 1], k), two_words(b, k));
                }
        }
    }
};

// Four groups of a format with one scale per row. Their sums stay integers to the end.
template <typename F> struct RowScalePanels : RawPanels {
    static constexpr u32 PIECES = 4, COLUMNS = PIECES * GROUP;
    struct Codes {
        Quad<u32> halves[2];
    };
    typedef Unpacked Weights;
    typedef Codes Inputs;
    typedef int Sum;

    template <bool WHOLE> static DEVICE Weights load_weights(const MultiplyArgs& args, Row row, u32 piece) {
        return IntegerPanels<F>::template load_weights<WHOLE>(args, row, piece);
    }

    template <bool WHOLE> static DEVICE Inputs load_inputs(const MultiplyArgs& args, u64 row, u32 piece) {
        const u32 groups = args.columns / GROUP;
        Codes x = {};
        if (piece < groups) x = *(const Codes*)args.quantized[row * groups + piece].q;
        return x;
    }

    DEVICE void put_weights(u32 row, u32 piece, const Weights& w) {
        UNROLL for (u32 i = 0; i < 2; i++)
            weights[row][2 * piece + i] = {{w.q[4 * i], w.q[4 * i + 1], w.q[4 * i + 2], w.q[4 * i + 3]}};
    }

    DEVICE void put_inputs(u32 item, u32 piece, const Inputs& x) {
        UNROLL for (u32 i = 0; i < 2; i++) inputs[item][2 * piece + i] = x.halves[i];
    }

    static DEVICE void mma(int (&sums)[4], TwoWords a0, TwoWords a1, TwoWords b) { mma_s8(sums, a0, a1, b); }

    DEVICE void multiply(ThreadTile at, TileSums<Sum>& sums) const {
        UNROLL for (u32 i = 0; i < 2; i++) multiply_quads<RowScalePanels>(at, i, i, sums);
    }
};

// What the panels of every float format load.
template <typename F> struct FloatLoads {
    typedef FloatWeights<F> Weights;
    typedef InputPiece<Weights::COUNT> Inputs;
    typedef float Sum;

    template <bool WHOLE> static DEVICE Weights load_weights(const MultiplyArgs& args, Row row, u32 piece) {
        return Weights::template load<WHOLE>(row, Weights::COUNT * piece, args.columns);
    }

    template <bool WHOLE> static DEVICE Inputs load_inputs(const MultiplyArgs& args, u64 row, u32 piece) {
        return Inputs::template load<WHOLE>(args, row, piece);
    }
};

// 64 sixteen-bit floats of each row. Inputs are rounded to the weights' type.
template <typename F> struct HalfPanels : RawPanels, FloatLoads<F> {
    static constexpr u32 PIECES = 8, COLUMNS = 8 * PIECES;

    DEVICE void put_weights(u32 row, u32 piece, const FloatWeights<F>& w) {
        weights[row][piece] = {{w.words.at[0], w.words.at[1], w.words.at[2], w.words.at[3]}};
    }

    DEVICE void put_inputs(u32 item, u32 piece, const InputPiece<8>& x) {
        Quad<u32> words;
        UNROLL for (u32 i = 0; i < 4; i++) words.at[i] = F::narrow(x.at(2 * i), x.at(2 * i + 1));
        inputs[item][piece] = words;
    }

    DEVICE void multiply(ThreadTile at, TileSums<float>& sums) const {
        UNROLL for (u32 i = 0; i < 2; i++) multiply_quads<F>(at, i, i, sums);
    }
};

// 32 values of each row, each as a bfloat and a second one for what that misses. Three products keep 16 bits.
template <typename F> struct SplitPanels : RawPanels, FloatLoads<F> {
    static constexpr u32 PIECES = 4, COLUMNS = 8 * PIECES;

    template <typename Values> static DEVICE void put(Quad<u32>* to, const Values& x) {
        Quad<u32> heads, rests;
        UNROLL for (u32 i = 0; i < 4; i++) {
            const float low = x.at(2 * i), high = x.at(2 * i + 1);
            heads.at[i] = BF16::narrow(low, high);
            rests.at[i] = BF16::narrow(low - BF16::widen(heads.at[i], 0), high - BF16::widen(heads.at[i], 1));
        }
        to[0] = heads, to[1] = rests;
    }

    DEVICE void put_weights(u32 row, u32 piece, const FloatWeights<F>& w) { put(weights[row] + 2 * piece, w); }
    DEVICE void put_inputs(u32 item, u32 piece, const InputPiece<8>& x) { put(inputs[item] + 2 * piece, x); }

    DEVICE void multiply(ThreadTile at, TileSums<float>& sums) const {
        UNROLL for (u32 i = 0; i < 3; i++) multiply_quads<BF16>(at, i / 2, i % 2, sums);
    }
};

// 32 floats of each row, multiplied exactly.
template <typename F> struct FloatPanels : FloatLoads<F> {
    static constexpr u32 COUNT = FloatWeights<F>::COUNT, COLUMNS = 32, PIECES = COLUMNS / COUNT;
    Quad<float> weights[TILE_ROWS][COLUMNS / 4 + 1], inputs[TILE_ITEMS][COLUMNS / 4 + 1];

    DEVICE void put_weights(u32 row, u32 piece, const FloatWeights<F>& w) {
        UNROLL for (u32 i = 0; i < COUNT; i++) weights[row][COUNT / 4 * piece + i / 4].at[i % 4] = w.at(i);
    }

    DEVICE void put_inputs(u32 item, u32 piece, const InputPiece<COUNT>& x) {
        UNROLL for (u32 i = 0; i < COUNT / 4; i++) inputs[item][COUNT / 4 * piece + i] = x.quads[i];
    }

    DEVICE void multiply(ThreadTile at, TileSums<float>& sums) const {
        NO_UNROLL for (u32 quad = 0; quad < COLUMNS / 4; quad++) {
            Quad<float> a[4];
            UNROLL for (u32 r = 0; r < 4; r++) a[r] = weights[at.row + 8 * r][quad];
            UNROLL for (u32 n = 0; n < 4; n++)
                UNROLL for (u32 i = 0; i < 2; i++) {
                    if (8 * n >= at.live_items) break;
                    const Quad<float> b = inputs[(at.item & ~7) + 8 * n + 2 * at.t + i][quad];
                    UNROLL for (u32 r = 0; r < 4; r++)
                        UNROLL for (u32 k = 0; k < 4; k++) {
                            sums[r / 2][n][2 * (r % 2) + i] += a[r].at[k] * b.at[k];
                        }
                }
        }
    }
};
