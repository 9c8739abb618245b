// The end of a matrix product, the same in both phases.

fn store(row: u32, matrix_row: u32, sum: f32) {
    let column = args.first + matrix_row;
    let at = row * args.width + column;
    var y = args.scale * sum;
    if args.biased != 0u {
        y += bias[column];
    }
    if args.gated != 0u {
        let gate = out[at];
        // The limit keeps the exponential finite.
        y *= gate / (1.0 + exp(min(-gate, 80.0)));
    }
    out[at] = y;
}
