// The indexer's top-k, as a radix select. A block chooses one row's groups. It finds the least rank that is kept, a
// digit at a time, and then lists in order the groups above it, with the earliest of those that equal it.

const DIGIT_BITS = 11u;
const BINS = 1u << DIGIT_BITS;
const OWN_BINS = BINS / THREADS;
// Neighbouring groups that a thread lists at a time, and threads whose counts are added up first.
const RUN = 16u;
const TEAM = 16u;

var<workgroup> bins: array<atomic<u32>, BINS>;
var<workgroup> counts: array<u32, THREADS>;
var<workgroup> team_counts: array<u32, THREADS / TEAM>;
// The digits found so far, and how many of the groups that start with them are kept.
var<workgroup> found: vec2u;

// An integer that orders as the score does, NaN included.
fn rank_at(index: u32) -> u32 {
    let bits = scores[index];
    return select(0x80000000u + bits, 0u - bits, bits >= 0x80000000u);
}

// The sum over the threads before this one, and that over all. The whole block calls this.
fn block_prefix(own: u32, thread: u32) -> vec2u {
    counts[thread] = own;
    workgroupBarrier();
    var sums = vec2u();
    for (var other = thread - thread % TEAM; other < thread; other++) {
        sums.x += counts[other];
    }
    if thread % TEAM == TEAM - 1u {
        team_counts[thread / TEAM] = sums.x + own;
    }
    workgroupBarrier();
    for (var team = 0u; team < THREADS / TEAM; team++) {
        sums += team_counts[team] * vec2u(u32(team < thread / TEAM), 1u);
    }
    return sums;
}

// Adds the digit at `shift` to those of `known`.
fn find_digit(start: u32, finished: u32, shift: u32, known: vec2u, thread: u32) -> vec2u {
    for (var bin = thread; bin < BINS; bin += THREADS) {
        atomicStore(&bins[bin], 0u);
    }
    workgroupBarrier();
    for (var group = thread; group < finished; group += THREADS) {
        let digits = rank_at(start + group) >> shift;
        if digits >> DIGIT_BITS == known.x {
            atomicAdd(&bins[digits % BINS], 1u);
        }
    }
    workgroupBarrier();
    let highest = BINS - 1u - thread * OWN_BINS;
    var own = 0u;
    for (var i = 0u; i < OWN_BINS; i++) {
        own += atomicLoad(&bins[highest - i]);
    }
    var above = block_prefix(own, thread).x;
    for (var i = 0u; i < OWN_BINS; i++) {
        let count = atomicLoad(&bins[highest - i]);
        if above < known.y && known.y <= above + count {
            found = vec2u(known.x * BINS + highest - i, known.y - above);
        }
        above += count;
    }
    workgroupBarrier();
    return found;
}

fn run(block: u32, thread: u32) {
    let row = args.first_row + block;
    let finished = (broadcast(row_table[row].position, thread) + 1u) / args.ratio;
    if finished <= args.keep {
        for (var group = thread; group < args.keep; group += THREADS) {
            out[row * args.keep + group] = group;
        }
        return;
    }
    let start = block * args.stride;
    var least = vec2u(0u, args.keep);
    for (var digit = 3u; digit > 0u; digit--) {
        least = find_digit(start, finished, (digit - 1u) * DIGIT_BITS, least, thread);
    }

    // Counts of the groups above the least rank, and of those at it. They share a word while they are added up.
    var earlier = vec2u();
    for (var step = 0u; step < finished; step += THREADS * RUN) {
        let first = step + thread * RUN;
        let end = min(first + RUN, finished);
        var own = 0u;
        for (var group = first; group < end; group++) {
            let rank = rank_at(start + group);
            own += u32(rank > least.x) + (u32(rank == least.x) << 16u);
        }
        let sums = block_prefix(own, thread);
        var before = earlier + vec2u(sums.x & 0xffffu, sums.x >> 16u);
        for (var group = first; group < end; group++) {
            let rank = rank_at(start + group);
            if rank > least.x || (rank == least.x && before.y < least.y) {
                out[row * args.keep + before.x + min(before.y, least.y)] = group;
            }
            before += vec2u(u32(rank > least.x), u32(rank == least.x));
        }
        earlier += vec2u(sums.y & 0xffffu, sums.y >> 16u);
    }
}
