// GEMV, for decode. A team of `1 << args.lane_bits` threads multiplies up to ITEMS input rows by ROWS matrix rows, and
// each thread takes RUN pieces at a time. If `args.paired`, those rows are from the gate and the up matrix in turn.

// The threads of a team that add up the others' sums. No team is smaller.
const ADDERS = 8u;
const SUMS = ITEMS * ROWS;

var<workgroup> partial_sums: array<array<f32, THREADS>, SUMS>;

// The choices of a block's expert, in no order.
var<workgroup> expert_choices: array<u32, THREADS>;
// How many there are, and the first of them.
var<workgroup> tally: array<atomic<u32>, 2>;
const COUNT = 0u;
const FIRST = 1u;

// A block's product, which of that one's blocks it is, its expert, and the first byte of that expert's matrix.
struct Work { product: Product, tile: u32, expert: u32, matrix: u32 }

fn team_sum(index: u32, first_thread: u32) -> f32 {
    var sum = 0.0;
    for (var adder = 0u; adder < ADDERS; adder++) {
        sum += partial_sums[index][first_thread + adder];
    }
    return sum;
}

// Item `index` of the block's list, which is a row of the result.
fn item_at(index: u32) -> u32 {
    if ITEMS > 1u && args.routed != 0u {
        return expert_choices[index];
    }
    return index;
}

// Makes the results of `count` items of the list, from number `first`.
fn multiply_items(work: Work, thread: u32, first: u32, count: u32) {
    let product = work.product;
    let lanes = 1u << args.lane_bits;
    let lane = thread & (lanes - 1u);
    let team = (work.tile * THREADS + thread) >> args.lane_bits;
    var weight_rows: array<Row, ROWS>;
    for (var i = 0u; i < ROWS; i++) {
        let output = min((team * ROWS + i) >> args.paired, product.outputs - 1u);
        let stack = select(product.matrix, args.matrix1, (i & args.paired) != 0u);
        weight_rows[i] = row_of(stack + work.matrix, product.outputs, output);
    }
    var input_rows: array<u32, ITEMS>;
    for (var item = 0u; item < ITEMS; item++) {
        input_rows[item] = item_at(first + min(item, count - 1u)) / args.rows_per_input;
    }

    var sums = array<f32, SUMS>();
    let runs = args.pieces / RUN;
    for (var run = min(lane, runs - 1u); ; run += lanes) {
        for (var part = 0u; part < RUN; part++) {
            var pieces: array<Piece, ROWS>;
            for (var i = 0u; i < ROWS; i++) {
                pieces[i] = weight_piece(weight_rows[i], run, part);
            }
            for (var item = 0u; item < ITEMS; item++) {
                if item < count {
                    let x = input_piece(input_rows[item], run * RUN + part);
                    for (var i = 0u; i < ROWS; i++) {
                        sums[item * ROWS + i] = accumulate(sums[item * ROWS + i], pieces[i], x);
                    }
                }
            }
        }
        if run + lanes >= runs {
            break;
        }
    }

    for (var i = 0u; i < SUMS; i++) {
        sums[i] = select(0.0, sums[i], lane < runs);
        partial_sums[i][thread] = sums[i];
    }
    workgroupBarrier();
    if lane < ADDERS {
        for (var other = ADDERS; other < lanes; other += ADDERS) {
            for (var i = 0u; i < SUMS; i++) {
                sums[i] += partial_sums[i][thread + other];
            }
        }
        for (var i = 0u; i < SUMS; i++) {
            partial_sums[i][thread] = sums[i];
        }
    }
    workgroupBarrier();
    let output = (team * ROWS + lane % ROWS) >> args.paired;
    if (lane & args.paired) == 0u && output < product.outputs {
        for (var index = lane; index < count * ROWS; index += lanes) {
            var y = biased(product, work.expert, output, team_sum(index, thread - lane));
            if args.paired != 0u {
                y = activated(y, biased(second_product(), work.expert, output, team_sum(index + 1u, thread - lane)));
            }
            store(product, item_at(first + index / ROWS), output, y);
        }
    }
}

// Lists the choices of `expert` within a window of a choice per thread, and counts them. The block of the first takes
// them all, so for the others there are none.
fn list_choices(own: u32, expert: u32, thread: u32) -> u32 {
    // naga stores by an atomic exchange. Outside a loop, FXC rejects that as a read of unset memory.
    for (var index = thread; index <= FIRST; index += THREADS) {
        atomicStore(&tally[index], select(0u, own, index == FIRST));
    }
    workgroupBarrier();
    let other = own - own % THREADS + thread;
    if other < args.rows && choices[other].expert == expert {
        expert_choices[atomicAdd(&tally[COUNT], 1u)] = other;
        atomicMin(&tally[FIRST], other);
    }
    workgroupBarrier();
    return select(0u, atomicLoad(&tally[COUNT]), atomicLoad(&tally[FIRST]) == own);
}

fn slot_of(expert: u32) -> u32 {
    if expert == ELSEWHERE {
        return ABSENT;
    }
    return slots[expert];
}

fn run(block: u32, thread: u32) {
    fill_tables(thread);
    // Neighbouring blocks read the same weights, which the cache then holds.
    let own = block % args.repeats;
    let product = product_of(block / args.repeats);
    var work = Work(product, block / args.repeats - product.first_block, 0u, 0u);
    if args.routed != 0u {
        work.expert = choices[own].expert;
        let slot = broadcast(slot_of(work.expert), thread);
        if slot == ABSENT {
            return;
        }
        work.matrix = slot * args.matrix_stride;
    }
    if ITEMS == 1u {
        multiply_items(work, thread, own, 1u);
        return;
    }
    var first = own * ITEMS;
    var end = min(first + ITEMS, args.rows);
    if args.routed != 0u {
        first = 0u;
        end = broadcast(list_choices(own, work.expert, thread), thread);
        if end == 0u {
            return;
        }
    }
    loop {
        multiply_items(work, thread, first, min(ITEMS, end - first));
        first += ITEMS;
        if first >= end {
            break;
        }
        workgroupBarrier();
    }
}
