// Appends entries to the cache of latent or sparse attention. A block takes one head of one row, if that row ends a
// group, and a thread takes eight values.

fn run(row_head: u32, thread: u32) {
    var x: array<f32, 8>;
    var peak = 0.0;
    for (var i = 0u; i < 8u; i++) {
        let index = 8u * thread + i;
        x[i] = select(0.0, given(row_head, min(index, HEAD_DIM - 1u)), index < HEAD_DIM);
        peak = larger_magnitude(peak, x[i]);
    }
    peaks[thread] = peak;
    workgroupBarrier();
    let entry = row_table[row_head / args.heads];
    if thread < CHUNKS && (entry.position + 1u) % FIRST_RATIO == 0u {
        cache_chunk(true, entry, args.first_head + row_head % args.heads, thread, 1.0, x);
    }
}
