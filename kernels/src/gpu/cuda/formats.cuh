// The block layout of each weight format, with the function that unpacks 32 weights, or widens a float.
#pragma once
#include "basics.cuh"

// 32 weights of an integer format. Weight `i` is `scale[i / 16] * q[i] - min[i / 16]`, with `q` as signed bytes.
struct alignas(16) Unpacked {
    u32 q[8];
    float scale[2], min[2];
};

// `N` words from an address that is a multiple of `ALIGN`.
template <u32 ALIGN, u32 N> DEVICE void load_words(const u8* from, u32 (&words)[N]) {
    if constexpr (ALIGN == 16) {
        UNROLL for (u32 i = 0; i < N / 4; i++) {
            const Quad<u32> quad = ((const Quad<u32>*)from)[i];
            UNROLL for (u32 j = 0; j < 4; j++) words[4 * i + j] = quad.at[j];
        }
    } else if constexpr (ALIGN == 4) {
        UNROLL for (u32 i = 0; i < N; i++) words[i] = ((const u32*)from)[i];
    } else {
        const u32 skew = (u64)from & (4 - ALIGN);
        const u32* aligned = (const u32*)(from - skew);
        u32 raw[N + 1];
        UNROLL for (u32 i = 0; i < N; i++) raw[i] = aligned[i];
        raw[N] = aligned[skew ? N : N - 1];
        UNROLL for (u32 i = 0; i < N; i++) words[i] = pick_bytes(raw[i], raw[i + 1], 0x3210 + 0x1111 * skew);
    }
}

DEVICE float half_at(const u8* from) { return half_to_float(*(const u16*)from); }

DEVICE void set_scales(Unpacked& out, float scale, float min) {
    out.scale[0] = out.scale[1] = scale;
    out.min[0] = out.min[1] = min;
}

// Sixteen bytes whose low nibbles are the first half of the group, and whose high nibbles are the second.
template <u32 ALIGN> DEVICE void split_nibbles(const u8* from, Unpacked& out) {
    u32 words[4];
    load_words<ALIGN>(from, words);
    UNROLL for (u32 i = 0; i < 4; i++) {
        out.q[i] = words[i] & 0x0f0f0f0f;
        out.q[i + 4] = words[i] >> 4 & 0x0f0f0f0f;
    }
}

// Adds `BITS` bits of each of 32 bytes, from bit `shift`, to the weights at bit `PLACE`.
template <u32 ALIGN, u32 BITS, u32 PLACE> DEVICE void add_bit_field(const u8* from, u32 shift, Unpacked& out) {
    u32 words[8];
    load_words<ALIGN>(from, words);
    UNROLL for (u32 i = 0; i < 8; i++) out.q[i] |= (words[i] >> shift & ((1 << BITS) - 1) * 0x01010101) << PLACE;
}

// Adds bit `i` of the word at `from` to weight `i`, at bit `PLACE`.
template <u32 ALIGN, u32 PLACE> DEVICE void add_one_bit(const u8* from, Unpacked& out) {
    u32 bits[1];
    load_words<ALIGN>(from, bits);
    UNROLL for (u32 i = 0; i < 8; i++)
        out.q[i] |= (bits[0] >> 4 * i & 15) * (0x00204081 << PLACE) & 0x01010101 << PLACE;
}

// Replaces each four-bit code by its byte of a table of sixteen.
DEVICE void look_up(Quad<u32> table, Unpacked& out) {
    UNROLL for (u32 i = 0; i < 8; i++) {
        const u32 nibbles = pick_bytes(out.q[i] | out.q[i] >> 4, 0, 0x4420);
        const u32 low = pick_bytes(table.at[0], table.at[1], nibbles & 0x7777);
        const u32 high = pick_bytes(table.at[2], table.at[3], nibbles & 0x7777);
        out.q[i] = pick_bytes(low, high, 0x3210 | (nibbles & 0x8888) >> 1);
    }
}

// `Format::IQ4_VALUES` and `Format::DOUBLED_E2M1`.
DEVICE void look_up_iq4(Unpacked& out) { look_up({{0xbfad9881, 0xf6eaddcf, 0x26190d01, 0x71594535}}, out); }
DEVICE void look_up_e2m1(Unpacked& out) { look_up({{0x03020100, 0x0c080604, 0xfdfeff00, 0xf4f8fafc}}, out); }

// An E4M3 number, moved into a half, is this many times too small.
constexpr float E4M3_UNIT = 256.0f;

