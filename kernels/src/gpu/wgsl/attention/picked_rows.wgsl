// Finds a row in the batch's tables, for a launch that takes only the rows listed in `picks`.

// A row's place in the batch's tables.
fn batch_row(row: u32) -> u32 {
    if HAS_PICKS {
        return picks[row];
    }
    return row;
}

fn entry_of(row: u32) -> RowEntry {
    return row_table[batch_row(row)];
}
