// Loads the queries of latent attention, and applies RoPE to their rotary parts.

fn rotary_queries(row_heads: vec4u, index: u32) -> vec4f {
    let at = row_heads * ROTARY + index;
    return vec4f(q_rot[at.x], q_rot[at.y], q_rot[at.z], q_rot[at.w]);
}

// What four heads multiply value `index` of a cached position by.
fn queries(row: u32, row_heads: vec4u, index: u32) -> vec4f {
    if index < VALUE_DIM {
        let at = row_heads * VALUE_DIM + index;
        return vec4f(q[at.x], q[at.y], q[at.z], q[at.w]);
    }
    let pair = pair_of(index - VALUE_DIM);
    let factors = rope_factors(row, pair);
    return factors.x * rotary_queries(row_heads, pair.x) + factors.y * rotary_queries(row_heads, pair.y);
}
