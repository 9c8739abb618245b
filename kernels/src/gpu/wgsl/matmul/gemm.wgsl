// GEMM, for prefill. A block multiplies TILE_ROWS input rows by TILE_OUTPUTS matrix rows, DEPTH pieces at a time. A
// thread keeps THREAD_ROWS by THREAD_OUTPUTS sums.

const ACROSS = TILE_OUTPUTS / THREAD_OUTPUTS;

// The spare place puts the pieces of one row in different banks.
var<workgroup> weight_tile: array<array<Piece, TILE_OUTPUTS + 1u>, DEPTH>;
var<workgroup> input_tile: array<array<Piece, TILE_ROWS + 1u>, DEPTH>;

// The rows that a block takes, which for experts are places in the list of choices, their expert and its first byte.
struct RowTile { first: u32, count: u32, expert: u32, matrix: u32 }

// Numbered like this, each expert has enough tiles, and a search finds a tile's owner.
fn first_tile(expert: u32) -> u32 {
    return groups[expert] / TILE_ROWS + expert;
}

fn row_tile_at(tile: u32) -> RowTile {
    if args.routed == 0u {
        return RowTile(tile * TILE_ROWS, min(TILE_ROWS, args.rows - tile * TILE_ROWS), 0u, 0u);
    }
    var expert = 0u;
    for (var step = 1u << firstLeadingBit(args.experts); step > 0u; step >>= 1u) {
        if expert + step < args.experts && first_tile(expert + step) <= tile {
            expert += step;
        }
    }
    let first = groups[expert] + (tile - first_tile(expert)) * TILE_ROWS;
    let end = groups[expert + 1u];
    if first >= end || slots[expert] == ABSENT {
        return RowTile();
    }
    return RowTile(first, min(TILE_ROWS, end - first), expert, slots[expert] * args.matrix_stride);
}

fn output_row(tile_rows: RowTile, index: u32) -> u32 {
    let place = tile_rows.first + min(index, tile_rows.count - 1u);
    if args.routed == 0u {
        return place;
    }
    return groups[args.experts + 1u + place];
}

// Rows that the block's threads unpack at once, and how often they do so for a tile.
const SWEEP = THREADS / DEPTH;
const WEIGHT_SWEEPS = TILE_OUTPUTS / SWEEP;
const INPUT_SWEEPS = (TILE_ROWS + SWEEP - 1u) / SWEEP;

fn run(block: u32, thread: u32) {
    fill_tables(thread);
    let tile_rows = row_tile_at(block % args.row_tiles);
    if args.routed != 0u && broadcast(tile_rows.count, thread) == 0u {
        return;
    }
    let product = product_of(block / args.row_tiles);
    let first_output = (block / args.row_tiles - product.first_block) * TILE_OUTPUTS;
    let swept = thread / DEPTH;
    var input_rows: array<u32, INPUT_SWEEPS>;
    for (var sweep = 0u; sweep < INPUT_SWEEPS; sweep++) {
        input_rows[sweep] = output_row(tile_rows, swept + sweep * SWEEP) / args.rows_per_input;
    }
    var weight_rows: array<Row, WEIGHT_SWEEPS>;
    for (var sweep = 0u; sweep < WEIGHT_SWEEPS; sweep++) {
        let output = min(first_output + swept + sweep * SWEEP, product.outputs - 1u);
        weight_rows[sweep] = row_of(product.matrix + tile_rows.matrix, product.outputs, output);
    }
    let own_output = thread % ACROSS;
    let own_row = thread / ACROSS * THREAD_ROWS;

    var sums = array<array<f32, THREAD_ROWS>, THREAD_OUTPUTS>();
    for (var start = 0u; ; start += DEPTH) {
        let piece = min(start + thread % DEPTH, args.pieces - 1u);
        for (var sweep = 0u; sweep < WEIGHT_SWEEPS; sweep++) {
            let index = swept + sweep * SWEEP;
            weight_tile[thread % DEPTH][index] = weight_piece(weight_rows[sweep], piece / RUN, piece % RUN);
        }
        for (var sweep = 0u; sweep < INPUT_SWEEPS; sweep++) {
            if swept + sweep * SWEEP < TILE_ROWS {
                input_tile[thread % DEPTH][swept + sweep * SWEEP] = input_piece(input_rows[sweep], piece);
            }
        }
        workgroupBarrier();
        if own_row < tile_rows.count {
            for (var k = 0u; ; k++) {
                var x: array<Piece, THREAD_ROWS>;
                for (var j = 0u; j < THREAD_ROWS; j++) {
                    x[j] = input_tile[k][own_row + j];
                }
                for (var i = 0u; i < THREAD_OUTPUTS; i++) {
                    let weight = weight_tile[k][own_output + i * ACROSS];
                    for (var j = 0u; j < THREAD_ROWS; j++) {
                        sums[i][j] = accumulate(sums[i][j], weight, x[j]);
                    }
                }
                if k + 1u == min(DEPTH, args.pieces - start) {
                    break;
                }
            }
        }
        workgroupBarrier();
        if start + DEPTH >= args.pieces {
            break;
        }
    }

    for (var j = 0u; j < THREAD_ROWS; j++) {
        let row = output_row(tile_rows, own_row + j);
        for (var i = 0u; i < THREAD_OUTPUTS; i++) {
            let output = first_output + own_output + i * ACROSS;
            if own_row + j < tile_rows.count && output < product.outputs {
                store(product, row, output, biased(product, tile_rows.expert, output, sums[i][j]));
            }
        }
    }
}
