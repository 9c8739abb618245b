// The embedding lookup. A thread takes one value.

fn run(block: u32, thread: u32) {
    fill_tables(thread);
    let index = block * THREADS + thread;
    if index >= args.items {
        return;
    }
    let column = index % args.columns;
    // A token below the first wraps around, past the last.
    let row = row_table[index / args.columns].token - args.first_token;
    if row < args.matrix_rows {
        let piece = column / PIECE_WEIGHTS;
        let unpacked = weight_piece(row_of(0u, args.matrix_rows, row), piece / RUN, piece % RUN);
        out[index] = args.scale * weight_of(unpacked, column % PIECE_WEIGHTS);
    }
}
