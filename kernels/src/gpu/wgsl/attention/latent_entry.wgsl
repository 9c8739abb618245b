// What latent attention caches for a position: its latent, then its key after RoPE.

fn given(row: u32, index: u32) -> f32 {
    if index < RANK {
        return latent[row * RANK + index];
    }
    let pair = pair_of(index - RANK);
    return dot(vec2f(k_rot[row * ROTARY + pair.x], k_rot[row * ROTARY + pair.y]), rope_factors(row, pair));
}
