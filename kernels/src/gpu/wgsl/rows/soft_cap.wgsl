// Soft-caps logits. `tanh(u)` is `2 * sigmoid(2u) - 1`. Some drivers' own `tanh` overflows for large arguments.

fn apply(x: f32, index: u32) -> f32 {
    let is_finite = (bitcast<u32>(x) & 0x7fffffffu) < 0x7f800000u;
    return select(x, args.cap * (2.0 * sigmoid(2.0 * x / args.cap) - 1.0), is_finite);
}
