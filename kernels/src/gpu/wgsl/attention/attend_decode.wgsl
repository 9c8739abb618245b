// Attention in decode. A block takes one split of one row's context for four query heads. Its teams take turns along
// the context.

const QUERY_SETS = 1u;

var<workgroup> team_totals: array<vec4f, TEAMS>;
var<workgroup> team_values: array<array<vec4f, THREADS + 1u>, 8>;

fn run(block: u32, thread: u32) {
    let group = args.heads / args.kv_heads;
    let quads = div_ceil(group, 4u);
    let quad = block % quads;
    let kv_head = block / quads % args.kv_heads;
    let row = block / (quads * args.kv_heads) % args.rows;
    let split = block / (quads * args.kv_heads * args.rows);
    let entry = entry_of(row);
    let position = broadcast(entry.position, thread);
    let splits = splits_of(position);
    if split >= splits.count {
        return;
    }

    let members = 4u * quad + vec4u(0u, 1u, 2u, 3u);
    let row_heads = row * args.heads + kv_head * group + min(members, vec4u(group - 1u));
    load_queries(0u, row_heads * HEAD_DIM, thread, THREADS);
    let view = View(entry.pages, kv_head, first_visible(vec4u(position)), vec4u(position));
    let first_step = splits.first_step + split * splits.steps;
    let end_step = min(first_step + splits.steps, position / STEP_KEYS + 1u);
    reset_softmax();
    for (var step = first_step; step < end_step; step++) {
        attend_keys(view, step * STEP_KEYS + thread / LANES * TEAM_KEYS, thread);
    }

    // Bring the teams to one peak, and add them up.
    peaks[thread] = peak;
    workgroupBarrier();
    var highest = peak;
    for (var team = 0u; team < TEAMS; team++) {
        highest = max(highest, peaks[team * LANES]);
    }
    let rescale = exp(peak - highest);
    if thread % LANES == 0u {
        team_totals[thread / LANES] = rescale * total;
    }
    for (var i = 0u; i < 8u; i++) {
        team_values[i][thread] = rescale * mixed[i];
    }
    workgroupBarrier();
    for (var index = thread; index < VALUE_DIM; index += THREADS) {
        var sum = vec4f();
        var value = vec4f();
        for (var team = 0u; team < TEAMS; team++) {
            sum += team_totals[team];
            value += team_values[index % 8u][team * LANES + index / 8u];
        }
        for (var j = 0u; j < 4u; j++) {
            if members[j] < group {
                store_split(row_heads[j], index, split, splits.count, value[j], highest[j], sum[j]);
            }
        }
    }
}
