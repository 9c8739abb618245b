// Copies one page of a KV cache onto another. A thread takes sixteen bytes.

fn run(block: u32, thread: u32) {
    let index = block * THREADS + thread;
    if index < args.items {
        pages[args.to_page * args.items + index] = pages[args.from_page * args.items + index];
    }
}
