// The positions that a row of ordinary attention sees, and how decode splits them among blocks.

fn first_visible(positions: vec4u) -> vec4u {
    return positions + 1u - min(positions + 1u, vec4u(args.window));
}

fn splits_of(position: u32) -> Splits {
    return split_steps(first_visible(vec4u(position)).x / STEP_KEYS, position / STEP_KEYS + 1u);
}
