// A thread for each sixteen bytes of a page's keys, and as many of its values.

fn run(block: u32, thread: u32) {
    let index = block * THREADS + thread;
    if index < args.items {
        keys[args.to_page * args.items + index] = keys[args.from_page * args.items + index];
        values[args.to_page * args.items + index] = values[args.from_page * args.items + index];
    }
}
