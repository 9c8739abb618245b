// Applies a function, which the shader defines as `apply`, to each value. A thread takes one.

fn run(block: u32, thread: u32) {
    let index = block * THREADS + thread;
    if index < args.items {
        out[index] = apply(input[index], index);
    }
}
