// The indexer's scores. A block scores every `args.slices`th step of one row's groups, for QUADS times four heads at a
// time.
//
// A thread takes two groups, which so share each load of a query.

var<workgroup> held_queries: array<array<vec4f, QUADS>, 8u * CHUNKS>;
var<workgroup> held_weights: array<vec4f, QUADS>;

// Heads past the last, and values past a head's end, are zero.
fn hold_heads(row: u32, first_head: u32, thread: u32) {
    for (var item = thread; item < QUADS * 8u * CHUNKS; item += THREADS) {
        let quad = item / (8u * CHUNKS);
        let index = item % (8u * CHUNKS);
        let heads = first_head + 4u * quad + vec4u(0u, 1u, 2u, 3u);
        let row_heads = row * args.heads + min(heads, vec4u(args.heads - 1u));
        let is_real = (heads < vec4u(args.heads)) & vec4(index < HEAD_DIM);
        held_queries[index][quad] = select(vec4f(), queries(row, row_heads, min(index, HEAD_DIM - 1u)), is_real);
        if index == 0u {
            let given = vec4f(weights[row_heads.x], weights[row_heads.y], weights[row_heads.z], weights[row_heads.w]);
            held_weights[quad] = select(vec4f(1.0), given, WEIGHTED);
        }
    }
}

fn score_two(pages: u32, groups: vec2u) -> vec2f {
    let positions = (groups + 1u) * FIRST_RATIO - 1u;
    let planes = vec2u(plane_of(true, pages, positions.x, 0u), plane_of(true, pages, positions.y, 0u));
    var dots = array<mat2x4f, QUADS>();
    for (var chunk = 0u; chunk < CHUNKS; chunk++) {
        let first = cached(true, planes.x, positions.x, chunk);
        let second = cached(true, planes.y, positions.y, chunk);
        for (var i = 0u; i < 8u; i++) {
            for (var quad = 0u; quad < QUADS; quad++) {
                let query = held_queries[8u * chunk + i][quad];
                dots[quad] += mat2x4f(query * first[i / 4u][i % 4u], query * second[i / 4u][i % 4u]);
            }
        }
    }
    var sums = vec2f();
    for (var quad = 0u; quad < QUADS; quad++) {
        sums += held_weights[quad] * mat2x4f(max(dots[quad][0], vec4f()), max(dots[quad][1], vec4f()));
    }
    return sums;
}

fn run(block: u32, thread: u32) {
    let row = args.first_row + block / args.slices;
    let entry = row_table[row];
    let finished = (broadcast(entry.position, thread) + 1u) / FIRST_RATIO;
    let first_group = block % args.slices * 2u * THREADS;
    if finished <= max(args.keep, first_group) {
        return;
    }
    let start = block / args.slices * args.stride;
    for (var first_head = 0u; first_head < args.heads; first_head += 4u * QUADS) {
        workgroupBarrier();
        hold_heads(row, first_head, thread);
        workgroupBarrier();
        for (var group = first_group + thread; group < finished; group += args.slices * 2u * THREADS) {
            let groups = vec2u(group, group + THREADS);
            let sums = score_two(entry.pages, min(groups, vec2u(finished - 1u)));
            for (var j = 0u; j < 2u; j++) {
                if groups[j] < finished {
                    let at = start + groups[j];
                    scores[at] = sums[j] + select(0.0, scores[at], first_head > 0u);
                }
            }
        }
    }
}
