// What a row sees, and how decode splits that among blocks.

// Below any score. Some drivers assume that there are no infinities.
const LOWEST = -1e30;

fn first_visible(positions: vec4u) -> vec4u {
    return positions + 1u - min(positions + 1u, vec4u(args.window));
}

// A context is taken in steps of STEP_KEYS positions. Each of `count` splits takes `steps` of them, from `first_step`.
struct Splits { first_step: u32, steps: u32, count: u32 }

fn splits_of(position: u32) -> Splits {
    let first_step = first_visible(vec4u(position)).x / STEP_KEYS;
    let all_steps = position / STEP_KEYS + 1u - first_step;
    let steps = div_ceil(all_steps, args.splits);
    return Splits(first_step, steps, div_ceil(all_steps, steps));
}

// A split leaves its unnormalised values, then its highest score and its total.
fn partial_at(row_head: u32, split: u32) -> u32 {
    return (row_head * args.splits + split) * (HEAD_DIM + 2u);
}
