// Multiplies each `args.span` values by the softplus of their gate.

fn apply(x: f32, index: u32) -> f32 {
    return x * softplus(gates[index / args.span]);
}
