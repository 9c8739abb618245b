// Entries that come as they are to be stored.

fn given(row_head: u32, index: u32) -> f32 {
    return input[row_head * HEAD_DIM + index];
}
