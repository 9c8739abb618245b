// The block layouts of the integer formats: for each, its traits, and how to unpack 32 weights of the block at byte
// `at`.

// Whether each sixteen weights have their own scale, whether a minimum is taken off, whether codes are looked up,
// and whether a piece holds its even columns before its odd ones.
const PLAIN = 0u;
const HALF_SCALES = 1u;
const MINIMUM = 2u;
const TABLE = 4u;
const EVEN_FIRST = 8u;

// The bits of a group's number within a block of 256 weights.
struct Place { half: u32, pair: u32, odd: u32 }

fn group_of(place: Place) -> u32 {
    return 4u * place.half + 2u * place.pair + place.odd;
}

const ONES = 0x01010101u;

// A field of `bits` bits from each byte.
fn field(bytes: vec4u, shift: u32, bits: u32) -> vec4u {
    return (bytes >> vec4u(shift)) & vec4u(ONES * ((1u << bits) - 1u));
}

fn join(low: vec4u, high: vec4u, low_bits: u32) -> vec4u {
    return low | (high << vec4u(low_bits));
}

// Sixteen bits, one to a byte.
fn spread(bits: u32) -> vec4u {
    return (((vec4u(bits) >> vec4u(0u, 4u, 8u, 12u)) & vec4u(15u)) * 0x00204081u) & vec4u(ONES);
}

fn byte_of(word: u32, index: u32) -> u32 {
    return (word >> (8u * index)) & 255u;
}

fn two_bytes(word: u32, pair: u32) -> vec2u {
    return vec2u(byte_of(word, 2u * pair), byte_of(word, 2u * pair + 1u));
}

fn scaled(low: vec4u, high: vec4u, scale: f32, minimum: f32) -> Piece {
    return Piece(low, high, vec4f(scale, minimum, scale, minimum));
}

// Codes whose middle stands for zero. At the top of a byte, one flipped bit makes them signed.
fn centred(low: vec4u, high: vec4u, bits: u32, scales: vec2f) -> Piece {
    let shift = vec4u(8u - bits);
    let sign = vec4u(ONES * 128u);
    let steps = scales * (f32(1u << bits) / 256.0);
    return Piece((low << shift) ^ sign, (high << shift) ^ sign, vec4f(steps.x, 0.0, steps.y, 0.0));
}

const TRAITS_Q8_0 = PLAIN;
fn unpack_Q8_0(at: u32, place: Place) -> Piece {
    return scaled(sixteen(at + 2u, 0u), sixteen(at + 2u, 1u), half_at(at), 0.0);
}

const TRAITS_Q4_0 = PLAIN;
fn unpack_Q4_0(at: u32, place: Place) -> Piece {
    let codes = sixteen(at + 2u, 0u);
    return centred(field(codes, 0u, 4u), field(codes, 4u, 4u), 4u, vec2f(half_at(at)));
}

const TRAITS_Q4_1 = MINIMUM;
fn unpack_Q4_1(at: u32, place: Place) -> Piece {
    let factors = unpack2x16float(word_at(at));
    let codes = sixteen(at + 4u, 0u);
    return scaled(field(codes, 0u, 4u), field(codes, 4u, 4u), factors.x, -factors.y);
}

// Half of the codes of Q5_0 or Q5_1, whose fifth bits lie at `at`, before the other four.
fn five_bits(at: u32, half: u32) -> vec4u {
    return join(field(sixteen(at + 4u, 0u), 4u * half, 4u), spread(word_at(at) >> (16u * half)), 4u);
}

const TRAITS_Q5_0 = PLAIN;
fn unpack_Q5_0(at: u32, place: Place) -> Piece {
    return centred(five_bits(at + 2u, 0u), five_bits(at + 2u, 1u), 5u, vec2f(half_at(at)));
}

const TRAITS_Q5_1 = MINIMUM;
fn unpack_Q5_1(at: u32, place: Place) -> Piece {
    let factors = unpack2x16float(word_at(at));
    return scaled(five_bits(at + 4u, 0u), five_bits(at + 4u, 1u), factors.x, -factors.y);
}

// Half of a group's two-bit codes, from a run of 64 bytes.
fn two_bits(at: u32, place: Place, half: u32) -> vec4u {
    return field(sixteen(at + 32u * place.half, half), 4u * place.pair + 2u * place.odd, 2u);
}

// Half of a group's top bits, from a run of 32 bytes.
fn one_bit(at: u32, place: Place, half: u32) -> vec4u {
    return field(sixteen(at, half), group_of(place), 1u);
}

const TRAITS_Q2_K = HALF_SCALES | MINIMUM;
fn unpack_Q2_K(at: u32, place: Place) -> Piece {
    let codes = two_bytes(word_at(at + 8u * place.half + 4u * place.pair), place.odd);
    let steps = unpack2x16float(word_at(at + 80u));
    let factors = vec4f(steps.x * vec2f(codes & vec2u(15u)), steps.y * vec2f(codes >> vec2u(4u)));
    return Piece(two_bits(at + 16u, place, 0u), two_bits(at + 16u, place, 1u), factors.xzyw);
}

