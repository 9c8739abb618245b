// Appends rows to a compressor's cache. A thread stores one value of one row, with its gate.

fn run(block: u32, thread: u32) {
    let index = block * THREADS + thread;
    if index >= args.items {
        return;
    }
    let entry = row_table[index / args.input_width];
    let column = index % args.input_width;
    let at = recent_at(entry.pages, entry.position) + column;
    recent[at] = values[index];
    if GATED {
        var gate = gates[index];
        if HAS_BIAS {
            gate += bias[entry.position % args.ratio * args.input_width + column];
        }
        recent[at + args.input_width] = gate;
    }
}