// The head of a Q4_K or Q5_K block: two halves, then eight six-bit scales and minimums in twelve bytes.
DEVICE void set_k_scales(const u8* block, u32 group, Unpacked& out) {
    u32 head[4];
    load_words<16>(block, head);
    const u32 scales = group < 4 ? head[1] : (head[3] & 0x0f0f0f0f) | (head[1] >> 2 & 0x30303030);
    const u32 mins = group < 4 ? head[2] : (head[3] >> 4 & 0x0f0f0f0f) | (head[2] >> 2 & 0x30303030);
    const u32 shift = 8 * (group % 4);
    set_scales(out, half_to_float(head[0]) * (scales >> shift & 63),
               half_to_float(head[0] >> 16) * (mins >> shift & 63));
}

// A block of `GROUPS` groups in `BYTES`. `HALVES` says that the halves of a group differ in scale.
// `ROW_SCALE` says that a float starts the row, and that the scale of every group is `STEP`.
template <u32 GROUPS_, u32 BYTES_, bool HALVES_, bool HAS_MIN_, bool ROW_SCALE_ = false> struct Integers {
    static constexpr bool INTEGER = true, HALVES = HALVES_, HAS_MIN = HAS_MIN_, ROW_SCALE = ROW_SCALE_, TILED = false;
    static constexpr bool NARROW_RANGE = false, HAS_CODEBOOK = false;
    static constexpr u32 GROUPS = GROUPS_, BYTES = BYTES_;
    // In a format whose minimum is always this many times its scale: the code that stands for zero.
    static constexpr u32 ZERO = 0;
};

struct Q8_0 : Integers<1, 34, false, false> {
    static DEVICE void unpack(const u8* block, u32, Unpacked& out) {
        load_words<2>(block + 2, out.q);
        set_scales(out, half_at(block), 0);
    }
};

struct Q4_0 : Integers<1, 18, false, true> {
    static constexpr u32 ZERO = 8;

    static DEVICE void unpack(const u8* block, u32, Unpacked& out) {
        split_nibbles<2>(block + 2, out);
        set_scales(out, half_at(block), ZERO * half_at(block));
    }
};

struct Q4_1 : Integers<1, 20, false, true> {
    static DEVICE void unpack(const u8* block, u32, Unpacked& out) {
        split_nibbles<4>(block + 4, out);
        set_scales(out, half_at(block), -half_at(block + 2));
    }
};

struct Q5_0 : Integers<1, 22, false, true> {
    static constexpr u32 ZERO = 16;

    static DEVICE void unpack(const u8* block, u32, Unpacked& out) {
        split_nibbles<2>(block + 6, out);
        add_one_bit<2, 4>(block + 2, out);
        set_scales(out, half_at(block), ZERO * half_at(block));
    }
};

struct Q5_1 : Integers<1, 24, false, true> {
    static DEVICE void unpack(const u8* block, u32, Unpacked& out) {
        split_nibbles<4>(block + 8, out);
        add_one_bit<4, 4>(block + 4, out);
        set_scales(out, half_at(block), -half_at(block + 2));
    }
};

struct Q2_K : Integers<8, 84, true, true> {
    static DEVICE void unpack(const u8* block, u32 group, Unpacked& out) {
        add_bit_field<4, 2, 0>(block + 16 + 32 * (group / 4), 2 * (group % 4), out);
        const u32 both = ((const u16*)block)[group];
        UNROLL for (u32 half = 0; half < 2; half++) {
            out.scale[half] = half_at(block + 80) * (both >> 8 * half & 15);
            out.min[half] = half_at(block + 82) * (both >> (8 * half + 4) & 15);
        }
    }
};

struct Q3_K : Integers<8, 110, true, true> {
    static constexpr u32 ZERO = 4;

    static DEVICE void unpack(const u8* block, u32 group, Unpacked& out) {
        add_bit_field<2, 2, 0>(block + 32 + 32 * (group / 4), 2 * (group % 4), out);
        add_bit_field<2, 1, 2>(block, group, out);
        const u32 low = ((const u16*)(block + 96))[group % 4] >> 4 * (group / 4);
        const u32 high = ((const u16*)(block + 104))[group % 2] >> 2 * (group / 2);
        UNROLL for (u32 half = 0; half < 2; half++) {
            const int code = (low >> 8 * half & 15) | (high >> 8 * half & 3) << 4;
            out.scale[half] = half_at(block + 108) * (code - 32);
            out.min[half] = ZERO * out.scale[half];
        }
    }
};

struct Q4_K : Integers<8, 144, false, true> {
    static DEVICE void unpack(const u8* block, u32 group, Unpacked& out) {
        add_bit_field<16, 4, 0>(block + 16 + 32 * (group / 2), 4 * (group % 2), out);
        set_k_scales(block, group, out);
    }
};

