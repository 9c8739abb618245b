// Applies the Hadamard rotation to activations. A thread takes four values.

fn run(block: u32, thread: u32) {
    let index = min(block * THREADS + thread, args.items - 1u);
    let rotated = transformed(signs_from(4u * (index % (args.columns / 4u))) * input[index], thread);
    if index == block * THREADS + thread {
        out[index] = rotated;
    }
}
