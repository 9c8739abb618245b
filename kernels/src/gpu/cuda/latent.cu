// Latent attention: all heads share one key for each position, and its first `rank` values are the value too.
//
// Contexts are split as in `attend_split.cuh`, whose `combine` joins the parts.
#include "cache.cuh"

constexpr u32 LATENT_THREADS = 128, LATENT_WARPS = LATENT_THREADS / WARP, MAX_RANK = 512, MAX_KEY = MAX_RANK + 64;

struct LatentArgs {
    Cache cache;
    const float *q, *q_rot, *latent, *k_rot, *angles;
    float *rotated, *partials, *out;
    u32 rank, rotary, neighbours, splits;

    // Value `dim` of a query, once `latent_cache` has run. Past its end it is zero.
    DEVICE float query(u64 unit, u32 dim) const {
        const float* from = dim < rank ? q + unit * rank + dim : rotated + unit * rotary + (dim - rank);
        return dim < cache.head_dim ? *from : 0.0f;
    }
};

// Caches a row's key, and rotates its queries. A thread takes one value, and the key has the first warps.
KERNEL(latent_cache, LATENT_THREADS, LatentArgs) {
    const Cache& cache = args.cache;
    const u32 row = block_x(), own = block_y() * LATENT_THREADS + thread_index();
    const u32 key_threads = (cache.padded_dim + WARP - 1) / WARP * WARP;
    const auto turned = [&](const float* head, u32 dim) {
        const Turn turn = Turn::of(dim, args.rotary, args.neighbours, args.angles + (u64)row * args.rotary);
        return head[dim] * turn.cosine + head[turn.partner] * turn.sine;
    };
    if (own < key_threads) {
        const RowEntry entry = cache.rows[row];
        float value = 0;
        if (own < args.rank) value = args.latent[(u64)row * args.rank + own];
        else if (own < cache.head_dim) value = turned(args.k_rot + (u64)row * args.rotary, own - args.rank);
        cache.store(cache.plane(entry, entry.position, 0), entry.position, own, value);
    } else if (const u32 head = (own - key_threads) / args.rotary; head < cache.heads) {
        const u64 start = ((u64)row * cache.heads + head) * args.rotary;
        const u32 dim = (own - key_threads) % args.rotary;
        args.rotated[start + dim] = turned(args.q_rot + start, dim);
    }
}

// A block's row, and its part of that row's context.
struct Part {
    RowEntry entry;
    u32 begin, end;

    static DEVICE Part of(const LatentArgs& args) {
        const RowEntry entry = args.cache.rows[block_z()];
        const u32 length = split_length(entry.position + 1, args.splits), begin = block_y() * length;
        return {entry, begin, least(begin + length, entry.position + 1)};
    }
};

// Where a block's sums for one head go: scaled to the output if the context is whole, or else to the partials.
struct Target {
    float* out;
    float factor;

    static DEVICE Target of(const LatentArgs& args, u64 unit, float peak, float total, bool is_first) {
        if (args.splits == 1) return {args.out + unit * args.rank, 1.0f / total};
        float* part = args.partials + (unit * args.splits + block_y()) * (args.rank + 2);
        if (is_first) part[args.rank] = peak, part[args.rank + 1] = total;
        return {part, 1.0f};
    }
};

