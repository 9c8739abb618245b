// The recurrence of delta attention and Mamba-2. A block takes COLUMNS columns of one head's matrix through a run. A
// thread keeps SPAN of a column in registers.
//
// With `s` the decayed column, the update adds `k * change`, and so the output is `q.s + (q.k) * change`.
// That needs only sums that are known before the update, and a row takes one exchange between a column's threads.

const LANES = THREADS / COLUMNS;

// For each key channel: the key, the query and the decay factor. Double buffering saves a barrier in each row.
var<workgroup> staged: array<array<vec3f, THREADS>, 2>;
// Each thread's part of `k.s`, `q.s` and `q.k`.
var<workgroup> partial_sums: array<vec3f, THREADS>;

// What one thread loads of a row.
struct RowInputs { key: f32, query: f32, decay: f32, value: f32, beta: f32 }

fn decay_index(head: u32, thread: u32) -> u32 {
    return select(head, head * KEY_DIM + min(thread, KEY_DIM - 1u), args.channel_decay != 0u);
}

fn load_row(row: u32, head: u32, column: u32, thread: u32) -> RowInputs {
    let key_head = select(head / (args.heads / args.key_heads), head % args.key_heads, args.tiled != 0u);
    let start = row * channels();
    let at = start + key_head * KEY_DIM + min(thread, KEY_DIM - 1u);
    return RowInputs(
        convolved[at + key_channels()],
        convolved[at],
        decay[row * args.heads * select(1u, KEY_DIM, args.channel_decay != 0u) + decay_index(head, thread)],
        convolved[start + 2u * key_channels() + head * VALUE_DIM + column],
        beta[row * args.heads + head],
    );
}

fn decay_factor(a: f32, rate: f32) -> f32 {
    if MAMBA {
        return exp(-rate * softplus(a));
    }
    return exp(select(-rate * softplus(a), args.floor * sigmoid(rate * a), args.has_floor != 0u));
}

fn run(block: u32, thread: u32) {
    let tiles = div_ceil(VALUE_DIM, COLUMNS);
    let head = block / tiles % args.heads;
    let index = block / (tiles * args.heads);
    let own = run_table[index];
    let place = block % tiles * COLUMNS + thread % COLUMNS;
    let column = min(place, VALUE_DIM - 1u);
    let first = thread / COLUMNS * SPAN;
    let writes_results = is_longest_run(index);
    let rate = rates[head];
    let bias = decay_bias[decay_index(head, thread)];

    var state = array<f32, SPAN>();
    if own.source != FRESH {
        for (var i = 0u; i < SPAN; i++) {
            state[i] = states[matrix_at(own.source, head) + min(first + i, KEY_DIM - 1u) * VALUE_DIM + column];
        }
    }
    let rows = broadcast(own.rows, thread);
    var next = load_row(own.first, head, column, thread);
    for (var done = 0u; done < rows; done++) {
        let row = own.first + done;
        let now = next;
        let factors = vec3f(now.key, now.query, decay_factor(now.decay + bias, rate));
        staged[row % 2u][thread] = select(vec3f(), factors, thread < KEY_DIM);
        // These loads are in flight while this row is computed.
        next = load_row(own.first + min(done + 1u, rows - 1u), head, column, thread);
        workgroupBarrier();

        var sums = vec3f();
        for (var i = 0u; i < SPAN; i++) {
            let each = staged[row % 2u][first + i];
            state[i] *= each.z;
            sums = fma(each.xyy, vec3f(state[i], state[i], each.x), sums);
        }
        partial_sums[thread] = sums;
        workgroupBarrier();

        sums = vec3f();
        for (var lane = 0u; lane < LANES; lane++) {
            sums += partial_sums[lane * COLUMNS + thread % COLUMNS];
        }
        var change: f32;
        if MAMBA {
            change = softplus(now.decay + bias) * now.value;
            sums.y += skips[head] * now.value;
        } else {
            change = sigmoid(now.beta) * (now.value - sums.x);
        }
        for (var i = 0u; i < SPAN; i++) {
            state[i] = fma(staged[row % 2u][first + i].x, change, state[i]);
        }
        if writes_results && first == 0u && place < VALUE_DIM {
            out[(row * args.heads + head) * VALUE_DIM + column] = sums.y + sums.z * change;
        }
    }
    for (var i = 0u; i < SPAN; i++) {
        if first + i < KEY_DIM && place < VALUE_DIM {
            states[matrix_at(own.destination, head) + (first + i) * VALUE_DIM + column] = state[i];
        }
    }
}
