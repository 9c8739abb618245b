// A partial top-k of the logits. A block sorts one span of a row with a bitonic network, and lists the highest.

// A rank and a token.
var<workgroup> keys: array<vec2u, SPAN>;

// Rises with the value, and is never zero.
fn rank(bits: u32) -> u32 {
    let size = bits & 0x7fffffffu;
    if size >= 0x7f800000u {
        return 0xffffffffu;
    }
    return select(0x80000000u - size, 0x80000000u + size, bits == size);
}

fn is_below(a: vec2u, b: vec2u) -> bool {
    return a.x < b.x || (a.x == b.x && a.y > b.y);
}

fn run(block: u32, thread: u32) {
    let spans = div_ceil(args.width, SPAN);
    let start = block / spans * args.width;
    for (var i = thread; i < SPAN; i += THREADS) {
        let token = block % spans * SPAN + i;
        let bits = logits[start + min(token, args.width - 1u)];
        keys[i] = vec2u(select(0u, rank(bits), token < args.width), token);
    }
    workgroupBarrier();

    for (var sorted = 2u; sorted <= SPAN; sorted *= 2u) {
        for (var gap = sorted / 2u; gap > 0u; gap /= 2u) {
            for (var pair = thread; pair < SPAN / 2u; pair += THREADS) {
                let low = 2u * pair - (pair & (gap - 1u));
                let first = keys[low];
                let second = keys[low + gap];
                let falls = (low & sorted) == 0u;
                if is_below(first, second) == falls {
                    keys[low] = second;
                    keys[low + gap] = first;
                }
            }
            workgroupBarrier();
        }
    }

    if thread < KEPT {
        let token = min(keys[thread].y, args.width - 1u);
        out[block * KEPT + thread] = vec2u(token, logits[start + token]);
    }
}
