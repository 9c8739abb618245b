// Clamps each value. Unlike the built-in `clamp`, this keeps NaN.

fn apply(x: f32, index: u32) -> f32 {
    return select(select(x, args.low, x < args.low), args.high, x > args.high);
}
