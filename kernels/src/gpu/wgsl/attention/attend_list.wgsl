// Latent and sparse attention, over a list of cached entries. A block takes one split of one row's list, STEP_KEYS
// entries at a time, for QUADS times four heads of one KV head.
//
// A thread serves four heads, one in each place of a vector. First it scores one entry; then it adds up one chunk of
// every entry's value. The first cache holds positions, and the second compressed groups.

const QUADS = THREADS / STEP_KEYS;

var<workgroup> scaled_queries: array<array<vec4f, QUADS>, 8u * CHUNKS>;
var<workgroup> scores: array<array<vec4f, QUADS>, STEP_KEYS>;
var<workgroup> shares: array<array<vec4f, QUADS>, STEP_KEYS>;
// The plane and the position of each key of a step.
var<workgroup> places: array<vec2u, STEP_KEYS>;

fn is_position(list: List, index: u32) -> bool {
    return !HAS_SECOND_PAGE_TABLE || index >= list.from_groups;
}

// The last position of the entry at `index`.
fn position_at(row: u32, list: List, index: u32) -> u32 {
    if index >= list.from_groups {
        return list.first_latest + index - list.from_groups;
    }
    let entries = max(GROUP_ENTRIES, 1u);
    var group = index / entries;
    if HAS_CHOSEN {
        group = min(chosen[row * args.keep + group], list.finished - 1u);
    }
    return (group + 1u) * RATIO - entries + index % entries;
}

fn run(block: u32, thread: u32) {
    let kv_blocks = div_ceil(args.shared_heads, 4u * QUADS);
    let head_blocks = args.heads / args.shared_heads * kv_blocks;
    // The last rows have the most to do, so they start first.
    let row = args.rows - 1u - block / head_blocks % args.rows;
    let split = block / (head_blocks * args.rows);
    let entry = row_table[row];
    let own_position = broadcast(entry.position, thread);
    let list = list_of(own_position);
    let splits = splits_of(own_position);
    if split >= splits.count {
        return;
    }
    let quad = thread % QUADS;
    let lane = thread / QUADS;
    let kv_head = block % head_blocks / kv_blocks;
    let members = 4u * (block % kv_blocks * QUADS + quad) + vec4u(0u, 1u, 2u, 3u);
    let row_heads = row * args.heads + kv_head * args.shared_heads + min(members, vec4u(args.shared_heads - 1u));
    for (var index = lane; index < 8u * CHUNKS; index += STEP_KEYS) {
        let four = args.scale * queries(row, row_heads, min(index, HEAD_DIM - 1u));
        scaled_queries[index][quad] = select(vec4f(), four, index < HEAD_DIM);
    }

    reset_softmax();
    let end = min((split + 1u) * splits.steps * STEP_KEYS, list.count);
    for (var start = split * splits.steps * STEP_KEYS; start < end; start += STEP_KEYS) {
        let seen = min(STEP_KEYS, end - start);
        let index = start + min(lane, seen - 1u);
        let position = position_at(row, list, index);
        let plane = plane_of(is_position(list, index), entry.pages, position, kv_head);
        workgroupBarrier();

        var score = vec4f();
        for (var chunk = 0u; chunk < CHUNKS; chunk++) {
            let key = cached(is_position(list, index), plane, position, chunk);
            for (var i = 0u; i < 8u; i++) {
                score = fma(scaled_queries[8u * chunk + i][quad], vec4f(key[i / 4u][i % 4u]), score);
            }
        }
        scores[lane][quad] = score;
        if quad == 0u {
            places[lane] = vec2u(plane, position);
        }
        workgroupBarrier();

        var highest = peak;
        for (var key = 0u; key < seen; key++) {
            highest = max(highest, scores[key][quad]);
        }
        shares[lane][quad] = exp(score - highest);
        raise_peak(highest);
        workgroupBarrier();

        if 8u * lane < VALUE_DIM {
            for (var key = 0u; key < seen; key++) {
                let value_plane = places[key].x + args.value_head;
                let value = cached(is_position(list, start + key), value_plane, places[key].y, lane);
                add_position(shares[key][quad], value);
            }
        }
    }

    for (var j = 0u; j < 4u; j++) {
        for (var i = 0u; i < 8u; i++) {
            if members[j] < args.shared_heads && 8u * lane + i < VALUE_DIM {
                store_split(row_heads[j], 8u * lane + i, split, splits.count, mixed[i][j], peak[j], total[j]);
            }
        }
    }
}
