// The embedding lookup for the formats that are stored Hadamard-rotated. A thread takes four values.

fn run(block: u32, thread: u32) {
    let index = min(block * THREADS + thread, args.items - 1u);
    let column = 4u * (index % (args.columns / 4u));
    // A token below the first wraps around, past the last.
    let row = row_table[index / (args.columns / 4u)].token - args.first_token;
    let piece = weight_piece(row_of(0u, args.matrix_rows, min(row, args.matrix_rows - 1u)), column / PIECE_WEIGHTS, 0u);
    var stored: vec4f;
    for (var i = 0u; i < 4u; i++) {
        stored[i] = weight_of(piece, column % PIECE_WEIGHTS + i);
    }
    let values = signs_from(column) * transformed(stored, thread);
    if index == block * THREADS + thread && row < args.matrix_rows {
        out[index] = args.scale * values;
    }
}
