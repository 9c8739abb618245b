// Multiplies each `args.span` values by the sigmoid of their gate.

fn apply(x: f32, index: u32) -> f32 {
    return x * sigmoid(gates[index / args.span]);
}
