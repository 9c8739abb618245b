// The inner loop of attention, for both phases. A team serves four queries of one KV head, one in each place of a
// vector.
//
// It takes TEAM_KEYS positions at a time. First each thread scores LANE_KEYS of them; then each adds up one chunk of
// all their values.

const TEAM_KEYS = LANES * LANE_KEYS;

// The spare place puts the teams' arrays in different banks.
var<workgroup> scaled_queries: array<array<vec4f, 8u * CHUNKS + 1u>, QUERY_SETS>;
var<workgroup> peaks: array<vec4f, THREADS>;
var<workgroup> shares: array<array<vec4f, TEAM_KEYS + 1u>, TEAMS>;

// Where a team reads, and the first and last position that each query sees. All from `first.x` to `last.w` are cached.
struct View { pages: u32, kv_head: u32, first: vec4u, last: vec4u }

// Fills a set of queries from the heads that start at `starts`, with `threads` threads.
fn load_queries(query_set: u32, starts: vec4u, thread: u32, threads: u32) {
    for (var index = thread; index < 8u * CHUNKS; index += threads) {
        let at = starts + min(index, HEAD_DIM - 1u);
        let four = vec4f(queries[at.x], queries[at.y], queries[at.z], queries[at.w]);
        scaled_queries[query_set][index] = select(vec4f(), args.scale * four, index < HEAD_DIM);
    }
    workgroupBarrier();
}

fn sees(view: View, position: u32) -> vec4<bool> {
    return (view.first <= vec4u(position)) & (vec4u(position) <= view.last);
}

// Takes in the positions from `start`, a multiple of TEAM_KEYS. Every thread of the block must call it.
fn attend_keys(view: View, start: u32, thread: u32) {
    let team = thread / LANES;
    let lane = thread % LANES;
    let has_work = start <= view.last.w && start + TEAM_KEYS > view.first.x;
    var plane = 0u;
    var scores = array<vec4f, LANE_KEYS>();
    if has_work {
        plane = plane_of(true, view.pages, start, view.kv_head);
        for (var chunk = 0u; chunk < CHUNKS; chunk++) {
            var query: array<vec4f, 8>;
            for (var i = 0u; i < 8u; i++) {
                query[i] = scaled_queries[team % QUERY_SETS][8u * chunk + i];
            }
            for (var j = 0u; j < LANE_KEYS; j++) {
                let key = cached(true, plane, start + lane + j * LANES, chunk);
                for (var i = 0u; i < 8u; i++) {
                    scores[j] = fma(query[i], vec4f(key[i / 4u][i % 4u]), scores[j]);
                }
            }
        }
    }
    var highest = peak;
    for (var j = 0u; j < LANE_KEYS; j++) {
        scores[j] = select(vec4f(LOWEST), scores[j], sees(view, start + lane + j * LANES));
        highest = max(highest, scores[j]);
    }
    peaks[thread] = highest;
    workgroupBarrier();

    for (var other = 0u; other < LANES; other++) {
        highest = max(highest, peaks[thread - lane + other]);
    }
    for (var j = 0u; j < LANE_KEYS; j++) {
        let key = lane + j * LANES;
        shares[team][key] = select(vec4f(), exp(scores[j] - highest), sees(view, start + key));
    }
    raise_peak(highest);
    workgroupBarrier();

    if has_work {
        for (var key = 0u; key < TEAM_KEYS; key++) {
            // A place outside the view has no share, but may hold NaN.
            let position = clamp(start + key, view.first.x, view.last.w);
            let value = cached(false, plane, position, min(lane, VALUE_CHUNKS - 1u));
            add_position(shares[team][key], value);
        }
    }
}
