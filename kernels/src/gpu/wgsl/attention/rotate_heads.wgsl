// RoPE on its own. A thread takes one value.

fn run(block: u32, thread: u32) {
    let index = block * THREADS + thread;
    if index >= args.items {
        return;
    }
    let column = index % args.head_dim;
    if column < args.first || column >= args.first + ROTARY {
        out[index] = input[index];
        return;
    }
    let pair = pair_of(column - args.first);
    out[index] = dot(vec2f(input[index], input[index - pair.x + pair.y]), rope_factors(index / args.width, pair));
}
