// Rotary position embedding, of the first ROTARY values of a head.

// A value's place in its head, and the place of the one with which it rotates, or else its own again.
fn pair_of(index: u32) -> vec2u {
    let other = select((index + ROTARY / 2u) % ROTARY, index ^ 1u, args.neighbours != 0u);
    return vec2u(index, select(index, other, index < ROTARY));
}

// What multiplies the two values of a pair to give the first one, rotated.
fn rope_factors(row: u32, pair: vec2u) -> vec2f {
    let angle = select(min(pair.x, pair.y), pair.x / 2u, args.neighbours != 0u);
    let at = row * ROTARY + min(angle, ROTARY / 2u - 1u);
    let factors = vec2f(angles[at], angles[at + ROTARY / 2u] * select(1.0, -1.0, pair.x < pair.y));
    return select(vec2f(1.0, 0.0), factors, pair.x < ROTARY);
}
