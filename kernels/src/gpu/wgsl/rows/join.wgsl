// Concatenates the parts of two inputs. A thread takes one value of the result.

fn run(block: u32, thread: u32) {
    let index = block * THREADS + thread;
    if index >= args.items {
        return;
    }
    let part = index / args.width;
    if index % args.width < args.first {
        out[index] = starts[part * args.first + index % args.width];
    } else {
        out[index] = ends[index - (part + 1u) * args.first];
    }
}
