// Cuts each part of a row in two. A thread takes one value of the input.

fn run(block: u32, thread: u32) {
    let index = block * THREADS + thread;
    if index >= args.items {
        return;
    }
    let part = index / args.width;
    if index % args.width < args.first {
        starts[part * args.first + index % args.width] = input[index];
    } else {
        ends[index - (part + 1u) * args.first] = input[index];
    }
}
