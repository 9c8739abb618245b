// The causal convolution of delta attention and Mamba-2. A block takes one head of one row's queries, keys or values.
// Delta attention also L2-normalizes the queries and the keys.

fn run_of(row: u32) -> Run {
    var index = 0u;
    for (var step = 1u << firstLeadingBit(args.runs); step > 0u; step >>= 1u) {
        if index + step < args.runs && run_table[index + step].first <= row {
            index += step;
        }
    }
    return run_table[index];
}

fn taps_of(channel: u32) -> vec4f {
    if channel < key_channels() {
        return q_taps[channel];
    } else if channel < 2u * key_channels() {
        return k_taps[channel - key_channels()];
    }
    return v_taps[channel - 2u * key_channels()];
}

// The biases run through the values, the keys and the queries.
fn bias_of(channel: u32) -> f32 {
    let part = min(channel / key_channels(), 2u);
    let first = select(channels() - (part + 1u) * key_channels(), 0u, part == 2u);
    return biases[first + channel - part * key_channels()];
}

fn run(block: u32, thread: u32) {
    let row = block / (2u * args.key_heads + args.heads);
    let head = block % (2u * args.key_heads + args.heads);
    let is_value = head >= 2u * args.key_heads;
    let width = select(KEY_DIM, VALUE_DIM, is_value);
    let first = select(head * KEY_DIM, 2u * key_channels() + (head - 2u * args.key_heads) * VALUE_DIM, is_value);
    let channel = first + min(thread, width - 1u);

    let own = run_of(row);
    var window: vec4f;
    for (var tap = 0u; tap <= EARLIER; tap++) {
        window[tap] = input_at(own, row - own.first + tap, channel);
    }
    var sum = dot(window, taps_of(channel));
    if MAMBA {
        sum += bias_of(channel);
    }
    let x = select(0.0, sum * sigmoid(sum), thread < width);
    var factor = 1.0;
    if !MAMBA {
        let square = (block_sum(x * x, thread) + LENGTH_EPS) * select(1.0, f32(KEY_DIM), head < args.key_heads);
        factor = select(inverseSqrt(square), 1.0, is_value);
    }
    if thread < width {
        convolved[row * channels() + channel] = x * factor;
    }
}
