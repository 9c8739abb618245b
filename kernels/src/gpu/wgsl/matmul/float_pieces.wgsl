// Dequantizes the float formats, in pieces of four values. Unless rows are whole vectors, the last piece is padded with
// zeros.

alias Piece = vec4f;

const WHOLE_VECTORS = ALIGNMENT == 16u;

fn fill_tables(thread: u32) {}

// Each format turns part `part` of sixteen bytes into four floats.
fn unpack_F32(words: vec4u, part: u32) -> vec4f {
    return bitcast<vec4f>(words);
}

fn unpack_F16(words: vec4u, part: u32) -> vec4f {
    let own = select(words.xy, words.zw, part == 1u);
    return halves(own.x, own.y);
}

fn unpack_BF16(words: vec4u, part: u32) -> vec4f {
    let own = select(words.xy, words.zw, part == 1u);
    return bitcast<vec4f>(vec4u(own.x << 16u, own.x & 0xffff0000u, own.y << 16u, own.y & 0xffff0000u));
}

// With a zero before its exponent, a byte is a half of 1/256 its value.
fn unpack_F8_E4M3(words: vec4u, part: u32) -> vec4f {
    let tops = vec2u(words[part] << 8u, words[part]);
    let bits = (tops & vec2u(0x80008000u)) | ((tops & vec2u(0x7f007f00u)) >> vec2u(1u));
    return 256.0 * halves(bits.x, bits.y).xzyw;
}

fn within_row(index: u32, piece: Piece) -> Piece {
    return select(Piece(), piece, 4u * index + vec4u(0u, 1u, 2u, 3u) < vec4u(args.columns));
}

// Piece `run * RUN + part` of a row. A run of whole vectors is sixteen bytes.
fn weight_piece(row: Row, run: u32, part: u32) -> Piece {
    let factor = factor_of(row, 4u * RUN * run);
    if WHOLE_VECTORS {
        return factor * unpack(sixteen(row.at, run), part);
    }
    return factor * within_row(run, unpack(sixteen(row.at + 4u * BLOCK_BYTES * run, 0u), 0u));
}

fn weight_of(piece: Piece, index: u32) -> f32 {
    return piece[index];
}
