// A float format's row, in pieces of four values. Unless rows are whole vectors, the last piece is filled with zeros.

alias Piece = vec4f;

const WHOLE_VECTORS = ALIGNMENT == 16u;

fn fill_tables(thread: u32) {}

// Each format turns the words that hold four weights into floats.
fn unpack_F32(words: vec4u) -> vec4f {
    return bitcast<vec4f>(words);
}

fn unpack_F16(words: vec4u) -> vec4f {
    return halves(words.x, words.y);
}

fn unpack_BF16(words: vec4u) -> vec4f {
    return bitcast<vec4f>(vec4u(words.x << 16u, words.x & 0xffff0000u, words.y << 16u, words.y & 0xffff0000u));
}

fn within_row(index: u32, piece: Piece) -> Piece {
    return select(Piece(), piece, 4u * index + vec4u(0u, 1u, 2u, 3u) < vec4u(args.columns));
}

// Piece `run * RUN + part` of the row at byte `row`. A run of whole vectors is sixteen bytes.
fn weight_piece(row: u32, run: u32, part: u32) -> Piece {
    if WHOLE_VECTORS {
        let words = sixteen(row, run);
        return unpack(select(words, words.zwzw, part == 1u));
    }
    return within_row(run, unpack(sixteen(row + 4u * BLOCK_BYTES * run, 0u)));
}

fn weight_of(piece: Piece, index: u32) -> f32 {
    return piece[index];
}
