// A team takes one head of one row: a query head, a key head or a value head.

var<workgroup> squares: array<f32, THREADS>;
var<workgroup> peaks: array<f32, THREADS>;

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

// A value's place in its head, and the place of the one with which it rotates.
fn pair_of(lane: u32, i: u32) -> vec2u {
    let index = min(8u * lane + i, HEAD_DIM - 1u);
    return vec2u(index, select((index + HEAD_DIM / 2u) % HEAD_DIM, index ^ 1u, args.neighbours != 0u));
}

fn norm_weight(kind: u32, index: u32) -> f32 {
    if !NORMS {
        return 1.0;
    }
    return select(key_norm[index], query_norm[index], kind == QUERY);
}

// Drivers may convert by cutting bits off, so the rounding is done here.
fn to_halves(values: vec2f) -> u32 {
    let bits = bitcast<vec2u>(values);
    let rounded = bitcast<vec2f>((bits + 0xfffu + ((bits >> vec2u(13u)) & vec2u(1u))) & vec2u(0xffffe000u));
    return pack2x16float(clamp(rounded, vec2f(-65504.0), vec2f(65504.0)));
}

fn cache_word(kind: u32, at: u32, word: u32) {
    if kind == KEY {
        keys[at] = word;
    } else {
        values[at] = word;
    }
}

fn run(block: u32, thread: u32) {
    let lane = thread % LANES;
    let team = min(block * TEAMS + thread / LANES, args.teams - 1u);
    let is_spare = team != block * TEAMS + thread / LANES || lane >= CHUNKS;
    let row = team / (args.heads + 2u * args.kv_heads);
    let slot = team % (args.heads + 2u * args.kv_heads);
    let kind = u32(slot >= args.heads) + u32(slot >= args.heads + args.kv_heads);
    let head = select((slot - args.heads) % args.kv_heads, slot, kind == QUERY);
    let start = (row * select(args.kv_heads, args.heads, kind == QUERY) + head) * HEAD_DIM;

    var places: array<vec2u, 8>;
    for (var i = 0u; i < 8u; i++) {
        places[i] = start + pair_of(lane, i);
    }
    let pairs = given(kind, places);

    // The norm's factor is the same for the whole head, so it can be applied after the rotation.
    var x: array<f32, 8>;
    var square = 0.0;
    var peak = 0.0;
    for (var i = 0u; i < 8u; i++) {
        let pair = pair_of(lane, i);
        let angle = row * HEAD_DIM + select(min(pair.x, pair.y), pair.x / 2u, args.neighbours != 0u);
        let turn = vec2f(angles[angle], angles[angle + HEAD_DIM / 2u] * select(1.0, -1.0, pair.x < pair.y));
        let rotated = dot(pairs[i] * vec2f(norm_weight(kind, pair.x), norm_weight(kind, pair.y)), turn);
        let own = pairs[i].x;
        let is_real = 8u * lane + i < HEAD_DIM;
        x[i] = select(0.0, select(rotated, own, kind == VALUE), is_real);
        square += select(0.0, own * own, is_real);
        peak = max(peak, abs(x[i]));
    }
    if NORMS || KV_BITS == 8u {
        squares[thread] = square;
        peaks[thread] = peak;
        workgroupBarrier();
    }
    if is_spare {
        return;
    }
    var factor = 1.0;
    if NORMS && kind != VALUE {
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
        return;
    }

    let entry = row_table[row];
    let plane = plane_of(entry.pages, entry.position, head);
    let at = plane + chunk_word(kind == KEY, entry.position, lane);
    if KV_BITS == 32u {
        for (var i = 0u; i < 8u; i++) {
            cache_word(kind, at + i, bitcast<u32>(factor * x[i]));
        }
    } else if KV_BITS == 16u {
        for (var i = 0u; i < 4u; i++) {
            cache_word(kind, at + i, to_halves(factor * vec2f(x[2u * i], x[2u * i + 1u])));
        }
    } else {
        let first = thread - thread % CHUNKS_PER_SCALE;
        let scale = largest(vec4f(peaks[first], peaks[first + 1u], peaks[first + 2u], peaks[first + 3u])) / 127.0;
        cache_word(kind, at, to_bytes(vec4f(x[0], x[1], x[2], x[3]), scale));
        cache_word(kind, at + 1u, to_bytes(vec4f(x[4], x[5], x[6], x[7]), scale));
        if thread == first {
            cache_word(kind, plane + scale_word(entry.position, lane), bitcast<u32>(factor * scale));
        }
    }
}
