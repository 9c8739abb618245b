// Quantizes 32 activations to int8. The shader declares `Values`, and `args.width` counts those of a row.

// As vectors, so many are one group.
const SPAN = 8u;

// For Metal, naga declares each argument at each call. So calls that shared a named value would declare it twice.
fn word_sum(word: u32) -> i32 {
    return dot4I8Packed(word, 0x01010101u);
}

fn byte_sum(words: vec4u) -> f32 {
    return f32(word_sum(words.x) + word_sum(words.y) + word_sum(words.z) + word_sum(words.w));
}

// `peak` becomes 127.
fn store_quantized(row: u32, group: u32, given: array<Values, SPAN>, peak: f32) {
    let scale = peak / 127.0;
    var values = given;
    var words: array<u32, SPAN>;
    for (var i = 0u; i < SPAN; i++) {
        words[i] = to_bytes(vec4f(values[i]), scale);
    }
    let low = vec4u(words[0], words[1], words[2], words[3]);
    let high = vec4u(words[4], words[5], words[6], words[7]);
    let half_sums = vec2f(byte_sum(low), byte_sum(high));
    // A row holds every low half, then every high half, then the factors, so that neighbours read neighbours.
    let row_groups = args.width / SPAN;
    let at = 3u * row * row_groups + group;
    quantized[at] = low;
    quantized[at + row_groups] = high;
    quantized[at + 2u * row_groups] = bitcast<vec4u>(scale * vec4f(1.0, half_sums.x + half_sums.y, half_sums));
}
