// The n-gram embedding's dilated causal convolution. A thread takes one channel through the rows of one run, so no
// other touches its part of a slot.

// A channel's input at a step of a run. The run's first row is step EARLIER.
fn input_at(own: Run, step: u32, channel: u32) -> f32 {
    if step >= EARLIER {
        return inputs[(own.first + step - EARLIER) * args.channels + channel];
    } else if own.source == FRESH {
        return 0.0;
    }
    return states[own.source * args.slot_words + step * args.channels + channel];
}

fn run(block: u32, thread: u32) {
    let item = block * THREADS + thread;
    if item >= args.items {
        return;
    }
    let own = run_table[item / args.channels];
    let channel = item % args.channels;
    let results = select(0u, own.rows, is_longest_run(item / args.channels));
    for (var row = 0u; row < results; row++) {
        var sum = 0.0;
        for (var tap = 0u; tap < TAPS; tap++) {
            sum += weights[tap * args.channels + channel] * input_at(own, row + tap * DILATION, channel);
        }
        let at = (own.first + row) * args.channels + channel;
        out[at] = residual[at] + sum * sigmoid(sum);
    }
    // Oldest first: a slot may be both read and written.
    for (var step = 0u; step < EARLIER; step++) {
        let at = own.destination * args.slot_words + step * args.channels + channel;
        states[at] = input_at(own, own.rows + step, channel);
    }
}
