// Loads queries that are already rotated, and as wide as the keys.

// What four heads multiply value `index` of a key by.
fn queries(row: u32, row_heads: vec4u, index: u32) -> vec4f {
    let at = row_heads * HEAD_DIM + index;
    return vec4f(q[at.x], q[at.y], q[at.z], q[at.w]);
}
