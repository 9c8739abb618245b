// The queries of latent attention, whose rotary parts are turned on the way.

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
    let turn = turn_of(row, pair);
    return turn.x * rotary_queries(row_heads, pair.x) + turn.y * rotary_queries(row_heads, pair.y);
}
