// The IQ1, IQ2 and IQ3 formats, whose codes name runs of four or eight weights in a codebook.
#pragma once
#include "formats.cuh"

// A block of 256 weights. `Entry` has a byte for each weight of a run.
template <typename Entry_, u32 BYTES_, bool HALVES_> struct Codebook : Integers<8, BYTES_, HALVES_, false> {
    typedef Entry_ Entry;
    static constexpr bool HAS_CODEBOOK = true;
};

struct alignas(8) EightBytes {
    u32 low, high;
};

DEVICE u32 byte_of(u32 word, u32 index) { return word >> 8 * index & 0xff; }
DEVICE u32 short_at(const u8* from) { return *(const u16*)from; }

// Negates the bytes whose bit is among the lowest four of `signs`. No byte is zero, so nothing carries.
DEVICE u32 with_signs(u32 bytes, u32 signs) {
    const u32 negative = (signs & 15) * 0x00204081 & 0x01010101;
    return (bytes ^ negative * 0xff) + negative;
}

DEVICE void set_signed(Unpacked& out, u32 run, EightBytes entry, u32 signs) {
    out.q[2 * run] = with_signs(entry.low, signs);
    out.q[2 * run + 1] = with_signs(entry.high, signs >> 4);
}

// Seven signs are stored. The eighth makes the number of negative weights even.
DEVICE u32 eight_signs(u32 bits) { return (bits & 127) | count_bits(bits & 127) << 7; }

// An IQ1 entry is shifted down by an eighth, and raised by 128. The result counts eighths.
DEVICE void set_shifted(Unpacked& out, u32 run, EightBytes entry, bool is_down) {
    const u32 shift = is_down ? 0 : 0x02020202;
    out.q[2 * run] = (entry.low + shift) ^ 0x80808080;
    out.q[2 * run + 1] = (entry.high + shift) ^ 0x80808080;
}

// Each half's scale is `unit` times one more than twice its number.
DEVICE void set_odd_scales(Unpacked& out, float unit, u32 first, u32 second) {
    out.scale[0] = unit * (2 * first + 1);
    out.scale[1] = unit * (2 * second + 1);
}

struct IQ1_S : Codebook<EightBytes, 50, false> {
    static DEVICE void unpack(const u8* block, u32 group, const Entry* book, Unpacked& out) {
        u32 lows[1];
        load_words<2>(block + 2 + 4 * group, lows);
        const u32 highs = short_at(block + 34 + 2 * group);
        UNROLL for (u32 run = 0; run < 4; run++)
            set_shifted(out, run, book[byte_of(lows[0], run) | (highs >> 3 * run & 7) << 8], highs & 0x8000);
        set_odd_scales(out, half_at(block) / 8, highs >> 12 & 7, highs >> 12 & 7);
    }
};

struct IQ1_M : Codebook<EightBytes, 56, true> {
    static DEVICE void unpack(const u8* block, u32 group, const Entry* book, Unpacked& out) {
        const u32 lows = ((const u32*)block)[group], highs = short_at(block + 32 + 2 * group);
        UNROLL for (u32 run = 0; run < 4; run++)
            set_shifted(out, run, book[byte_of(lows, run) | (highs >> 4 * run & 7) << 8], highs >> 4 * run & 8);
        // Four shorts hold four scales of three bits each, under a nibble of the block's half.
        u32 tail[2];
        load_words<4>(block + 48, tail);
        const u32 nibbles = (tail[0] >> 12 & 0x000f000f) | (tail[1] >> 4 & 0x0f000f00);
        const u32 numbers = (group < 4 ? tail[0] : tail[1]) >> (8 * (group & 2) + 6 * (group & 1));
        set_odd_scales(out, half_to_float(nibbles | nibbles >> 12) / 8, numbers & 7, numbers >> 3 & 7);
    }
};

struct IQ2_XXS : Codebook<EightBytes, 66, false> {
    static DEVICE void unpack(const u8* block, u32 group, const Entry* book, Unpacked& out) {
        u32 words[2];
        load_words<2>(block + 2 + 8 * group, words);
        UNROLL for (u32 run = 0; run < 4; run++)
            set_signed(out, run, book[byte_of(words[0], run)], eight_signs(words[1] >> 7 * run));
        set_odd_scales(out, half_at(block) / 8, words[1] >> 28, words[1] >> 28);
    }
};

struct IQ2_XS : Codebook<EightBytes, 74, true> {
    static DEVICE void unpack(const u8* block, u32 group, const Entry* book, Unpacked& out) {
        u32 words[2];
        load_words<2>(block + 2 + 8 * group, words);
        UNROLL for (u32 run = 0; run < 4; run++) {
            const u32 code = words[run / 2] >> 16 * (run % 2);
            set_signed(out, run, book[code & 511], eight_signs(code >> 9));
        }
        const u32 numbers = block[66 + group];
        set_odd_scales(out, half_at(block) / 8, numbers & 15, numbers >> 4);
    }
};

struct IQ2_S : Codebook<EightBytes, 82, true> {
    static DEVICE void unpack(const u8* block, u32 group, const Entry* book, Unpacked& out) {
        u32 lows[1], signs[1];
        load_words<2>(block + 2 + 4 * group, lows);
        load_words<2>(block + 34 + 4 * group, signs);
        const u32 highs = block[66 + group], numbers = block[74 + group];
        UNROLL for (u32 run = 0; run < 4; run++)
            set_signed(out, run, book[byte_of(lows[0], run) | (highs >> 2 * run & 3) << 8], signs[0] >> 8 * run);
        set_odd_scales(out, half_at(block) / 8, numbers & 15, numbers >> 4);
    }
};

struct IQ3_XXS : Codebook<u32, 98, false> {
    static DEVICE void unpack(const u8* block, u32 group, const Entry* book, Unpacked& out) {
        u32 codes[2], signs[1];
        load_words<2>(block + 2 + 8 * group, codes);
        load_words<2>(block + 66 + 4 * group, signs);
        UNROLL for (u32 run = 0; run < 4; run++) {
            const u32 two = codes[run / 2] >> 16 * (run % 2);
            set_signed(out, run, {book[byte_of(two, 0)], book[byte_of(two, 1)]}, eight_signs(signs[0] >> 7 * run));
        }
        set_odd_scales(out, half_at(block) / 4, signs[0] >> 28, signs[0] >> 28);
    }
};

struct IQ3_S : Codebook<u32, 110, false> {
    static DEVICE void unpack(const u8* block, u32 group, const Entry* book, Unpacked& out) {
        u32 lows[2], signs[1];
        load_words<2>(block + 2 + 8 * group, lows);
        load_words<2>(block + 74 + 4 * group, signs);
        const u32 highs = block[66 + group], number = block[106 + group / 2] >> 4 * (group % 2) & 15;
        UNROLL for (u32 i = 0; i < 8; i++)
            out.q[i] = with_signs(book[byte_of(lows[i / 4], i % 4) | (highs >> i & 1) << 8], signs[0] >> 4 * i);
        set_odd_scales(out, half_at(block), number, number);
    }
};
