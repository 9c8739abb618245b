// The gated norm of delta attention and Mamba-2. Each of the first blocks takes one head of one row, or one of
// Mamba-2's groups. The others store each run's last inputs for the next convolution.

fn store_history(index: u32) {
    if index >= args.runs * channels() {
        return;
    }
    let own = run_table[index / channels()];
    // Oldest first: a slot may be both read and written.
    for (var step = 0u; step < EARLIER; step++) {
        let channel = index % channels();
        states[history_at(own.destination, step, channel)] = input_at(own, own.rows + step, channel);
    }
}

fn gate_and_norm_group(block: u32, thread: u32) {
    let width = args.heads / args.key_heads * VALUE_DIM;
    var squares = 0.0;
    for (var i = thread; i < width; i += THREADS) {
        let at = block * width + i;
        let x = out[at] * gate[at] * sigmoid(gate[at]);
        out[at] = x;
        squares += x * x;
    }
    let factor = inverseSqrt(block_sum(squares, thread) / f32(width) + args.eps);
    for (var i = thread; i < width; i += THREADS) {
        out[block * width + i] *= factor * norm[block % args.key_heads * width + i];
    }
}

fn norm_and_gate_head(block: u32, thread: u32) {
    let at = block * VALUE_DIM + thread;
    var x = 0.0;
    if thread < VALUE_DIM {
        x = out[at];
    }
    let factor = inverseSqrt(block_sum(x * x, thread) / f32(VALUE_DIM) + args.eps);
    if thread < VALUE_DIM {
        out[at] = x * factor * norm[thread] * sigmoid(gate[at]) * select(1.0, gate[at], args.silu_gate != 0u);
    }
}

fn run(block: u32, thread: u32) {
    if block >= args.norms {
        store_history((block - args.norms) * THREADS + thread);
    } else if MAMBA {
        gate_and_norm_group(block, thread);
    } else {
        norm_and_gate_head(block, thread);
    }
}
