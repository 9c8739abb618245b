// Splits a row's context among blocks, as flash decoding does. The shader supplies `splits_of(position)`.

// Keys are taken in steps of STEP_KEYS. Each of `count` splits takes `steps` of them, from `first_step`.
struct Splits { first_step: u32, steps: u32, count: u32 }

fn split_steps(first_step: u32, end_step: u32) -> Splits {
    let steps = div_ceil(end_step - first_step, args.splits);
    return Splits(first_step, steps, div_ceil(end_step - first_step, steps));
}

// A split leaves its unnormalised values, then its highest score and its total.
fn partial_at(row_head: u32, split: u32) -> u32 {
    return (row_head * args.splits + split) * (VALUE_DIM + 2u);
}

// The softmax's denominator, from the sum of a whole context's shares of `peak`.
fn with_sink(total: f32, peak: f32, row_head: u32) -> f32 {
    if !HAS_SINKS {
        return total;
    }
    return total + exp(min(sinks[row_head % args.heads] - peak, 80.0));
}

// Stores one value of one of `count` splits, whose shares of `peak` add up to `total`.
fn store_split(row_head: u32, index: u32, split: u32, count: u32, value: f32, peak: f32, total: f32) {
    if count == 1u {
        out[row_head * VALUE_DIM + index] = value / with_sink(total, peak, row_head);
        return;
    }
    let at = partial_at(row_head, split);
    partials[at + index] = value;
    if index == 0u {
        partials[at + VALUE_DIM] = peak;
        partials[at + VALUE_DIM + 1u] = total;
    }
}
