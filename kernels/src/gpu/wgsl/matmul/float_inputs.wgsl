// Loads the activations for a float format, and multiplies them by its weights.

fn accumulate(sum: f32, weight: Piece, x: Piece) -> f32 {
    return fma(weight.w, x.w, fma(weight.z, x.z, fma(weight.y, x.y, fma(weight.x, x.x, sum))));
}

fn input_word(index: u32) -> u32 {
    return input[index >> 2u][index & 3u];
}

fn input_piece(row: u32, index: u32) -> Piece {
    if WHOLE_VECTORS {
        return bitcast<vec4f>(input[row * args.pieces + index]);
    }
    let at = row * args.columns + 4u * index;
    let words = vec4u(input_word(at), input_word(at + 1u), input_word(at + 2u), input_word(at + 3u));
    return within_row(index, bitcast<vec4f>(words));
}
