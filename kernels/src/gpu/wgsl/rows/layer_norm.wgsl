// A layer norm. A block takes one row.

fn run(row: u32, thread: u32) {
    let start = row * args.width;
    var sum = 0.0;
    for (var column = thread; column < args.width; column += THREADS) {
        sum += input[start + column];
    }
    let mean = block_sum(sum, thread) / f32(args.width);
    var squares = 0.0;
    for (var column = thread; column < args.width; column += THREADS) {
        let centred = input[start + column] - mean;
        squares += centred * centred;
    }
    let factor = inverseSqrt(block_sum(squares, thread) / f32(args.width) + args.eps);
    for (var column = thread; column < args.width; column += THREADS) {
        out[start + column] = (input[start + column] - mean) * factor * weight[column] + bias[column];
    }
}
