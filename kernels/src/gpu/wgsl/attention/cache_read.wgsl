// Reads eight values from a KV cache in f32, f16 or int8.

fn cached_vector(is_first: bool, index: u32) -> vec4u {
    if is_first {
        return first_cache[index];
    }
    return second_cache[index];
}

fn cached_word(is_first: bool, index: u32) -> u32 {
    if is_first {
        return first_cache[index >> 2u][index & 3u];
    }
    return second_cache[index >> 2u][index & 3u];
}

fn cached(is_first: bool, plane: u32, position: u32, chunk: u32) -> Chunk {
    let word = chunk_word(is_first, plane, position, chunk);
    let at = word / 4u;
    let words = cached_vector(is_first, at);
    if KV_BITS == 32u {
        return Chunk(bitcast<vec4f>(words), bitcast<vec4f>(cached_vector(is_first, at + 1u)));
    } else if KV_BITS == 16u {
        return Chunk(halves(words.x, words.y), halves(words.z, words.w));
    }
    let bytes = select(words.xy, words.zw, (word & 2u) != 0u);
    let scale = bitcast<f32>(cached_word(is_first, scale_word(is_first, plane, position, chunk)));
    return Chunk(scale * vec4f(unpack4xI8(bytes.x)), scale * vec4f(unpack4xI8(bytes.y)));
}
