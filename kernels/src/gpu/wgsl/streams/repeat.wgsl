// Copies a row to every residual stream. A thread takes one value of the input.

fn run(block: u32, thread: u32) {
    let index = block * THREADS + thread;
    if index >= args.items {
        return;
    }
    let first = index / args.width * STREAMS * args.width + index % args.width;
    for (var stream = 0u; stream < STREAMS; stream++) {
        out[first + stream * args.width] = input[index];
    }
}