// For a cache of floats, which tensor cores would round. A warp takes one head.
CROWDED_KERNEL(latent_exact, LATENT_THREADS, 4, LatentArgs) {
    constexpr u32 HELD = MAX_KEY / WARP, AHEAD = 2;
    const Cache& cache = args.cache;
    const u32 lane = thread_index() % WARP, head = block_x() * LATENT_WARPS + thread_index() / WARP;
    const u64 unit = (u64)block_z() * cache.heads + head;
    const Part part = Part::of(args);
    if (head >= cache.heads || part.begin >= part.end) return;
    float q[HELD], sums[MAX_RANK / WARP] = {}, peak = LOWEST, total = 0;
    UNROLL for (u32 i = 0; i < HELD; i++) q[i] = args.query(unit, lane + i * WARP);
    NO_UNROLL for (u32 start = part.begin; start < part.end; start += AHEAD) {
        const float* plane = (const float*)cache.plane(part.entry, start, 0);
        float keys[AHEAD][HELD];
        UNROLL for (u32 p = 0; p < AHEAD; p++) {
            const float* key = plane + least(start + p, part.end - 1) % PAGE_TOKENS * cache.padded_dim + lane;
            UNROLL for (u32 i = 0; i < HELD; i++) keys[p][i] = lane + i * WARP < cache.head_dim ? key[i * WARP] : 0.0f;
        }
        UNROLL for (u32 p = 0; p < AHEAD; p++) {
            if (start + p >= part.end) break;
            float dot = 0;
            UNROLL for (u32 i = 0; i < HELD; i++) dot += q[i] * keys[p][i];
            const float score = lanes_sum<WARP>(dot) * cache.scale, before = peak;
            peak = larger(peak, score);
            const float fade = exponential(before - peak), weight = exponential(score - peak);
            total = total * fade + weight;
            UNROLL for (u32 i = 0; i < MAX_RANK / WARP; i++) sums[i] = sums[i] * fade + weight * keys[p][i];
        }
    }
    const Target target = Target::of(args, unit, peak, total, lane == 0);
    UNROLL for (u32 i = 0; i < MAX_RANK / WARP; i++)
        if (lane + i * WARP < args.rank) target.out[lane + i * WARP] = sums[i] * target.factor;
}

constexpr u32 TILE_POSITIONS = 32, TILE_HEADS = 16;

// Keys as halves. The padding spreads them over the banks.
struct KeyTile {
    Quad<u32> keys[TILE_POSITIONS][MAX_KEY / 8 + 2];

    // The position behind a column of scores. This order too spreads the loads of values over the banks.
    static DEVICE u32 position(u32 column) { return column ^ (column >> 2 & 1); }
    DEVICE const u32* words(u32 column) const { return (const u32*)keys[position(column)]; }

    // Positions from `end` may hold anything, so they become zero.
    template <u32 STORED> DEVICE void load(const Cache& cache, const u8* plane, u32 start, u32 end) {
        constexpr u32 LANES = LATENT_THREADS / TILE_POSITIONS, AHEAD = 9;
        const u32 own = thread_index() / LANES;
        NO_UNROLL for (u32 first = thread_index() % LANES; 8 * first < cache.padded_dim; first += AHEAD * LANES) {
            Eight<STORED> stored[AHEAD] = {};
            UNROLL for (u32 i = 0; i < AHEAD; i++) {
                const u32 dim = 8 * (first + i * LANES);
                if (start + own < end && dim < cache.padded_dim)
                    stored[i] = Eight<STORED>::load(cache, plane, start + own, dim);
            }
            UNROLL for (u32 i = 0; i < AHEAD; i++) {
                const Eight<STORED>& x = stored[i];
                keys[own][first + i * LANES] = {{x.halves(0), x.halves(1), x.halves(2), x.halves(3)}};
            }
        }
    }
};

