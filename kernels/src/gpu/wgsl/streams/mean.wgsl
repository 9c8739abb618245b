// The mean of the residual streams. A thread takes one value of the result.

fn run(block: u32, thread: u32) {
    let index = block * THREADS + thread;
    if index >= args.items {
        return;
    }
    let first = index / args.width * STREAMS * args.width + index % args.width;
    var sum = 0.0;
    for (var stream = 0u; stream < STREAMS; stream++) {
        var value = input[first + stream * args.width];
        if GATED {
            value *= sigmoid(gates[first + stream * args.width]);
        }
        sum += value;
    }
    out[index] = sum / f32(STREAMS);
}
