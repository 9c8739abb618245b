// Attention in prefill. A block takes one head of neighbouring rows, four to a team, through the context of each
// sequence among them.

const QUERY_SETS = TEAMS;

// The end of the rows that continue the sequence of row `first`.
fn sequence_end(first: u32, limit: u32) -> u32 {
    let entry = entry_of(first);
    var end = first + 1u;
    for (var step = 2u * TEAMS; step > 0u; step >>= 1u) {
        let row = min(end + step, limit) - 1u;
        if entry_of(row).pages == entry.pages && entry_of(row).position == entry.position + row - first {
            end = row + 1u;
        }
    }
    return end;
}

// Written out, since a store to a vector at a variable index makes FXC unroll every loop around it.
fn lookaheads(rows: vec4u) -> vec4u {
    return vec4u(entry_of(rows.x).ahead, entry_of(rows.y).ahead, entry_of(rows.z).ahead, entry_of(rows.w).ahead);
}

fn run(block: u32, thread: u32) {
    let head = block % args.heads;
    // The last rows have the most to do, so they start first.
    let first_row = (div_ceil(args.rows, 4u * TEAMS) - 1u - block / args.heads) * 4u * TEAMS;
    let end_row = min(first_row + 4u * TEAMS, args.rows);
    let lane = thread % LANES;
    let rows = first_row + thread / LANES * 4u + vec4u(0u, 1u, 2u, 3u);
    let row_heads = min(rows, vec4u(end_row - 1u)) * args.heads + head;
    load_queries(thread / LANES, row_heads * HEAD_DIM, lane, LANES);

    for (var first = first_row; first < end_row;) {
        let end = broadcast(sequence_end(first, end_row), thread);
        let entry = entry_of(first);
        let nearest = clamp(rows, vec4u(first), vec4u(end - 1u));
        let positions = entry.position + nearest - first;
        let lasts = positions + lookaheads(nearest);
        let view = View(entry.pages, head / (args.heads / args.kv_heads), first_visible(positions), lasts);
        let latest = broadcast(entry_of(end - 1u).position + entry_of(end - 1u).ahead, thread);
        let earliest = broadcast(first_visible(vec4u(entry.position)).x, thread);
        reset_softmax();
        for (var start = earliest - earliest % TEAM_KEYS; start <= latest; start += TEAM_KEYS) {
            attend_keys(view, start, thread);
        }
        for (var j = 0u; j < 4u; j++) {
            let denominator = with_sink(total[j], peak[j], head);
            for (var i = 0u; i < 8u; i++) {
                if nearest[j] == rows[j] && 8u * lane + i < VALUE_DIM {
                    out[row_heads[j] * VALUE_DIM + 8u * lane + i] = mixed[i][j] / denominator;
                }
            }
        }
        first = end;
    }
}
