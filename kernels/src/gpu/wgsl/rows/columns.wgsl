// Copies a range of columns. A thread takes one value of the result.

fn run(block: u32, thread: u32) {
    let index = block * THREADS + thread;
    if index < args.items {
        out[index] = input[index / args.width * args.input_width + args.first + index % args.width];
    }
}
