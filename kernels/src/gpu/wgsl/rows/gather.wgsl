// Copies the listed rows. A thread takes one value of the result.

fn run(block: u32, thread: u32) {
    let index = block * THREADS + thread;
    if index < args.items {
        out[index] = input[indices[index / args.width] * args.width + index % args.width];
    }
}
