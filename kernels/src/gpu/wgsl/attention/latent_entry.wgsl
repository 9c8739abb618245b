// An entry of latent attention: a latent, then its rotated key.

fn given(row: u32, index: u32) -> f32 {
    if index < RANK {
        return latent[row * RANK + index];
    }
    let pair = pair_of(index - RANK);
    return dot(vec2f(k_rot[row * ROTARY + pair.x], k_rot[row * ROTARY + pair.y]), turn_of(row, pair));
}
