// Pools each finished group of positions into one vector. A thread makes one value of one row, with a running softmax.

fn run(block: u32, thread: u32) {
    let index = block * THREADS + thread;
    if index >= args.items {
        return;
    }
    let entry = row_table[index / args.width];
    let end = entry.position + 1u;
    if end % args.ratio != 0u {
        out[index] = 0.0;
        return;
    }
    var peak = LOWEST;
    var total = 0.0;
    var sum = 0.0;
    for (var position = end - min(end, args.span); position < end; position++) {
        let first = select(0u, args.input_width - args.width, position + args.ratio >= end);
        let at = recent_at(entry.pages, position) + first + index % args.width;
        var gate = 0.0;
        if GATED {
            gate = recent[at + args.input_width];
        }
        let rescale = exp(peak - max(peak, gate));
        peak = max(peak, gate);
        let share = exp(gate - peak);
        total = total * rescale + share;
        sum = sum * rescale + share * recent[at];
    }
    out[index] = sum / total;
}
