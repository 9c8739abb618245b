// Multiplies each row by a factor that grows with its position.

fn apply(x: f32, index: u32) -> f32 {
    let periods = row_table[index / args.width].position / args.period;
    return x * (1.0 + args.beta * log(f32(periods + 1u)));
}
