// Loads the int8 activations for an integer format, and multiplies them by its weights.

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

// Every other byte of sixteen, from byte `first`.
fn alternate_bytes(words: vec4u, first: u32) -> vec2u {
    let spaced = (words >> vec4u(8u * first)) & vec4u(0x00ff00ffu);
    let pairs = spaced | (spaced >> vec4u(8u));
    return (pairs.xz & vec2u(0xffffu)) | (pairs.yw << vec2u(16u));
}

// As prepare.wgsl stores it. Many weights meet one input, so it is the input that is put in their order.
fn input_piece(row: u32, index: u32) -> Piece {
    let at = 3u * row * args.pieces + index;
    let x = Piece(input[at], input[at + args.pieces], bitcast<vec4f>(input[at + 2u * args.pieces]));
    if (TRAITS & EVEN_FIRST) == 0u {
        return x;
    }
    let even = vec4u(alternate_bytes(x.low, 0u), alternate_bytes(x.high, 0u));
    return Piece(even, vec4u(alternate_bytes(x.low, 1u), alternate_bytes(x.high, 1u)), x.factors);
}
