// A thread for each value.

fn run(block: u32, thread: u32) {
    let index = block * THREADS + thread;
    if index < args.items {
        out[index] = input[index] * sigmoid(gates[index / args.span]);
    }
}
