// Loads the inputs of the causal convolution: from the batch, or for earlier rows, from the recurrent state.

// A channel's input at a step of a run. The run's first row is step EARLIER.
fn input_at(own: Run, step: u32, channel: u32) -> f32 {
    if step < EARLIER {
        if own.source == FRESH {
            return 0.0;
        }
        return states[history_at(own.source, step, channel)];
    }
    let row = own.first + step - EARLIER;
    if channel < key_channels() {
        return q[row * key_channels() + channel];
    } else if channel < 2u * key_channels() {
        return k[row * key_channels() + channel - key_channels()];
    }
    return v[row * args.heads * VALUE_DIM + channel - 2u * key_channels()];
}
