// Reads a chunk of the cache, in any of its formats.

fn cached_vector(is_key: bool, index: u32) -> vec4u {
    if is_key {
        return keys[index];
    }
    return values[index];
}

fn cached_word(is_key: bool, index: u32) -> u32 {
    if is_key {
        return keys[index >> 2u][index & 3u];
    }
    return values[index >> 2u][index & 3u];
}

fn cached(is_key: bool, plane: u32, position: u32, chunk: u32) -> Chunk {
    let word = chunk_word(is_key, plane, position, chunk);
    let at = word / 4u;
    let words = cached_vector(is_key, at);
    if KV_BITS == 32u {
        return Chunk(bitcast<vec4f>(words), bitcast<vec4f>(cached_vector(is_key, at + 1u)));
    } else if KV_BITS == 16u {
        return Chunk(halves(words.x, words.y), halves(words.z, words.w));
    }
    let bytes = select(words.xy, words.zw, (word & 2u) != 0u);
    let scale = bitcast<f32>(cached_word(is_key, scale_word(is_key, plane, position, chunk)));
    return Chunk(scale * vec4f(unpack4xI8(bytes.x)), scale * vec4f(unpack4xI8(bytes.y)));
}
