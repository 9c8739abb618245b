// Adds one to a counter. It ends every compute pass, so that the host can tell whether the pass ran.

fn run(block: u32, thread: u32) {
    counter[0] += 1u;
}
