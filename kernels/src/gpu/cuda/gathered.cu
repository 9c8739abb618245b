// Attention over a list of cached entries, for latent and sparse attention. Many heads share each entry.
//
// Lists are split as contexts are in `attend_split.cuh`, whose `combine` joins the parts.
#include "cache.cuh"

constexpr u32 GATHERED_THREADS = 128, GATHERED_WARPS = GATHERED_THREADS / WARP, MAX_VALUE = 512, MAX_KEY = 576;

struct GatheredArgs {
    AttendArgs attend;
    // It has no keys unless a row sees compressed groups.
    Cache compressed;
    // The rest of each query, after the `query_dim` values that `attend` has.
    const float* rotated;
    // Without a choice, a row sees every finished group.
    const u32* chosen;
    // Query heads for each KV head. How many planes a value lies after its key: zero if it is the key's start.
    u32 query_dim, shared_heads, value_head, padding;

    // Past its end a query is zero.
    DEVICE float query(u64 unit, u32 dim) const {
        const u32 rest = attend.cache.head_dim - query_dim;
        if (dim >= attend.cache.head_dim) return 0.0f;
        return *(dim < query_dim ? attend.queries + unit * query_dim + dim : rotated + unit * rest + (dim - query_dim));
    }
};

// Where a key or a value lies.
struct EntryAddress {
    const u8* plane;
    u32 slot, slots;

    DEVICE EntryAddress value(const GatheredArgs& args) const {
        return {plane + (u64)args.value_head * args.attend.cache.plane_bytes, slot, slots};
    }

    template <u32 STORED> DEVICE KvChunk<STORED> load(Cache cache, u32 dim) const {
        cache.slots = slots;
        return KvChunk<STORED>::load(cache, plane, slot, dim);
    }
};

// A block's row, its part of that row's list, and its heads, which all read one KV head.
struct ListSplit {
    RowEntry entry;
    VisibleEntries list;
    u32 begin, end, kv_head, first_head, end_head;

    static DEVICE ListSplit of(const GatheredArgs& args, u32 block_heads) {
        const RowEntry entry = args.attend.cache.rows[block_z()];
        const VisibleEntries list = VisibleEntries::of(args.attend.cache, args.attend.groups, entry.position);
        const u32 length = split_length(list.count, args.attend.splits), begin = block_y() * length;
        const u32 blocks = (args.shared_heads + block_heads - 1) / block_heads, kv_head = block_x() / blocks;
        const u32 first_head = kv_head * args.shared_heads + block_x() % blocks * block_heads;
        return {entry, list, begin, least(begin + length, list.count), kv_head, first_head,
                (kv_head + 1) * args.shared_heads};
    }

    DEVICE EntryAddress key(const GatheredArgs& args, u32 index) const {
        const VisibleGroups& groups = args.attend.groups;
        u32 position = list.first_latest + index - list.from_groups;
        if (index < list.from_groups) {
            u32 group = index / groups.entries;
            if (args.chosen) group = least(args.chosen[(u64)block_z() * groups.keep + group], list.finished - 1);
            position = (group + 1) * groups.ratio - groups.entries + index % groups.entries;
            if (const Cache& from = args.compressed; from.keys)
                return {from.plane(entry, position, kv_head), position % PAGE_TOKENS / groups.ratio, from.slots};
        }
        return {args.attend.cache.plane(entry, position, kv_head), position % PAGE_TOKENS, PAGE_TOKENS};
    }
};

// A sink is the first score of the first part.
DEVICE bool has_sink(const AttendArgs& args) { return args.sinks && block_y() == 0; }
DEVICE float first_peak(const AttendArgs& args, u32 head) {
    return has_sink(args) ? larger(args.sinks[head], LOWEST) : LOWEST;
}

// Where a block's sums for one head go: scaled to the output if the list is whole, or else to the partials.
struct SplitOutput {
    float* out;
    float factor;

    static DEVICE SplitOutput of(const AttendArgs& args, u64 unit, float peak, float total, bool is_first) {
        const u32 dim = args.cache.value_dim;
        if (args.splits == 1) return {args.out + unit * dim, 1.0f / total};
        float* part = args.partials + (unit * args.splits + block_y()) * (dim + 2);
        if (is_first) part[dim] = peak, part[dim + 1] = total;
        return {part, 1.0f};
    }
};