// On tensor cores, for both phases. A block takes 16 heads of one row, and 32 positions at a time.
// Its warps deal out runs of 16 values of the keys, and so must add up their scores.
CROWDED_KERNEL(latent_tiled, LATENT_THREADS, 2, LatentArgs) {
    constexpr u32 KEY_RUNS = MAX_KEY / 16 / LATENT_WARPS, VALUE_RUNS = MAX_RANK / 16 / LATENT_WARPS;
    constexpr u32 COLUMNS = TILE_POSITIONS / 8;
    SHARED KeyTile tile;
    SHARED Quad<float> shares[LATENT_WARPS][COLUMNS][WARP];
    const Cache& cache = args.cache;
    const u32 warp = thread_index() / WARP, lane = thread_index() % WARP, g = lane / 4, t = lane % 4;
    const Part part = Part::of(args);
    if (part.begin >= part.end) return;
    const auto head = [&](u32 r) { return block_x() * TILE_HEADS + g + 8 * r; };
    const auto unit = [&](u32 r) { return (u64)block_z() * cache.heads + least(head(r), cache.heads - 1); };
    const auto run_start = [&](u32 run) { return 16 * (warp + run * LATENT_WARPS); };

    TwoWords q[KEY_RUNS][2];
    UNROLL for (u32 run = 0; run < KEY_RUNS; run++)
        UNROLL for (u32 r = 0; r < 2; r++) {
            const auto at = [&](u32 i) { return args.query(unit(r), run_start(run) + 4 * t + i); };
            q[run][r] = {pack_halves(at(0), at(1)), pack_halves(at(2), at(3))};
        }

    // The even values of each run, and the odd ones.
    float sums[VALUE_RUNS][2][4] = {}, peaks[2] = {LOWEST, LOWEST}, totals[2] = {};
    NO_UNROLL for (u32 start = part.begin; start < part.end; start += TILE_POSITIONS) {
        const u8* plane = cache.plane(part.entry, start, 0);
        sync_block();
        if (cache.format == KV_F16) tile.load<KV_F16>(cache, plane, start, part.end);
        else tile.load<KV_Q8>(cache, plane, start, part.end);
        sync_block();

        Quad<float> scores[COLUMNS] = {};
        UNROLL for (u32 run = 0; run < KEY_RUNS; run++) {
            if (run_start(run) >= cache.padded_dim) break;
            UNROLL for (u32 n = 0; n < COLUMNS; n++) {
                const u64 four = ((const u64*)tile.words(8 * n + g))[run_start(run) / 4 + t];
                mma_f16(scores[n].at, q[run][0], q[run][1], {(u32)four, (u32)(four >> 32)});
            }
        }
        UNROLL for (u32 n = 0; n < COLUMNS; n++) shares[warp][n][lane] = scores[n];
        sync_block();
        UNROLL for (u32 n = 0; n < COLUMNS; n++) {
            Quad<float> sum = {};
            UNROLL for (u32 other = 0; other < LATENT_WARPS; other++)
                UNROLL for (u32 i = 0; i < 4; i++) sum.at[i] += shares[other][n][lane].at[i];
            UNROLL for (u32 i = 0; i < 4; i++) {
                const bool visible = start + KeyTile::position(8 * n + 2 * t + i % 2) < part.end;
                scores[n].at[i] = visible ? sum.at[i] * cache.scale : LOWEST;
            }
        }

        TwoWords weights[2][COLUMNS / 2];
        UNROLL for (u32 r = 0; r < 2; r++) {
            float peak = peaks[r];
            UNROLL for (u32 i = 0; i < 2 * COLUMNS; i++) peak = larger(peak, scores[i / 2].at[2 * r + i % 2]);
            peak = lanes_max<4>(peak);
            const float fade = exponential(peaks[r] - peak);
            peaks[r] = peak, totals[r] *= fade;
            UNROLL for (u32 i = 0; i < 4 * VALUE_RUNS; i++) sums[i / 4][i / 2 % 2][2 * r + i % 2] *= fade;
            UNROLL for (u32 n = 0; n < COLUMNS; n++) {
                const float low = exponential(scores[n].at[2 * r] - peak);
                const float high = exponential(scores[n].at[2 * r + 1] - peak);
                totals[r] += low + high;
                (n % 2 ? weights[r][n / 2].second : weights[r][n / 2].first) = pack_halves(low, high);
            }
        }
        UNROLL for (u32 run = 0; run < VALUE_RUNS; run++) {
            if (run_start(run) >= args.rank) break;
            UNROLL for (u32 half = 0; half < 2; half++) {
                u32 words[4];
                UNROLL for (u32 i = 0; i < 4; i++)
                    words[i] = tile.words(16 * half + 8 * (i / 2) + 2 * t + i % 2)[run_start(run) / 2 + g];
                UNROLL for (u32 odd = 0; odd < 2; odd++) {
                    const u32 picks = odd ? 0x7632 : 0x5410;
                    mma_f16(sums[run][odd], weights[0][half], weights[1][half],
                            {pick_bytes(words[0], words[1], picks), pick_bytes(words[2], words[3], picks)});
                }
            }
        }
    }

    UNROLL for (u32 r = 0; r < 2; r++) totals[r] = lanes_sum<4>(totals[r]);
    UNROLL for (u32 r = 0; r < 2; r++) {
        if (head(r) >= cache.heads) return;
        const Target target = Target::of(args, unit(r), peaks[r], totals[r], warp == 0 && t == 0);
        UNROLL for (u32 i = 0; i < 4 * VALUE_RUNS; i++) {
            const u32 dim = run_start(i / 4) + 4 * t + i % 4;
            if (dim < args.rank) target.out[dim] = sums[i / 4][i % 2][2 * r + i / 2 % 2] * target.factor;
        }
    }
}
