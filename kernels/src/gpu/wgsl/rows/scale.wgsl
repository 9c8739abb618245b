// Multiplies every value by one stored factor.

fn apply(x: f32, index: u32) -> f32 {
    return x * factor[0];
}
