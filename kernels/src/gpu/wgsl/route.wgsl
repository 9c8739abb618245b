// A block takes one row. An expert's rank is the number of experts that beat it.

var<workgroup> orders: array<u32, MAX_EXPERTS>;
var<workgroup> chosen: array<u32, MAX_EXPERTS>;
var<workgroup> shares: array<f32, MAX_EXPERTS>;

// An integer that sorts like the score, with NaN last and both zeros equal.
fn order_of(bits: u32) -> u32 {
    let magnitude = bits & 0x7fffffffu;
    let order = select(0x80000000u - magnitude, 0x80000000u + magnitude, bits == magnitude);
    return select(order, 0u, magnitude > 0x7f800000u);
}

fn run(row: u32, thread: u32) {
    let start = row * args.experts;
    for (var expert = thread; expert < args.experts; expert += THREADS) {
        orders[expert] = order_of(scores[start + expert]);
        shares[expert] = bitcast<f32>(scores[start + expert]);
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
    let highest = shares[chosen[0]];
    for (var rank = thread; rank < args.used; rank += THREADS) {
        var total = 0.0;
        for (var other = 0u; other < args.counted; other++) {
            total += exp(shares[chosen[other]] - highest);
        }
        choices[row * args.used + rank] = Choice(chosen[rank], exp(shares[chosen[rank]] - highest) / total);
    }
}
