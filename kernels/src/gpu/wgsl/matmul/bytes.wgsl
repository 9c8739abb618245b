// Unaligned loads from `weights`. A format's blocks, or a float format's rows, start on multiples of ALIGNMENT.

fn word(index: u32) -> u32 {
    return weights[index >> 2u][index & 3u];
}

fn byte_at(at: u32) -> u32 {
    return (word(at >> 2u) >> (8u * (at & 3u))) & 0xffu;
}

// `at` is even.
fn short_at(at: u32) -> u32 {
    return (word(at >> 2u) >> (8u * (at & 2u))) & 0xffffu;
}

fn half_at(at: u32) -> f32 {
    return unpack2x16float(short_at(at)).x;
}

// The words that start at byte `at`, from the aligned words in which they start and end.
fn realign(starts: vec4u, ends: vec4u, at: u32) -> vec4u {
    if ALIGNMENT >= 4u {
        return starts;
    } else if ALIGNMENT == 1u {
        // In two steps, since a shift by 32 does nothing.
        let shift = vec4u(8u * (at & 3u));
        return (starts >> shift) | ((ends << (31u - shift)) << vec4u(1u));
    }
    return select(starts, (starts >> vec4u(16u)) | (ends << vec4u(16u)), (at & 2u) != 0u);
}

fn word_at(at: u32) -> u32 {
    return realign(vec4u(word(at >> 2u)), vec4u(word((at >> 2u) + 1u)), at).x;
}

// Sixteen bytes from `at + 16 * index`. Calls with the same `at` share their loads.
fn sixteen(at: u32, index: u32) -> vec4u {
    let first = weights[(at >> 4u) + index];
    if ALIGNMENT >= 16u {
        return first;
    }
    // Two whole vectors are fewer loads than five words.
    let second = weights[(at >> 4u) + index + 1u];
    let skip_two = (at & 8u) != 0u;
    let head = select(first, vec4u(first.zw, second.xy), skip_two);
    let tail = select(second.xy, second.zw, skip_two);
    let skip_one = (at & 4u) != 0u;
    let starts = select(head, vec4u(head.yzw, tail.x), skip_one);
    return realign(starts, vec4u(starts.yzw, select(tail.x, tail.y, skip_one)), at);
}
