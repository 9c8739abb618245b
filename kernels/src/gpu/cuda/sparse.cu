// What comes before sparse attention: storing entries, compressing groups, and choosing among them.
#include "cache.cuh"

constexpr u32 SPARSE_THREADS = 128;

struct StoreArgs {
    Cache cache;
    const float* input;
    u32 first_head, ratio;
};

// A thread takes one value of one head of one row.
KERNEL(sparse_store, SPARSE_THREADS, StoreArgs) {
    const Cache& cache = args.cache;
    const RowEntry entry = cache.rows[block_x()];
    const u32 dim = block_z() * SPARSE_THREADS + thread_index();
    if ((entry.position + 1) % args.ratio != 0 || dim / WARP * WARP >= cache.padded_dim) return;
    const float* head = args.input + ((u64)block_x() * cache.heads + block_y()) * cache.head_dim;
    u8* plane = cache.plane(entry, entry.position, args.first_head + block_y());
    cache.store(plane, entry.position % PAGE_TOKENS / args.ratio, dim, dim < cache.head_dim ? head[dim] : 0.0f);
}

struct CompressArgs {
    Cache cache;
    // There may be no gates, and no bias.
    const float *values, *gates, *bias;
    float* out;
    u32 ratio, span, width, input_width;

    // A position's values, and then its gates.
    DEVICE float* recent(RowEntry entry, u32 position) const {
        return (float*)cache.plane(entry, position, 0) + position % PAGE_TOKENS * cache.padded_dim;
    }
};

// A thread caches one value of one row, with its gate.
KERNEL(sparse_keep, SPARSE_THREADS, CompressArgs) {
    const RowEntry entry = args.cache.rows[block_x()];
    const u32 column = block_y() * SPARSE_THREADS + thread_index();
    if (column >= args.input_width) return;
    const u64 index = (u64)block_x() * args.input_width + column;
    float* recent = args.recent(entry, entry.position) + column;
    recent[0] = args.values[index];
    const float bias = args.bias ? args.bias[entry.position % args.ratio * args.input_width + column] : 0.0f;
    if (args.gates) recent[args.input_width] = args.gates[index] + bias;
}

// A thread makes one value of one row, with a running softmax.
KERNEL(sparse_compress, SPARSE_THREADS, CompressArgs) {
    constexpr u32 AHEAD = 8;
    const RowEntry entry = args.cache.rows[block_x()];
    const u32 column = block_y() * SPARSE_THREADS + thread_index(), end = entry.position + 1;
    if (column >= args.width) return;
    float& out = args.out[(u64)block_x() * args.width + column];
    out = 0;
    if (end % args.ratio != 0) return;
    float peak = LOWEST, total = 0, sum = 0;
    NO_UNROLL for (u32 start = end - least(end, args.span); start < end; start += AHEAD) {
        float values[AHEAD], gates[AHEAD];
        UNROLL for (u32 p = 0; p < AHEAD; p++) {
            const u32 position = least(start + p, end - 1);
            const u32 first = position + args.ratio >= end ? args.input_width - args.width : 0;
            const float* recent = args.recent(entry, position) + first + column;
            values[p] = recent[0], gates[p] = args.gates ? recent[args.input_width] : 0.0f;
        }
        UNROLL for (u32 p = 0; p < AHEAD; p++) {
            if (start + p >= end) break;
            const float before = peak;
            peak = larger(peak, gates[p]);
            const float rescale = exponential(before - peak), share = exponential(gates[p] - peak);
            total = total * rescale + share, sum = sum * rescale + share * values[p];
        }
    }
    out = sum / total;
}

// Every array starts at the first row of a wave.
struct IndexArgs {
    Cache cache;
    // There may be no weights.
    const float *queries, *weights;
    float* scores;
    u32* out;
    u32 ratio, keep, stride, padding;

    DEVICE u32 finished(RowEntry entry) const { return (entry.position + 1) / ratio; }