struct Q5_K : Integers<8, 176, false, true> {
    static DEVICE void unpack(const u8* block, u32 group, Unpacked& out) {
        add_bit_field<16, 4, 0>(block + 48 + 32 * (group / 2), 4 * (group % 2), out);
        add_bit_field<16, 1, 4>(block + 16, group, out);
        set_k_scales(block, group, out);
    }
};

struct Q6_K : Integers<8, 210, true, true> {
    static constexpr u32 ZERO = 32;

    static DEVICE void unpack(const u8* block, u32 group, Unpacked& out) {
        add_bit_field<2, 4, 0>(block + 64 * (group / 4) + 32 * (group % 2), 2 * (group & 2), out);
        add_bit_field<2, 2, 4>(block + 128 + 32 * (group / 4), 2 * (group % 4), out);
        const u32 both = ((const u16*)(block + 192))[group];
        UNROLL for (u32 half = 0; half < 2; half++) {
            out.scale[half] = half_at(block + 208) * signed_byte(both, half);
            out.min[half] = ZERO * out.scale[half];
        }
    }
};

struct IQ4_NL : Integers<1, 18, false, false> {
    static DEVICE void unpack(const u8* block, u32, Unpacked& out) {
        split_nibbles<2>(block + 2, out);
        look_up_iq4(out);
        set_scales(out, half_at(block), 0);
    }
};

struct IQ4_XS : Integers<8, 136, false, false> {
    static DEVICE void unpack(const u8* block, u32 group, Unpacked& out) {
        split_nibbles<4>(block + 8 + 16 * group, out);
        look_up_iq4(out);
        const u32 head = ((const u32*)block)[0], lows = ((const u32*)block)[1];
        const int code = (lows >> 4 * group & 15) | (head >> (16 + 2 * group) & 3) << 4;
        set_scales(out, half_to_float(head) * (code - 32), 0);
    }
};

struct Q1_0 : Integers<4, 18, false, true> {
    static DEVICE void unpack(const u8* block, u32 group, Unpacked& out) {
        add_one_bit<2, 0>(block + 2 + 4 * group, out);
        set_scales(out, 2 * half_at(block), half_at(block));
    }
};

struct Q2_0 : Integers<2, 18, false, true> {
    static constexpr u32 ZERO = 1;

    static DEVICE void unpack(const u8* block, u32 group, Unpacked& out) {
        u32 words[2];
        load_words<2>(block + 2 + 8 * group, words);
        UNROLL for (u32 i = 0; i < 8; i++) {
            // A byte's first two codes go to the low half of a word, and its last two to the high half.
            const u32 nibbles = pick_bytes(words[i / 4], words[i / 4] >> 4, 0x0400 + 0x0101 * (i % 4)) & 0x000f000f;
            out.q[i] = nibbles * 0x41 & 0x03030303;
        }
        set_scales(out, half_at(block), half_at(block));
    }
};

struct TQ2_0 : Integers<8, 66, false, true> {
    static constexpr u32 ZERO = 1;

    static DEVICE void unpack(const u8* block, u32 group, Unpacked& out) {
        add_bit_field<2, 2, 0>(block + 32 * (group / 4), 2 * (group % 4), out);
        set_scales(out, half_at(block + 64), half_at(block + 64));
    }
};

// Each byte is a fraction in base three. This is the digit that `power`, a power of three, brings to its top.
DEVICE u32 ternary_digits(u32 bytes, u32 power) {
    const u32 even = (bytes & 0x00ff00ff) * power & 0x00ff00ff, odd = (bytes >> 8 & 0x00ff00ff) * power & 0x00ff00ff;
    return pick_bytes(3 * even, 3 * odd, 0x7351);
}

// 32 bytes hold five digits each, as do the next sixteen. The last four hold four, for the last half of a group.
struct TQ1_0 : Integers<8, 54, false, true> {
    static constexpr u32 ZERO = 1;

    static DEVICE void unpack(const u8* block, u32 group, Unpacked& out) {
        UNROLL for (u32 half = 0; half < 2; half++) {
            const bool is_last = group == 7 && half == 1;
            u32 words[4];
            load_words<2>(block + (group < 5 ? 16 * half : is_last ? 36 : 32), words);
            UNROLL for (u32 i = 0; i < 4; i++) {
                const u32 digit = group < 5 ? group : is_last ? i : 2 * group + half - 10;
                const u32 power = pick_bytes(0x1b090301, 81, 0x7770 | digit);
                out.q[4 * half + i] = ternary_digits(is_last ? words[3] : words[i], power);
            }
        }
        set_scales(out, half_at(block + 52), half_at(block + 52));
    }
};