// For a cache of floats, which tensor cores would round. A warp takes one head.
BOUNDED_KERNEL(gathered_exact, GATHERED_THREADS, 3, GatheredArgs) {
    constexpr u32 HELD = MAX_KEY / WARP, AHEAD = 2;
    const Cache& cache = args.attend.cache;
    const ListSplit part = ListSplit::of(args, GATHERED_WARPS);
    const u32 lane = thread_index() % WARP, head = part.first_head + thread_index() / WARP;
    const u64 unit = (u64)block_z() * cache.heads + head;
    if (head >= part.end_head || part.begin >= part.end) return;
    const auto load = [&](EntryAddress place, float(&to)[HELD]) {
        const float* from = (const float*)place.plane + place.slot * cache.padded_dim + lane;
        UNROLL for (u32 i = 0; i < HELD; i++) to[i] = lane + i * WARP < cache.head_dim ? from[i * WARP] : 0.0f;
    };
    float q[HELD], sums[MAX_VALUE / WARP] = {}, peak = first_peak(args.attend, head), total = has_sink(args.attend);
    UNROLL for (u32 i = 0; i < HELD; i++) q[i] = args.query(unit, lane + i * WARP);
    NO_UNROLL for (u32 start = part.begin; start < part.end; start += AHEAD) {
        EntryAddress places[AHEAD];
        float held[AHEAD][HELD];
        UNROLL for (u32 p = 0; p < AHEAD; p++) places[p] = part.key(args, least(start + p, part.end - 1));
        UNROLL for (u32 p = 0; p < AHEAD; p++) load(places[p], held[p]);
        UNROLL for (u32 p = 0; p < AHEAD; p++) {
            if (start + p >= part.end) break;
            float dot = 0;
            UNROLL for (u32 i = 0; i < HELD; i++) dot += q[i] * held[p][i];
            if (args.value_head) load(places[p].value(args), held[p]);
            const float score = lanes_sum<WARP>(dot) * cache.scale, before = peak;
            peak = larger(peak, score);
            const float rescale = exponential(before - peak), weight = exponential(score - peak);
            total = total * rescale + weight;
            UNROLL for (u32 i = 0; i < MAX_VALUE / WARP; i++) sums[i] = sums[i] * rescale + weight * held[p][i];
        }
    }
    const SplitOutput target = SplitOutput::of(args.attend, unit, peak, total, lane == 0);
    UNROLL for (u32 i = 0; i < MAX_VALUE / WARP; i++)
        if (lane + i * WARP < cache.value_dim) target.out[lane + i * WARP] = sums[i] * target.factor;
}

constexpr u32 TILE_ENTRIES = 32, TILE_HEADS = 16;

// Keys, or values, as halves. The padding spreads them over the banks.
struct KeyTile {
    Quad<u32> keys[TILE_ENTRIES][MAX_KEY / 8 + 2];

    // The entry behind a column of scores. This order too spreads the loads of values over the banks.
    static DEVICE u32 entry(u32 column) { return column ^ (column >> 2 & 1); }
    DEVICE const u32* words(u32 column) const { return (const u32*)keys[entry(column)]; }

    static constexpr u32 LANES = GATHERED_THREADS / TILE_ENTRIES;

    // Each run of `LANES` threads brings one entry. One that is not in the list becomes zero.
    DEVICE void load(const Cache& cache, EntryAddress place, bool is_listed) {
        if (cache.format == KV_F16) load_as<KV_F16>(cache, place, is_listed);
        else load_as<KV_Q8>(cache, place, is_listed);
    }

    template <u32 STORED> DEVICE void load_as(const Cache& cache, EntryAddress place, bool is_listed) {
        constexpr u32 AHEAD = 9;
        const u32 own = thread_index() / LANES;
        NO_UNROLL for (u32 first = thread_index() % LANES; 8 * first < cache.padded_dim; first += AHEAD * LANES) {
            KvChunk<STORED> stored[AHEAD] = {};
            UNROLL for (u32 i = 0; i < AHEAD; i++) {
                const u32 dim = 8 * (first + i * LANES);
                if (is_listed && dim < cache.padded_dim) stored[i] = place.load<STORED>(cache, dim);
            }
            UNROLL for (u32 i = 0; i < AHEAD; i++) {
                const KvChunk<STORED>& x = stored[i];
                keys[own][first + i * LANES] = {{x.halves(0), x.halves(1), x.halves(2), x.halves(3)}};
            }
        }
    }
};

