// Merges the partial results of a context that was split. A block takes one head of one row, with a thread per split.

var<workgroup> split_peaks: array<f32, THREADS>;
var<workgroup> split_totals: array<f32, THREADS>;

const AT_ONCE = 8u;

fn run(block: u32, thread: u32) {
    let row_head = block / args.head_blocks;
    let count = splits_of(entry_of(row_head / args.heads).position).count;
    // A single split has already written its result.
    if count > 1u {
        let own = partial_at(row_head, min(thread, count - 1u)) + VALUE_DIM;
        split_peaks[thread] = select(LOWEST, partials[own], thread < count);
        split_totals[thread] = partials[own + 1u];
    }
    workgroupBarrier();
    let index = block % args.head_blocks * THREADS + thread;
    if count == 1u || index >= VALUE_DIM {
        return;
    }
    var highest = LOWEST;
    for (var split = 0u; split < count; split++) {
        highest = max(highest, split_peaks[split]);
    }
    var total = 0.0;
    var value = 0.0;
    for (var first = 0u; first < count; first += AT_ONCE) {
        for (var i = 0u; i < AT_ONCE; i++) {
            let rescale = exp(split_peaks[first + i] - highest);
            total += rescale * split_totals[first + i];
            value += rescale * partials[partial_at(row_head, min(first + i, count - 1u)) + index];
        }
    }
    out[row_head * VALUE_DIM + index] = value / with_sink(total, highest, row_head);
}
