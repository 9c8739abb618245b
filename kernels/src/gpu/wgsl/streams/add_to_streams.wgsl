// Adds a layer's output to the residual streams. A thread takes one column of every stream.

fn run(block: u32, thread: u32) {
    let index = block * THREADS + thread;
    if index >= args.items {
        return;
    }
    let row = index / args.width;
    let first = row * STREAMS * args.width + index % args.width;
    let gates = row * select(STREAMS, STREAMS * (1u + STREAMS), HAS_MATRIX);
    var values: array<f32, STREAMS>;
    for (var stream = 0u; stream < STREAMS; stream++) {
        values[stream] = input[first + stream * args.width];
    }
    let added = update[index];
    for (var stream = 0u; stream < STREAMS; stream++) {
        var sum = values[stream];
        if HAS_MATRIX {
            sum = 0.0;
            for (var source = 0u; source < STREAMS; source++) {
                sum += mixing[gates + (1u + source) * STREAMS + stream] * values[source];
            }
        }
        out[first + stream * args.width] = sum + 2.0 * sigmoid(mixing[gates + stream]) * added;
    }
}
