// The IQ1, IQ2 and IQ3 formats, whose codes name runs of four or eight weights in a codebook.
// The format's book starts at entry BOOK of `codebooks`.

fn eight_weights(code: u32) -> vec2u {
    return codebooks[BOOK + code];
}

fn four_weights(code: u32) -> u32 {
    return codebooks[BOOK + (code >> 1u)][code & 1u];
}

// Four neighbouring fields of `bits` bits.
fn four_fields(word: u32, bits: u32) -> vec4u {
    return (vec4u(word) >> (bits * vec4u(0u, 1u, 2u, 3u))) & vec4u((1u << bits) - 1u);
}

fn two_entries(codes: vec2u) -> vec4u {
    return vec4u(eight_weights(codes.x), eight_weights(codes.y));
}

fn four_entries(codes: vec4u) -> vec4u {
    return vec4u(four_weights(codes.x), four_weights(codes.y), four_weights(codes.z), four_weights(codes.w));
}

// Each half's scale is `unit` times one more than twice its number.
fn with_odd_scales(low: vec4u, high: vec4u, unit: f32, numbers: vec2u) -> Piece {
    let scales = unit * vec2f(2u * numbers + 1u);
    return Piece(low, high, vec4f(scales.x, 0.0, scales.y, 0.0));
}

// Negates the bytes whose bit is set. No byte is zero, so nothing carries.
fn with_signs(bytes: vec4u, signs: u32) -> vec4u {
    let negative = spread(signs);
    return (bytes ^ (negative * 255u)) + negative;
}

// Seven signs of each eight are stored. The eighth makes the number of negative weights even.
fn all_signs(sevens: vec4u) -> u32 {
    return pack4xU8(sevens | (countOneBits(sevens) << vec4u(7u)));
}

// An IQ1 entry is shifted down by an eighth, and raised by 128. The result counts eighths.
fn shifted(codes: vec2u, is_up: vec2<bool>) -> vec4u {
    let shifts = select(vec2u(), vec2u(2u * ONES), is_up);
    return (two_entries(codes) + shifts.xxyy) ^ vec4u(128u * ONES);
}

const TRAITS_IQ1_S = PLAIN;
fn unpack_IQ1_S(at: u32, place: Place) -> Piece {
    let group = group_of(place);
    let highs = short_at(at + 34u + 2u * group);
    let codes = join(four_fields(word_at(at + 2u + 4u * group), 8u), four_fields(highs, 3u), 8u);
    let is_up = vec2(highs < 0x8000u);
    let numbers = vec2u((highs >> 12u) & 7u);
    return with_odd_scales(shifted(codes.xy, is_up), shifted(codes.zw, is_up), half_at(at) / 8.0, numbers);
}

const TRAITS_IQ1_M = HALF_SCALES;
fn unpack_IQ1_M(at: u32, place: Place) -> Piece {
    let group = group_of(place);
    let highs = four_fields(short_at(at + 32u + 2u * group), 4u);
    let codes = join(four_fields(word_at(at + 4u * group), 8u), highs & vec4u(7u), 8u);
    let is_up = highs < vec4u(8u);
    // Four shorts hold four scales of three bits each, under a nibble of the block's half.
    let tail = vec2u(word_at(at + 48u), word_at(at + 52u));
    let nibbles = ((tail.x >> 12u) & 0x000f000fu) | ((tail.y >> 4u) & 0x0f000f00u);
    let unit = unpack2x16float(nibbles | (nibbles >> 12u)).x / 8.0;
    let numbers = four_fields(select(tail.x, tail.y, place.half == 1u) >> (16u * place.pair + 6u * place.odd), 3u);
    return with_odd_scales(shifted(codes.xy, is_up.xy), shifted(codes.zw, is_up.zw), unit, numbers.xy);
}

fn iq2_piece(at: u32, codes: vec4u, signs: u32, numbers: vec2u) -> Piece {
    let low = with_signs(two_entries(codes.xy), signs);
    let high = with_signs(two_entries(codes.zw), signs >> 16u);
    return with_odd_scales(low, high, half_at(at) / 8.0, numbers);
}

const TRAITS_IQ2_XXS = PLAIN;
fn unpack_IQ2_XXS(at: u32, place: Place) -> Piece {
    let words = sixteen(at + 2u + 8u * group_of(place), 0u).xy;
    return iq2_piece(at, four_fields(words.x, 8u), all_signs(four_fields(words.y, 7u)), vec2u(words.y >> 28u));
}

const TRAITS_IQ2_XS = HALF_SCALES;
fn unpack_IQ2_XS(at: u32, place: Place) -> Piece {
    let group = group_of(place);
    let shorts = (sixteen(at + 2u + 8u * group, 0u).xxyy >> vec4u(0u, 16u, 0u, 16u)) & vec4u(0xffffu);
    let numbers = four_fields(byte_at(at + 66u + group), 4u).xy;
    return iq2_piece(at, shorts & vec4u(511u), all_signs(shorts >> vec4u(9u)), numbers);
}

const TRAITS_IQ2_S = HALF_SCALES;
fn unpack_IQ2_S(at: u32, place: Place) -> Piece {
    let group = group_of(place);
    let codes = join(four_fields(word_at(at + 2u + 4u * group), 8u), four_fields(byte_at(at + 66u + group), 2u), 8u);
    return iq2_piece(at, codes, word_at(at + 34u + 4u * group), four_fields(byte_at(at + 74u + group), 4u).xy);
}

// `highs` has the ninth bit of each code.
fn iq3_piece(at: u32, group: u32, highs: u32, signs: u32, unit: f32, number: u32) -> Piece {
    let lows = sixteen(at + 2u + 8u * group, 0u).xy;
    let low = four_entries(join(four_fields(lows.x, 8u), four_fields(highs, 1u), 8u));
    let high = four_entries(join(four_fields(lows.y, 8u), four_fields(highs >> 4u, 1u), 8u));
    return with_odd_scales(with_signs(low, signs), with_signs(high, signs >> 16u), unit, vec2u(number));
}

const TRAITS_IQ3_XXS = PLAIN;
fn unpack_IQ3_XXS(at: u32, place: Place) -> Piece {
    let group = group_of(place);
    let signs = word_at(at + 66u + 4u * group);
    return iq3_piece(at, group, 0u, all_signs(four_fields(signs, 7u)), half_at(at) / 4.0, signs >> 28u);
}

const TRAITS_IQ3_S = PLAIN;
fn unpack_IQ3_S(at: u32, place: Place) -> Piece {
    let group = group_of(place);
    let number = (byte_at(at + 106u + group / 2u) >> (4u * place.odd)) & 15u;
    return iq3_piece(at, group, byte_at(at + 66u + group), word_at(at + 74u + 4u * group), half_at(at), number);
}