    // Past the last head, and past the end of one, a query is zero.
    DEVICE float query(u32 row, u32 head, u32 dim) const {
        const bool is_real = head < cache.heads && dim < cache.head_dim;
        return is_real ? queries[((u64)row * cache.heads + head) * cache.head_dim + dim] : 0.0f;
    }

    DEVICE float weight(u32 row, u32 head) const {
        return weights && head < cache.heads ? weights[(u64)row * cache.heads + head] : 1.0f;
    }

    DEVICE const u8* plane(RowEntry entry, u32 group) const { return cache.plane(entry, (group + 1) * ratio - 1, 0); }
    DEVICE u32 slot(u32 group) const { return ((group + 1) * ratio - 1) % PAGE_TOKENS / ratio; }
};

// In both kinds of scoring, the blocks of a row take turns along its groups, `SPARSE_THREADS` at a time.

// In exact arithmetic, for any size. A thread takes one group.
template <u32 STORED> DEVICE void score_exactly(const IndexArgs& args) {
    constexpr u32 HEADS = 8;
    const u32 row = block_y();
    const RowEntry entry = args.cache.rows[row];
    const u32 finished = args.finished(entry), step = blocks_x() * SPARSE_THREADS;
    if (finished <= args.keep) return;
    for (u32 group = block_x() * SPARSE_THREADS + thread_index(); group < finished; group += step) {
        const u8* plane = args.plane(entry, group);
        float score = 0;
        NO_UNROLL for (u32 first = 0; first < args.cache.heads; first += HEADS) {
            float dots[HEADS] = {};
            NO_UNROLL for (u32 dim = 0; dim < args.cache.head_dim; dim += 8) {
                const KvChunk<STORED> key = KvChunk<STORED>::load(args.cache, plane, args.slot(group), dim);
                UNROLL for (u32 h = 0; h < HEADS; h++)
                    UNROLL for (u32 i = 0; i < 8; i++) dots[h] += args.query(row, first + h, dim + i) * key.at(i);
            }
            UNROLL for (u32 h = 0; h < HEADS; h++) score += args.weight(row, first + h) * at_least(dots[h], 0.0f);
        }
        args.scores[(u64)row * args.stride + group] = score;
    }
}

KERNEL(sparse_score_exact, SPARSE_THREADS, IndexArgs) {
    if (args.cache.format == KV_F32) score_exactly<KV_F32>(args);
    else if (args.cache.format == KV_F16) score_exactly<KV_F16>(args);
    else score_exactly<KV_Q8>(args);
}

constexpr u32 TILED_HEADS = 64, TILED_DIM = 128, RUNS = TILED_DIM / 32, KEY_TILES = WARP / 8;

// Lane `(g, t)` holds eight values of each run of 32, for one key of each tile of eight.
template <u32 STORED>
DEVICE void load_keys(const IndexArgs& args, RowEntry entry, u32 start, Quad<u32> (&keys)[KEY_TILES][RUNS]) {
    const u32 g = thread_index() % WARP / 4, t = thread_index() % 4;
    UNROLL for (u32 n = 0; n < KEY_TILES; n++) {
        const u32 group = least(start + 8 * n + g, args.finished(entry) - 1);
        const u8* plane = args.plane(entry, group);
        UNROLL for (u32 run = 0; run < RUNS; run++) {
            const u32 dim = 32 * run + 8 * t;
            KvChunk<STORED> x = {};
            if (dim < args.cache.padded_dim) x = KvChunk<STORED>::load(args.cache, plane, args.slot(group), dim);
            keys[n][run] = {{x.halves(0), x.halves(1), x.halves(2), x.halves(3)}};
        }
    }
}

