// The layout of the state and the scratch of delta attention and Mamba-2, which their three launches share.
//
// Channels are numbered through the queries, the keys and the values, and `convolved` has a row of them for each row.
// A slot holds each head's matrix, then the last EARLIER inputs of every channel, the oldest first.

fn key_channels() -> u32 {
    return args.key_heads * KEY_DIM;
}

fn channels() -> u32 {
    return 2u * key_channels() + args.heads * VALUE_DIM;
}

fn matrix_at(slot: u32, head: u32) -> u32 {
    return slot * args.slot_words + head * KEY_DIM * VALUE_DIM;
}

fn history_at(slot: u32, step: u32, channel: u32) -> u32 {
    return matrix_at(slot, args.heads) + step * channels() + channel;
}
