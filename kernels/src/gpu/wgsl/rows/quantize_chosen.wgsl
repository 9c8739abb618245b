// Quantizes the rows of the experts that have a slot. `args.shares` blocks share the rows of one expert's choices. A
// thread takes one group at a time.

alias Values = vec4f;

fn run(block: u32, thread: u32) {
    let expert = block / args.shares;
    if slots[expert] == ABSENT {
        return;
    }
    let row_groups = args.width / SPAN;
    let first = groups[expert] * row_groups + block % args.shares * THREADS + thread;
    for (var item = first; item < groups[expert + 1u] * row_groups; item += args.shares * THREADS) {
        let row = groups[args.experts + 1u + item / row_groups];
        let group = item % row_groups;
        var values: array<Values, SPAN>;
        var peak = 0.0;
        for (var i = 0u; i < SPAN; i++) {
            values[i] = input[row * args.width + group * SPAN + i];
            peak = larger_magnitude(peak, largest_magnitude(values[i]));
        }
        store_quantized(row, group, values, peak);
    }
}
