// A hyper-connection: mixes the residual streams into a layer's input. A block takes a span of one row's result, and
// one more block makes the row's mixing. Each finds the row's norm itself, which is quicker than a second launch.

const CELLS = STREAMS * STREAMS;

fn logit(row: u32, index: u32, norm: f32) -> f32 {
    return logits[row * args.logits + index] * norm * scales[min(index / STREAMS, 2u)] + bias[index];
}

// Divides each row or each column by its sum.
fn normalize_lines(matrix: ptr<function, array<f32, CELLS>>, between: u32, along: u32) {
    for (var line = 0u; line < STREAMS; line++) {
        var total = 0.0;
        for (var place = 0u; place < STREAMS; place++) {
            total += (*matrix)[line * between + place * along];
        }
        let factor = 1.0 / (total + args.eps);
        for (var place = 0u; place < STREAMS; place++) {
            (*matrix)[line * between + place * along] *= factor;
        }
    }
}

// The matrix is so small that one thread's registers beat any sharing.
fn write_mixing(row: u32, norm: f32) {
    var matrix: array<f32, CELLS>;
    for (var first = 0u; first < CELLS; first += STREAMS) {
        var highest = LOWEST;
        for (var place = 0u; place < STREAMS; place++) {
            matrix[first + place] = logit(row, 2u * STREAMS + first + place, norm);
            highest = max(highest, matrix[first + place]);
        }
        var total = 0.0;
        for (var place = 0u; place < STREAMS; place++) {
            matrix[first + place] = exp(matrix[first + place] - highest);
            total += matrix[first + place];
        }
        for (var place = 0u; place < STREAMS; place++) {
            matrix[first + place] = matrix[first + place] / total + args.eps;
        }
    }
    normalize_lines(&matrix, 1u, STREAMS);
    for (var done = 1u; done < args.rounds; done++) {
        normalize_lines(&matrix, STREAMS, 1u);
        normalize_lines(&matrix, 1u, STREAMS);
    }
    let start = row * (STREAMS + CELLS);
    for (var stream = 0u; stream < STREAMS; stream++) {
        mixing[start + stream] = logit(row, STREAMS + stream, norm);
    }
    for (var cell = 0u; cell < CELLS; cell++) {
        mixing[start + STREAMS + cell] = matrix[cell];
    }
}

fn run(block: u32, thread: u32) {
    let row = block / args.row_blocks;
    let span = block % args.row_blocks;
    let start = row * STREAMS * args.width;
    var squares = 0.0;
    for (var column = thread; column < args.width; column += THREADS) {
        for (var stream = 0u; stream < STREAMS; stream++) {
            let value = input[start + stream * args.width + column];
            squares += value * value;
        }
    }
    let norm = inverseSqrt(block_sum(squares, thread) / f32(STREAMS * args.width) + args.norm_eps);
    if span == args.spans {
        if thread == 0u {
            write_mixing(row, norm);
        }
        return;
    }

    var weights: array<f32, STREAMS>;
    for (var stream = 0u; stream < STREAMS; stream++) {
        weights[stream] = sigmoid(logit(row, stream, norm)) + args.eps;
    }
    for (var column = span * THREADS + thread; column < args.width; column += args.spans * THREADS) {
        var sum = 0.0;
        for (var stream = 0u; stream < STREAMS; stream++) {
            sum += weights[stream] * input[start + stream * args.width + column];
        }
        out[row * args.width + column] = sum;
    }
}
