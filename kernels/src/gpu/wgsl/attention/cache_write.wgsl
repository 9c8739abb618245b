// Writes eight values to a KV cache in f32, f16 or int8.

// Each thread's largest magnitude. In eight bits, the block fills this and meets a barrier before it writes.
var<workgroup> peaks: array<f32, THREADS>;

// Drivers may convert by cutting bits off, so the rounding is done here. A value that is too large becomes NaN.
fn to_halves(values: vec2f) -> u32 {
    let bits = bitcast<vec2u>(values);
    let rounded = bitcast<vec2f>((bits + 0xfffu + ((bits >> vec2u(13u)) & vec2u(1u))) & vec2u(0xffffe000u));
    let is_lost = (bits & vec2u(0x7fffffffu)) > bitcast<vec2u>(vec2f(65504.0));
    let nans = select(vec2u(), vec2u(0x7e00u, 0x7e000000u), is_lost);
    return pack2x16float(select(rounded, vec2f(), is_lost)) | nans.x | nans.y;
}

fn cache_word(is_first: bool, at: u32, word: u32) {
    if is_first {
        first_cache[at] = word;
    } else {
        second_cache[at] = word;
    }
}

// Stores `factor * x` as this thread's chunk of its team's head.
fn cache_chunk(is_first: bool, entry: RowEntry, head: u32, thread: u32, factor: f32, x: array<f32, 8>) {
    let plane = plane_of(is_first, entry.pages, entry.position, head);
    let at = chunk_word(is_first, plane, entry.position, thread % LANES);
    if KV_BITS == 32u {
        for (var i = 0u; i < 8u; i++) {
            cache_word(is_first, at + i, bitcast<u32>(factor * x[i]));
        }
    } else if KV_BITS == 16u {
        for (var i = 0u; i < 4u; i++) {
            cache_word(is_first, at + i, to_halves(factor * vec2f(x[2u * i], x[2u * i + 1u])));
        }
    } else {
        let first = thread - thread % CHUNKS_PER_SCALE;
        let group = vec4f(peaks[first], peaks[first + 1u], peaks[first + 2u], peaks[first + 3u]);
        let scale = largest_magnitude(group) / 127.0;
        cache_word(is_first, at, to_bytes(vec4f(x[0], x[1], x[2], x[3]), scale));
        cache_word(is_first, at + 1u, to_bytes(vec4f(x[4], x[5], x[6], x[7]), scale));
        if thread == first {
            let scale_at = scale_word(is_first, plane, entry.position, thread % LANES);
            cache_word(is_first, scale_at, bitcast<u32>(factor * scale));
        }
    }
}
