// Decode. A team of `args.lanes` threads multiplies one input row by ROWS matrix rows, a run of pieces per thread and turn.

// The threads of a team that add up the others' sums. No team is smaller.
const ADDERS = 8u;

var<workgroup> partial_sums: array<array<f32, THREADS>, ROWS>;

fn run(block: u32, thread: u32) {
    // Neighbouring blocks read the same weights, which the cache then holds.
    let row = block % args.rows;
    var matrix = 0u;
    if args.routed != 0u {
        let expert = choices[row].expert;
        if expert == ELSEWHERE || slots[expert] == ABSENT {
            return;
        }
        matrix = slots[expert] * args.matrix_stride;
    }
    let input_row = row / args.rows_per_input;
    let lanes = 1u << args.lane_bits;
    let lane = thread & (lanes - 1u);
    let first_row = ((block / args.rows * THREADS + thread) >> args.lane_bits) * ROWS;

    var sums = array<f32, ROWS>();
    for (var run = lane; run < args.pieces / RUN; run += lanes) {
        var x: array<Piece, RUN>;
        for (var part = 0u; part < RUN; part++) {
            x[part] = input_piece(input_row, run * RUN + part);
        }
        for (var i = 0u; i < ROWS; i++) {
            let at = matrix + min(first_row + i, args.matrix_rows - 1u) * args.row_bytes;
            for (var part = 0u; part < RUN; part++) {
                sums[i] = accumulate(sums[i], weight_piece(at, run, part), x[part]);
            }
        }
    }

    for (var i = 0u; i < ROWS; i++) {
        partial_sums[i][thread] = sums[i];
    }
    workgroupBarrier();
    if lane < ADDERS {
        for (var other = ADDERS; other < lanes; other += ADDERS) {
            for (var i = 0u; i < ROWS; i++) {
                sums[i] += partial_sums[i][thread + other];
            }
        }
        for (var i = 0u; i < ROWS; i++) {
            partial_sums[i][thread] = sums[i];
        }
    }
    workgroupBarrier();
    if lane < ROWS && first_row + lane < args.matrix_rows {
        var sum = 0.0;
        for (var adder = 0u; adder < ADDERS; adder++) {
            sum += partial_sums[lane][thread - lane + adder];
        }
        store(row, first_row + lane, sum);
    }
}