// On tensor cores, for up to 64 heads of 128. The block shares the queries, and a warp holds 32 keys in its registers.
BOUNDED_KERNEL(sparse_score_tiled, SPARSE_THREADS, 3, IndexArgs) {
    // The padding spreads the heads over the banks.
    SHARED Quad<u32> queries[TILED_HEADS][TILED_DIM / 8 + 4];
    SHARED float weights[TILED_HEADS];
    const u32 row = block_y(), g = thread_index() % WARP / 4, t = thread_index() % 4;
    const RowEntry entry = args.cache.rows[row];
    const u32 finished = args.finished(entry), heads = (args.cache.heads + 15) / 16 * 16;
    if (finished <= most(args.keep, block_x() * SPARSE_THREADS)) return;
    for (u32 item = thread_index(); item < heads * TILED_DIM / 2; item += SPARSE_THREADS) {
        const u32 head = item / (TILED_DIM / 2), pair = item % (TILED_DIM / 2);
        const u32 halves = pack_halves(args.query(row, head, 2 * pair), args.query(row, head, 2 * pair + 1));
        queries[head][pair / 4].at[pair % 4] = halves;
    }
    if (thread_index() < heads) weights[thread_index()] = args.weight(row, thread_index());
    sync_block();

    const u32 first = block_x() * SPARSE_THREADS + thread_index() / WARP * WARP;
    NO_UNROLL for (u32 start = first; start < finished; start += blocks_x() * SPARSE_THREADS) {
        Quad<u32> keys[KEY_TILES][RUNS];
        if (args.cache.format == KV_F16) load_keys<KV_F16>(args, entry, start, keys);
        else load_keys<KV_Q8>(args, entry, start, keys);
        float scores[KEY_TILES][2] = {};
        NO_UNROLL for (u32 head = g; head < heads; head += 16) {
            float dots[KEY_TILES][4] = {};
            UNROLL for (u32 run = 0; run < RUNS; run++) {
                if (32 * run >= args.cache.padded_dim) break;
                const Quad<u32> low = queries[head][4 * run + t], high = queries[head + 8][4 * run + t];
                UNROLL for (u32 n = 0; n < KEY_TILES; n++)
                    UNROLL for (u32 i = 0; i < 4; i += 2) {
                        const auto pair = [&](const Quad<u32>& x) { return TwoWords{x.at[i], x.at[i + 1]}; };
                        mma_f16(dots[n], pair(low), pair(high), pair(keys[n][run]));
                    }
            }
            UNROLL for (u32 n = 0; n < KEY_TILES; n++)
                UNROLL for (u32 i = 0; i < 4; i++)
                    scores[n][i % 2] += weights[head + 8 * (i / 2)] * at_least(dots[n][i], 0.0f);
        }
        UNROLL for (u32 n = 0; n < KEY_TILES; n++)
            UNROLL for (u32 i = 0; i < 2; i++) {
                float score = scores[n][i];
                UNROLL for (u32 mask = 4; mask < WARP; mask *= 2) score += shuffle_xor(score, mask);
                const u32 group = start + 8 * n + 2 * t + i;
                if (g == 0 && group < finished) args.scores[(u64)row * args.stride + group] = score;
            }
    }
}

constexpr u32 CHOOSE_THREADS = 1024, DIGIT_BITS = 11, BINS = 1 << DIGIT_BITS, RANK_RUN = 8;

struct PrefixSum {
    u32 before, total;

    // Over the lanes of a warp.
    static DEVICE PrefixSum of_lanes(u32 own) {
        PrefixSum sums = {0, own};
        UNROLL for (u32 mask = 1; mask < WARP; mask *= 2) {
            const u32 other = shuffle_xor(sums.total, mask);
            sums.before += thread_index() & mask ? other : 0, sums.total += other;
        }
        return sums;
    }

    // Over the whole block.
    static DEVICE PrefixSum of(u32 own) {
        SHARED u32 totals[CHOOSE_THREADS / WARP];
        const u32 warp = thread_index() / WARP, lane = thread_index() % WARP;
        const PrefixSum lanes = of_lanes(own);
        sync_block();
        if (lane == 0) totals[warp] = lanes.total;
        sync_block();
        const PrefixSum warps = of_lanes(lane < block_threads() / WARP ? totals[lane] : 0);
        return {shuffle(warps.before, warp) + lanes.before, warps.total};
    }
};

// For a run of groups, integers that order as their scores do, NaN included. Those past the end mean nothing.
struct Ranks {
    u32 at[RANK_RUN];

