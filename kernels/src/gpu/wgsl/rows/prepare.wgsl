// A fused residual addition, RMS norm and int8 quantization. A thread takes eight `Values` of a row. Where those are
// vectors, that is one group to quantize.

fn summed(at: u32) -> Values {
    if !SUM {
        return input[at];
    }
    var added = addend[at];
    if SECOND {
        added += second[at];
    }
    return input[at] + args.scale * added;
}

fn inverse_root_mean_square(start: u32, thread: u32) -> f32 {
    var sum = vec4f();
    for (var first = thread; first < args.width; first += THREADS * SPAN) {
        for (var i = 0u; i < SPAN; i++) {
            let index = first + i * THREADS;
            // A scalar fills all four places, so the mean is the same.
            let x = vec4f(summed(start + min(index, args.width - 1u)));
            sum += select(vec4f(), x * x, index < args.width);
        }
    }
    return inverseSqrt(block_sum(dot(sum, vec4f(0.25)), thread) / f32(args.width) + args.eps);
}

fn row_peak(start: u32, thread: u32) -> f32 {
    var peaks = vec4f();
    for (var first = thread; first < args.width; first += THREADS * SPAN) {
        for (var i = 0u; i < SPAN; i++) {
            peaks = max(peaks, abs(vec4f(input[start + min(first + i * THREADS, args.width - 1u)])));
        }
    }
    return block_max(largest_magnitude(peaks), thread);
}

fn run(block: u32, thread: u32) {
    let row = block / args.row_blocks;
    let start = row * args.width;
    var factor = 1.0;
    if NORM {
        factor = inverse_root_mean_square(start, thread);
    }
    var peak = 0.0;
    if ONE_SCALE {
        peak = row_peak(start, thread);
    }
    let group = block % args.row_blocks * THREADS + thread;
    if group * SPAN >= args.width {
        return;
    }

    // All loads come before all stores, so that they are in flight together.
    var sums: array<Values, SPAN>;
    var results: array<Values, SPAN>;
    for (var i = 0u; i < SPAN; i++) {
        let index = min(group * SPAN + i, args.width - 1u);
        sums[i] = summed(start + index);
        results[i] = sums[i];
        if NORM {
            results[i] *= factor;
        }
        if WEIGHTED {
            results[i] *= norm_weight[row % args.weight_sets * args.width + index];
        }
        peak = larger_magnitude(peak, largest_magnitude(vec4f(results[i])));
    }
    for (var i = 0u; i < SPAN; i++) {
        let index = min(group * SPAN + i, args.width - 1u);
        if SUM {
            sum_out[start + index] = sums[i];
        }
        if NORM {
            norm_out[start + index] = results[i];
        }
    }

    if QUANTIZE {
        store_quantized(row, group, results, peak);
    }
}