struct MXFP4 : Integers<1, 17, false, false> {
    static DEVICE void unpack(const u8* block, u32, Unpacked& out) {
        split_nibbles<1>(block + 1, out);
        look_up_e2m1(out);
        // Half of two to the power of the byte less 127. The lowest two are subnormal.
        set_scales(out, as_float(block[0] < 2 ? 0x00200000 << block[0] : (block[0] - 1) << 23), 0);
    }
};

struct NVFP4 : Integers<2, 36, true, false> {
    static DEVICE void unpack(const u8* block, u32 group, Unpacked& out) {
        u32 words[4];
        load_words<4>(block + 4 + 16 * group, words);
        UNROLL for (u32 i = 0; i < 8; i++) out.q[i] = words[i / 4 * 2 + i % 2] >> 2 * (i & 2) & 0x0f0f0f0f;
        look_up_e2m1(out);
        const u32 both = ((const u16*)block)[group];
        UNROLL for (u32 half = 0; half < 2; half++) {
            // ggml reads the code of NaN as zero.
            const u32 code = both >> 8 * half & 0xff;
            out.scale[half] = code == 0x7f ? 0.0f : E4M3_UNIT / 2 * half_to_float((code & 0x7f) << 7);
        }
    }
};

// The plain formats share these two.
struct W4 : Integers<1, 16, false, false, true> {
    static constexpr float STEP = 1.0f / 16;

    static DEVICE void unpack(const u8* block, u32, Unpacked& out) {
        u32 words[4];
        load_words<4>(block, words);
        // A code in the high half of a byte keeps its sign.
        UNROLL for (u32 i = 0; i < 8; i++)
            out.q[i] = pick_bytes(words[i / 2] << 4, words[i / 2], i % 2 ? 0x7362 : 0x5140) & 0xf0f0f0f0;
        set_scales(out, STEP, 0);
    }
};

struct W8 : Integers<1, 32, false, false, true> {
    static constexpr float STEP = 1;

    static DEVICE void unpack(const u8* block, u32, Unpacked& out) {
        load_words<4>(block, out.q);
        set_scales(out, STEP, 0);
    }
};

// A row's own scale is left out.
template <typename F> DEVICE Unpacked unpack_group(const u8* row, u32 group, const void* codebook) {
    const u8* block = row + (F::ROW_SCALE ? 4 : 0) + group / F::GROUPS * F::BYTES;
    Unpacked out = {};
    if constexpr (F::HAS_CODEBOOK) F::unpack(block, group % F::GROUPS, (const typename F::Entry*)codebook, out);
    else F::unpack(block, group % F::GROUPS, out);
    return out;
}

// A float format widens weight `i` of a word. One that has `MMA` also narrows floats and multiplies on tensor cores.
// `TILED` says that its side scales may change along a row, and `NARROW_RANGE` that narrowing may overflow.
template <typename Bits_, bool MMA_, bool TILED_ = false> struct Floats {
    typedef Bits_ Bits;
    static constexpr bool INTEGER = false, ROW_SCALE = false, NARROW_RANGE = false, MMA = MMA_, TILED = TILED_;
};

struct F32 : Floats<u32, false> {
    static DEVICE float widen(u32 word, u32) { return as_float(word); }
};

struct F16 : Floats<u16, true> {
    static constexpr bool NARROW_RANGE = true;
    static DEVICE float widen(u32 word, u32 i) { return half_to_float(word >> 16 * i); }
    static DEVICE u32 narrow(float low, float high) { return pack_halves(low, high); }
    static DEVICE void mma(float (&sums)[4], TwoWords a0, TwoWords a1, TwoWords b) { mma_f16(sums, a0, a1, b); }
};

struct BF16 : Floats<u16, HAS_BF16_MMA> {
    static DEVICE float widen(u32 word, u32 i) { return as_float(i ? word & 0xffff0000 : word << 16); }
    static DEVICE u32 narrow(float low, float high) { return pack_bfloats(low, high); }
    static DEVICE void mma(float (&sums)[4], TwoWords a0, TwoWords a1, TwoWords b) { mma_bf16(sums, a0, a1, b); }
};

// `E4M3_UNIT` is left to the side scale.
struct F8_E4M3 : Floats<u8, false, true> {
    static DEVICE float widen(u32 word, u32 i) {
        const u32 two = i % 2 ? word : word << 8;
        return F16::widen((two & 0x80008000) | (two >> 1 & 0x3f803f80), i / 2);
    }
};