const TRAITS_Q3_K = HALF_SCALES;
fn unpack_Q3_K(at: u32, place: Place) -> Piece {
    let low_bits = (word_at(at + 96u + 4u * place.pair) >> (4u * place.half)) & (ONES * 15u);
    let high_bits = (word_at(at + 104u) >> (4u * place.half + 2u * place.pair)) & (ONES * 3u);
    let scales = half_at(at + 108u) * (vec2f(two_bytes(low_bits | (high_bits << 4u), place.odd)) - 32.0);
    let low = join(two_bits(at + 32u, place, 0u), one_bit(at, place, 0u), 2u);
    let high = join(two_bits(at + 32u, place, 1u), one_bit(at, place, 1u), 2u);
    return centred(low, high, 3u, scales);
}

// Q4_K and Q5_K start with two steps, then eight scales and eight minimums of six bits.
fn with_six_bit_scales(at: u32, place: Place, low: vec4u, high: vec4u) -> Piece {
    let header = sixteen(at, 0u);
    let first_four = header.yz & vec2u(ONES * 63u);
    let low_bits = vec2u(header.w, header.w >> 4u) & vec2u(ONES * 15u);
    let last_four = low_bits | ((header.yz >> vec2u(2u)) & vec2u(ONES * 48u));
    let codes = select(first_four, last_four, place.half == 1u) >> vec2u(16u * place.pair + 8u * place.odd);
    let factors = unpack2x16float(header.x) * vec2f(codes & vec2u(255u));
    return scaled(low, high, factors.x, factors.y);
}

// Half of a group's four-bit codes in Q4_K and Q5_K.
fn four_bits(at: u32, place: Place, half: u32) -> vec4u {
    return field(sixteen(at + 64u * place.half + 32u * place.pair, half), 4u * place.odd, 4u);
}

const TRAITS_Q4_K = MINIMUM;
fn unpack_Q4_K(at: u32, place: Place) -> Piece {
    return with_six_bit_scales(at, place, four_bits(at + 16u, place, 0u), four_bits(at + 16u, place, 1u));
}

const TRAITS_Q5_K = MINIMUM;
fn unpack_Q5_K(at: u32, place: Place) -> Piece {
    let low = join(four_bits(at + 48u, place, 0u), one_bit(at + 16u, place, 0u), 4u);
    let high = join(four_bits(at + 48u, place, 1u), one_bit(at + 16u, place, 1u), 4u);
    return with_six_bit_scales(at, place, low, high);
}

fn six_bits(at: u32, place: Place, half: u32) -> vec4u {
    let low = field(sixteen(at + 64u * place.half, 2u * place.odd + half), 4u * place.pair, 4u);
    return join(low, two_bits(at + 128u, place, half), 4u);
}

const TRAITS_Q6_K = HALF_SCALES;
fn unpack_Q6_K(at: u32, place: Place) -> Piece {
    let codes = vec4f(unpack4xI8(word_at(at + 192u + 8u * place.half + 4u * place.pair)));
    let scales = half_at(at + 208u) * select(codes.xy, codes.zw, place.odd == 1u);
    return centred(six_bits(at, place, 0u), six_bits(at, place, 1u), 6u, scales);
}

// WGSL has no byte shuffle, and choosing among constants takes twice the instructions of a table.
var<workgroup> code_table: array<u32, 16>;

// Every thread of a block must call this before it unpacks weights.
fn fill_tables(thread: u32) {
    if (TRAITS & TABLE) != 0u {
        if thread < 16u {
            code_table[thread] = byte_of(CODE_VALUES[thread / 4u], thread % 4u);
        }
        workgroupBarrier();
    }
}

fn looked_up_word(codes: u32) -> u32 {
    let each = (vec4u(codes) >> vec4u(0u, 8u, 16u, 24u)) & vec4u(15u);
    let low = code_table[each.x] | (code_table[each.y] << 8u);
    return low | (code_table[each.z] << 16u) | (code_table[each.w] << 24u);
}

// What the four-bit code at `shift` of each byte stands for.
fn looked_up(bytes: vec4u, shift: u32) -> vec4u {
    let codes = bytes >> vec4u(shift);
    return vec4u(looked_up_word(codes.x), looked_up_word(codes.y), looked_up_word(codes.z), looked_up_word(codes.w));
}

const TRAITS_IQ4_NL = TABLE;
fn unpack_IQ4_NL(at: u32, place: Place) -> Piece {
    let codes = sixteen(at + 2u, 0u);
    return scaled(looked_up(codes, 0u), looked_up(codes, 4u), half_at(at), 0.0);
}

const TRAITS_IQ4_XS = TABLE;
fn unpack_IQ4_XS(at: u32, place: Place) -> Piece {
    let group = group_of(place);
    let code = ((word_at(at + 4u) >> (4u * group)) & 15u) | (((word_at(at) >> (16u + 2u * group)) & 3u) << 4u);
    let codes = sixteen(at + 8u, group);
    return scaled(looked_up(codes, 0u), looked_up(codes, 4u), half_at(at) * (f32(code) - 32.0), 0.0);
}

