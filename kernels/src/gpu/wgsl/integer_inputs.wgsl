// The inputs of an integer format, and their product with its weights.

fn dot_sixteen(sum: i32, a: vec4u, b: vec4u) -> i32 {
    return sum + dot4I8Packed(a.x, b.x) + dot4I8Packed(a.y, b.y) + dot4I8Packed(a.z, b.z) + dot4I8Packed(a.w, b.w);
}

fn accumulate(sum: f32, weight: Piece, x: Piece) -> f32 {
    let low = dot_sixteen(0, weight.low, x.low);
    var total = sum;
    if (TRAITS & HALF_SCALES) != 0u {
        let high = dot_sixteen(0, weight.high, x.high);
        total += x.factors.x * (weight.factors.x * f32(low) + weight.factors.z * f32(high));
    } else {
        total += x.factors.x * weight.factors.x * f32(dot_sixteen(low, weight.high, x.high));
    }
    if TRAITS == (HALF_SCALES | MINIMUM) {
        total -= dot(weight.factors.yw, x.factors.zw);
    } else if TRAITS == MINIMUM {
        total -= weight.factors.y * x.factors.y;
    }
    return total;
}

// As prepare.wgsl stores it.
fn input_piece(row: u32, index: u32) -> Piece {
    let at = 3u * row * args.pieces + index;
    return Piece(input[at], input[at + args.pieces], bitcast<vec4f>(input[at + 2u * args.pieces]));
}