// On tensor cores, for both phases. A block takes 16 heads of one row, and 32 entries at a time.
// Its warps each take some runs of 16 values of the keys, and so must add up their scores.
BOUNDED_KERNEL(gathered_tiled, GATHERED_THREADS, 2, GatheredArgs) {
    constexpr u32 KEY_RUNS = MAX_KEY / 16 / GATHERED_WARPS, VALUE_RUNS = MAX_VALUE / 16 / GATHERED_WARPS;
    constexpr u32 COLUMNS = TILE_ENTRIES / 8;
    SHARED KeyTile tile;
    SHARED Quad<float> shares[GATHERED_WARPS][COLUMNS][WARP];
    const Cache& cache = args.attend.cache;
    const u32 warp = thread_index() / WARP, lane = thread_index() % WARP, g = lane / 4, t = lane % 4;
    const ListSplit part = ListSplit::of(args, TILE_HEADS);
    if (part.begin >= part.end) return;
    const auto head = [&](u32 r) { return part.first_head + g + 8 * r; };
    const auto real_head = [&](u32 r) { return least(head(r), part.end_head - 1); };
    const auto unit = [&](u32 r) { return (u64)block_z() * cache.heads + real_head(r); };
    const auto run_start = [&](u32 run) { return 16 * (warp + run * GATHERED_WARPS); };

    TwoWords q[KEY_RUNS][2];
    UNROLL for (u32 run = 0; run < KEY_RUNS; run++)
        UNROLL for (u32 r = 0; r < 2; r++) {
            const auto at = [&](u32 i) { return args.query(unit(r), run_start(run) + 4 * t + i); };
            q[run][r] = {pack_halves(at(0), at(1)), pack_halves(at(2), at(3))};
        }

    // The even values of each run, and the odd ones.
    float sums[VALUE_RUNS][2][4] = {}, peaks[2], totals[2];
    UNROLL for (u32 r = 0; r < 2; r++) {
        peaks[r] = first_peak(args.attend, real_head(r));
        totals[r] = has_sink(args.attend) && t == 0;
    }
    const u32 own = thread_index() / KeyTile::LANES;
    EntryAddress next = part.key(args, least(part.begin + own, part.end - 1));
    NO_UNROLL for (u32 start = part.begin; start < part.end; start += TILE_ENTRIES) {
        // Finding an entry takes two loads in a row, so it is done a step ahead.
        const EntryAddress place = next;
        next = part.key(args, least(start + TILE_ENTRIES + own, part.end - 1));
        sync_block();
        tile.load(cache, place, start + own < part.end);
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
        if (args.value_head) {
            tile.load(cache, place.value(args), start + own < part.end);
            sync_block();
        }
        UNROLL for (u32 n = 0; n < COLUMNS; n++) {
            Quad<float> sum = {};
            UNROLL for (u32 other = 0; other < GATHERED_WARPS; other++)
                UNROLL for (u32 i = 0; i < 4; i++) sum.at[i] += shares[other][n][lane].at[i];
            UNROLL for (u32 i = 0; i < 4; i++) {
                const bool visible = start + KeyTile::entry(8 * n + 2 * t + i % 2) < part.end;
                scores[n].at[i] = visible ? sum.at[i] * cache.scale : LOWEST;
            }
        }

        TwoWords weights[2][COLUMNS / 2];
        UNROLL for (u32 r = 0; r < 2; r++) {
            float peak = peaks[r];
            UNROLL for (u32 i = 0; i < 2 * COLUMNS; i++) peak = larger(peak, scores[i / 2].at[2 * r + i % 2]);
            peak = lanes_max<4>(peak);
            const float rescale = exponential(peaks[r] - peak);
            peaks[r] = peak, totals[r] *= rescale;
            UNROLL for (u32 i = 0; i < 4 * VALUE_RUNS; i++) sums[i / 4][i / 2 % 2][2 * r + i % 2] *= rescale;
            UNROLL for (u32 n = 0; n < COLUMNS; n++) {
                const float low = exponential(scores[n].at[2 * r] - peak);
                const float high = exponential(scores[n].at[2 * r + 1] - peak);
                totals[r] += low + high;
                (n % 2 ? weights[r][n / 2].second : weights[r][n / 2].first) = pack_halves(low, high);
            }
        }
        UNROLL for (u32 run = 0; run < VALUE_RUNS; run++) {
            if (run_start(run) >= cache.value_dim) break;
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
        if (head(r) >= part.end_head) return;
        const SplitOutput target = SplitOutput::of(args.attend, unit(r), peaks[r], totals[r], warp == 0 && t == 0);
        UNROLL for (u32 i = 0; i < 4 * VALUE_RUNS; i++) {
            const u32 dim = run_start(i / 4) + 4 * t + i % 4;
            if (dim < cache.value_dim) target.out[dim] = sums[i / 4][i % 2][2 * r + i / 2 % 2] * target.factor;
        }
    }
}