    static DEVICE Ranks load(const float* scores, u32 first, u32 finished) {
        Ranks ranks;
        UNROLL for (u32 i = 0; i < RANK_RUN; i += 4) {
            const Quad<float> four = load_four<true>(scores, first + i, finished);
            UNROLL for (u32 j = 0; j < 4; j++) {
                const u32 bits = as_bits(four.at[j]);
                ranks.at[i + j] = bits >> 31 ? 0 - bits : 0x80000000 + bits;
            }
        }
        return ranks;
    }
};

// The leading digits of the least rank that is kept, and how many of the groups that start with them are kept.
struct Threshold {
    u32 digits, kept;

    // With the digit at `shift` too. The whole block calls this.
    DEVICE Threshold refined(const float* scores, u32 finished, u32 shift) const {
        SHARED u32 bins[BINS], found[2];
        const u32 threads = block_threads(), own_bins = BINS / threads, highest = BINS - 1 - thread_index() * own_bins;
        for (u32 bin = thread_index(); bin < BINS; bin += threads) bins[bin] = 0;
        sync_block();
        for (u32 first = RANK_RUN * thread_index(); first < finished; first += RANK_RUN * threads) {
            const Ranks ranks = Ranks::load(scores, first, finished);
            UNROLL for (u32 i = 0; i < RANK_RUN; i++) {
                const u32 leading = ranks.at[i] >> shift;
                if (first + i < finished && leading / BINS == digits) atomic_add(&bins[leading % BINS], 1);
            }
        }
        sync_block();
        u32 own = 0;
        for (u32 i = 0; i < own_bins; i++) own += bins[highest - i];
        u32 above = PrefixSum::of(own).before;
        for (u32 i = 0; i < own_bins; i++) {
            const u32 bin = highest - i;
            if (above < kept && kept <= above + bins[bin]) found[0] = digits * BINS + bin, found[1] = kept - above;
            above += bins[bin];
        }
        sync_block();
        return {found[0], found[1]};
    }
};

// A block, of a power of two of threads, chooses one row's groups. It finds the least rank that is kept, a digit at a
// time, and then lists in order the groups above it, with the earliest of those that equal it.
KERNEL(sparse_choose, CHOOSE_THREADS, IndexArgs) {
    const u32 finished = args.finished(args.cache.rows[block_x()]);
    const float* scores = args.scores + (u64)block_x() * args.stride;
    u32* out = args.out + (u64)block_x() * args.keep;
    if (finished <= args.keep) {
        for (u32 group = thread_index(); group < args.keep; group += block_threads()) out[group] = group;
        return;
    }
    Threshold threshold = {0, args.keep};
    for (u32 digit = 3; digit > 0; digit--) threshold = threshold.refined(scores, finished, (digit - 1) * DIGIT_BITS);

    // The two counts share a word while they are added up.
    u32 earlier_above = 0, earlier_equal = 0;
    NO_UNROLL for (u32 step = 0; step < finished; step += RANK_RUN * block_threads()) {
        const u32 first = step + RANK_RUN * thread_index();
        const Ranks ranks = Ranks::load(scores, first, finished);
        const auto is_above = [&](u32 i) { return first + i < finished && ranks.at[i] > threshold.digits; };
        const auto is_equal = [&](u32 i) { return first + i < finished && ranks.at[i] == threshold.digits; };
        u32 own = 0;
        UNROLL for (u32 i = 0; i < RANK_RUN; i++) own += is_above(i) + (is_equal(i) << 16);
        const PrefixSum sums = PrefixSum::of(own);
        u32 above = earlier_above + (sums.before & 0xffff), equal = earlier_equal + (sums.before >> 16);
        UNROLL for (u32 i = 0; i < RANK_RUN; i++) {
            const bool is_kept = is_above(i) || (is_equal(i) && equal < threshold.kept);
            if (is_kept) out[above + least(equal, threshold.kept)] = first + i;
            above += is_above(i), equal += is_equal(i);
        }
        earlier_above += sums.total & 0xffff, earlier_equal += sums.total >> 16;
    }
}
