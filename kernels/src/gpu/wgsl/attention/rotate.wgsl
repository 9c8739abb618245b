// Head norms, RoPE and the KV cache's store. A team takes one head of one row: a query head, a key head or a value
// head.

var<workgroup> squares: array<f32, THREADS>;

const QUERY = 0u;
const KEY = 1u;
const VALUE = 2u;

// One branch for all eight, so that their loads are in flight together.
fn given(kind: u32, at: array<vec2u, 8>) -> array<vec2f, 8> {
    var pairs: array<vec2f, 8>;
    if kind == QUERY {
        for (var i = 0u; i < 8u; i++) { pairs[i] = vec2f(q[at[i].x], q[at[i].y]); }
    } else if kind == KEY {
        for (var i = 0u; i < 8u; i++) { pairs[i] = vec2f(k[at[i].x], k[at[i].y]); }
    } else {
        for (var i = 0u; i < 8u; i++) { pairs[i] = vec2f(v[at[i].x]); }
    }
    return pairs;
}

fn is_normed(kind: u32) -> bool {
    return (HAS_QUERY_NORM && kind == QUERY) || (HAS_KEY_NORM && kind == KEY);
}

// Both weights are loaded, since a branch would keep the loads from being in flight together.
fn norm_weight(kind: u32, index: u32) -> f32 {
    var weights = vec2f(1.0);
    if HAS_QUERY_NORM {
        weights.x = query_norm[index];
    }
    if HAS_KEY_NORM {
        weights.y = key_norm[index];
    }
    return select(weights.y, weights.x, kind == QUERY);
}

fn run(block: u32, thread: u32) {
    let lane = thread % LANES;
    let team = min(block * TEAMS + thread / LANES, args.teams - 1u);
    let row = team / args.row_teams;
    let slot = team % args.row_teams;
    let kind = u32(slot >= args.heads) + u32(slot >= args.heads + args.kv_heads);
    let head = select((slot - args.heads) % args.kv_heads, slot, kind == QUERY);
    let dim = select(HEAD_DIM, VALUE_DIM, kind == VALUE);
    let start = (row * select(args.kv_heads, args.heads, kind == QUERY) + head) * dim;
    let is_spare = team != block * TEAMS + thread / LANES || lane >= select(CHUNKS, VALUE_CHUNKS, kind == VALUE);

    var places: array<vec2u, 8>;
    for (var i = 0u; i < 8u; i++) {
        places[i] = start + pair_of(min(8u * lane + i, dim - 1u));
    }
    let pairs = given(kind, places);

    // The norm's factor is the same for the whole head, so it can be applied after the rotation.
    let angles_row = batch_row(row);
    var x: array<f32, 8>;
    var square = 0.0;
    var peak = 0.0;
    for (var i = 0u; i < 8u; i++) {
        let pair = pair_of(min(8u * lane + i, dim - 1u));
        let weighted = pairs[i] * vec2f(norm_weight(kind, pair.x), norm_weight(kind, pair.y));
        let rotated = dot(weighted, rope_factors(angles_row, pair));
        let own = pairs[i].x;
        let is_real = 8u * lane + i < dim;
        x[i] = select(0.0, select(rotated, own, kind == VALUE), is_real);
        square += select(0.0, own * own, is_real);
        peak = larger_magnitude(peak, x[i]);
    }
    if HAS_QUERY_NORM || HAS_KEY_NORM || KV_BITS == 8u {
        squares[thread] = square;
        peaks[thread] = peak;
        workgroupBarrier();
    }
    if is_spare {
        return;
    }
    var factor = 1.0;
    if is_normed(kind) {
        square = 0.0;
        for (var other = 0u; other < CHUNKS; other++) {
            square += squares[thread - lane + other];
        }
        factor = inverseSqrt(square / f32(HEAD_DIM) + select(args.key_eps, args.query_eps, kind == QUERY));
    }
    if kind == QUERY {
        for (var i = 0u; i < 8u; i++) {
            if 8u * lane + i < HEAD_DIM {
                queries[start + 8u * lane + i] = factor * x[i];
            }
        }
    } else {
        cache_chunk(kind == KEY, entry_of(row), head, thread, factor, x);
    }
}
