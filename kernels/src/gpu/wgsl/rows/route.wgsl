// The router's scores and top-k. A block takes one row. An expert's rank is the number of experts that beat it.

var<workgroup> orders: array<u32, MAX_EXPERTS>;
var<workgroup> group_orders: array<u32, MAX_GROUPS>;
var<workgroup> chosen: array<u32, MAX_EXPERTS>;
var<workgroup> shares: array<f32, MAX_EXPERTS>;

// An integer that sorts like the score, with NaN last and both zeros equal.
fn order_of(bits: u32) -> u32 {
    let magnitude = bits & 0x7fffffffu;
    let order = select(0x80000000u - magnitude, 0x80000000u + magnitude, bits == magnitude);
    return select(order, 0u, magnitude > 0x7f800000u);
}

// Fills `shares` with each expert's weight, before any rescaling.
fn score(start: u32, thread: u32) {
    var highest = LOWEST;
    for (var expert = thread; expert < args.experts; expert += THREADS) {
        shares[expert] = bitcast<f32>(scores[start + expert]);
        highest = max(highest, shares[expert]);
    }
    highest = block_max(highest, thread);
    var total = 0.0;
    for (var expert = thread; expert < args.experts; expert += THREADS) {
        let alone = select(sigmoid(shares[expert]), sqrt(softplus(shares[expert])), args.sqrt_softplus != 0u);
        shares[expert] = select(alone, exp(shares[expert] - highest), args.softmax != 0u);
        total += shares[expert];
    }
    total = select(1.0, block_sum(total, thread), args.softmax != 0u);
    for (var expert = thread; expert < args.experts; expert += THREADS) {
        shares[expert] /= total;
    }
    workgroupBarrier();
}

// The score by which an expert is ranked.
fn selection_score(expert: u32) -> f32 {
    if HAS_SELECTION_BIAS {
        return shares[expert] + selection_bias[expert];
    }
    return shares[expert];
}

// The earlier a row names an expert, the higher it sorts.
fn order_by_name(row: u32, expert: u32) -> u32 {
    var order = 0u;
    for (var place = 0u; place < args.used; place++) {
        order = max(order, select(0u, args.used - place, named_experts[row * args.used + place] == f32(expert)));
    }
    return order;
}

// Puts the experts outside the best groups last.
fn keep_best_groups(thread: u32) {
    let members = args.experts / args.groups;
    for (var group = thread; group < args.groups; group += THREADS) {
        var best = vec2f(LOWEST);
        for (var expert = group * members; expert < (group + 1u) * members; expert++) {
            let own = selection_score(expert);
            best = vec2f(max(best.x, own), max(best.y, min(best.x, own)));
        }
        group_orders[group] = order_of(bitcast<u32>(best.x + select(0.0, best.y, args.ranked_by > 1u)));
    }
    workgroupBarrier();
    for (var expert = thread; expert < args.experts; expert += THREADS) {
        let group = expert / members;
        var rank = 0u;
        for (var other = 0u; other < args.groups; other++) {
            rank += u32(group_orders[other] + u32(other < group) > group_orders[group]);
        }
        orders[expert] = select(0u, orders[expert], rank < args.groups_used);
    }
}

fn run(row: u32, thread: u32) {
    let start = row * args.experts;
    score(start, thread);
    for (var expert = thread; expert < args.experts; expert += THREADS) {
        // Scores that differ may round to one share, so they decide wherever they can.
        let biased = bitcast<u32>(selection_score(expert));
        orders[expert] = order_of(select(scores[start + expert], biased, HAS_SELECTION_BIAS));
        if HAS_NAMED {
            orders[expert] = order_by_name(row, expert);
        }
    }
    if args.groups > 0u {
        keep_best_groups(thread);
    }
    workgroupBarrier();
    for (var expert = thread; expert < args.experts; expert += THREADS) {
        let own = orders[expert];
        var rank = 0u;
        for (var other = 0u; other < args.experts; other++) {
            rank += u32(orders[other] + u32(other < expert) > own);
        }
        chosen[rank] = expert;
    }
    workgroupBarrier();

    var total = 0.0;
    var identities = 0.0;
    for (var rank = 0u; rank < args.used; rank++) {
        total += shares[chosen[rank]];
        identities += select(0.0, shares[chosen[rank]], chosen[rank] >= args.real_experts);
    }
    let factor = args.scale / select(1.0, total + LEAST_SUM, args.normalize != 0u);
    for (var rank = thread; rank < args.used; rank += THREADS) {
        let expert = chosen[rank];
        let named = select(ELSEWHERE, expert, expert < args.real_experts);
        var weight = factor * shares[expert];
        if HAS_EXPERT_SCALES && named != ELSEWHERE {
            weight *= expert_scales[expert];
        }
        choices[row * args.used + rank] = Choice(named, weight);
    }
    for (var index = thread; index < args.width; index += THREADS) {
        out[row * args.width + index] = factor * identities * input[row * args.width + index];
    }
}