// The table holds twice each FP4 value, so both kinds of scale are halved.
const TRAITS_MXFP4 = TABLE;
fn unpack_MXFP4(at: u32, place: Place) -> Piece {
    let exponent = byte_at(at);
    let scale = bitcast<f32>(select((exponent - 1u) << 23u, 0x00200000u << exponent, exponent < 2u));
    let codes = sixteen(at + 1u, 0u);
    return scaled(looked_up(codes, 0u), looked_up(codes, 4u), scale, 0.0);
}

const TRAITS_NVFP4 = HALF_SCALES | TABLE;
fn unpack_NVFP4(at: u32, place: Place) -> Piece {
    let bytes = two_bytes(word_at(at), place.odd);
    let bits = select((bytes & vec2u(127u)) << vec2u(7u), vec2u(), bytes == vec2u(127u));
    let scales = 128.0 * unpack2x16float(bits.x | (bits.y << 16u));
    let codes = sixteen(at + 4u, place.odd);
    let low = looked_up(codes, 0u);
    let high = looked_up(codes, 4u);
    return Piece(vec4u(low.xy, high.xy), vec4u(low.zw, high.zw), vec4f(scales.x, 0.0, scales.y, 0.0));
}

const TRAITS_Q1_0 = MINIMUM;
fn unpack_Q1_0(at: u32, place: Place) -> Piece {
    let signs = sixteen(at + 2u, 0u)[2u * place.pair + place.odd];
    return scaled(spread(signs), spread(signs >> 16u), 2.0 * half_at(at), half_at(at));
}

// Sixteen codes of two bits, one to a byte.
fn spread_pairs(bits: u32) -> vec4u {
    let bytes = (vec4u(bits) >> vec4u(0u, 8u, 16u, 24u)) & vec4u(255u);
    let twice = bytes | (bytes << vec4u(12u));
    return (twice | (twice << vec4u(6u))) & vec4u(ONES * 3u);
}

const TRAITS_Q2_0 = MINIMUM;
fn unpack_Q2_0(at: u32, place: Place) -> Piece {
    let block = sixteen(at + 2u, 0u);
    let codes = select(block.xy, block.zw, place.odd == 1u);
    return scaled(spread_pairs(codes.x), spread_pairs(codes.y), half_at(at), half_at(at));
}

const TRAITS_TQ2_0 = MINIMUM;
fn unpack_TQ2_0(at: u32, place: Place) -> Piece {
    return scaled(two_bits(at, place, 0u), two_bits(at, place, 1u), half_at(at + 64u), half_at(at + 64u));
}

// Each byte is a fraction in base three. This is digit `digits[i]` of the bytes of word `i`.
fn ternary_digits(bytes: vec4u, digits: vec4u) -> vec4u {
    let powers = select((vec4u(0x1b090301u) >> (8u * digits)) & vec4u(255u), vec4u(81u), digits == vec4u(4u));
    let mask = vec4u(0x00ff00ffu);
    let even = 3u * (((bytes & mask) * powers) & mask);
    let odd = 3u * ((((bytes >> vec4u(8u)) & mask) * powers) & mask);
    return ((even >> vec4u(8u)) & mask) | (odd & ~mask);
}

// 32 bytes hold five digits each, as do the next sixteen. The last four hold four, for the last half of a group.
const TRAITS_TQ1_0 = MINIMUM;
fn unpack_TQ1_0(at: u32, place: Place) -> Piece {
    let group = group_of(place);
    let is_early = group < 5u;
    let digit = select(2u * group - 10u, group, is_early);
    let bytes = sixteen(at + select(32u, 0u, is_early), 0u);
    let next = sixteen(at + select(32u, 0u, is_early), 1u);
    let late_bytes = select(bytes, next.xxxx, group == 7u);
    let late_digits = select(vec4u(digit + 1u), vec4u(0u, 1u, 2u, 3u), group == 7u);
    let high = ternary_digits(select(late_bytes, next, is_early), select(late_digits, vec4u(digit), is_early));
    return scaled(ternary_digits(bytes, vec4u(digit)), high, half_at(at + 52u), half_at(at + 52u));
}

// At the top of its byte, a code is sixteen times its value.
const TRAITS_W4 = EVEN_FIRST;
fn unpack_W4(at: u32, place: Place) -> Piece {
    let codes = sixteen(at, 0u);
    let tops = vec4u(ONES * 0xf0u);
    return scaled((codes << vec4u(4u)) & tops, codes & tops, 1.0 / 16.0, 0.0);
}

const TRAITS_W8 = PLAIN;
fn unpack_W8(at: u32, place: Place) -> Piece {
    return scaled(sixteen(at, 0u), sixteen(at, 1u), 1.0, 0.0);
}
