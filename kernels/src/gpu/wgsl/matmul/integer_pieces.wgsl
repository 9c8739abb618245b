// Unpacks a row of any integer format into pieces of 32 signed bytes with their scales.

// A weight's factors are the first half's scale and minimum, then the second's.
// An input's are its scale, its sum, and each half's sum.
struct Piece { low: vec4u, high: vec4u, factors: vec4f }

fn bits_of(number: u32) -> vec3u {
    return (vec3u(number) >> vec3u(2u, 1u, 0u)) & vec3u(1u);
}

// Piece `run * RUN + part` of a row. A run lies within one block.
// Kept apart, the two numbers let the compiler see which loads a run's pieces share.
fn weight_piece(row: Row, run: u32, part: u32) -> Piece {
    let bits = select(bits_of(run * RUN), bits_of(part), vec3u(4u, 2u, 1u) < vec3u(RUN));
    let piece = unpack(row.at + run * RUN / BLOCK_PIECES * BLOCK_BYTES, Place(bits.x, bits.y, bits.z));
    return Piece(piece.low, piece.high, factor_of(row, 0u) * piece.factors);
}

fn weight_of(piece: Piece, column: u32) -> f32 {
    let index = select(column, column % 2u * 16u + column / 2u, (TRAITS & EVEN_FIRST) != 0u);
    let high = index >= 16u;
    let code = unpack4xI8(select(piece.low, piece.high, high)[(index >> 2u) & 3u])[index & 3u];
    let factors = select(piece.factors.xy, piece.factors.zw, high);
    return factors.x * f32(code) - factors.y;
}
