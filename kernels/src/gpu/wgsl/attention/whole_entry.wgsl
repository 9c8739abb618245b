// Loads entries that are cached exactly as they come.

fn given(row_head: u32, index: u32) -> f32 {
    return input[row_head * HEAD_DIM + index];
}
