// Attention in decode, in f32. As in flash decoding, contexts are split between blocks, and `combine` merges the parts.
//
// A block takes four query heads of one KV head. A team of lanes takes a position, and each lane a chunk of eight
// values. A team is a warp at most, so in the largest heads each lane takes two chunks.
#pragma once
#include "cache.cuh"

constexpr u32 SPLIT_THREADS = 128, SPLIT_HEADS = 4;

// What each team of a block has summed.
template <u32 TEAMS, u32 DIM> struct TeamSums {
    Quad<float> values[SPLIT_HEADS][TEAMS * DIM / 4];
    float peaks[SPLIT_HEADS][TEAMS], totals[SPLIT_HEADS][TEAMS];
};

// For heads of up to `DIM` values.
template <u32 STORED, u32 DIM> DEVICE void attend_part(const AttendArgs& args) {
    constexpr u32 CHUNKS = DIM > 8 * WARP ? 2 : 1, HELD = 8 * CHUNKS, LANES = DIM / HELD;
    constexpr u32 TEAMS = SPLIT_THREADS / LANES, AHEAD = 4 / CHUNKS;
    SHARED TeamSums<TEAMS, DIM> shared;
    const Cache &cache = args.cache, value_cache = cache.of_values();
    const u32 row = block_z(), split = block_y(), shared_heads = cache.heads / cache.kv_heads;
    const u32 blocks_per_kv = (shared_heads + SPLIT_HEADS - 1) / SPLIT_HEADS, kv_head = block_x() / blocks_per_kv;
    const u32 first_head = kv_head * shared_heads + block_x() % blocks_per_kv * SPLIT_HEADS;
    const u32 heads = least(SPLIT_HEADS, (kv_head + 1) * shared_heads - first_head);
    const u32 team = thread_index() / LANES, lane = thread_index() % LANES;
    // The place in a head of this lane's value number `i`.
    const auto dim = [&](u32 i) { return 8 * (lane + i / 8 * LANES) + i % 8; };

    // A head's length is even, so its values can be loaded in pairs.
    float q[SPLIT_HEADS][HELD];
    UNROLL for (u32 h = 0; h < SPLIT_HEADS; h++)
        UNROLL for (u32 i = 0; i < HELD; i += 2) {
            const float* from =
                args.queries + ((u64)row * cache.heads + first_head + least(h, heads - 1)) * cache.head_dim;
            const u64 pair = dim(i) < cache.head_dim ? *(const u64*)(from + dim(i)) : 0;
            q[h][i] = as_float(pair), q[h][i + 1] = as_float(pair >> 32);
        }
    const RowEntry entry = cache.entry(row);
    const u32 first = cache.first_visible(entry.position), last = entry.position + entry.ahead;
    const u32 length = split_length(last + 1 - first, args.splits);
    const u32 begin = first + split * length, end = least(begin + length, last + 1);
    if (begin >= end) return;

    float sums[SPLIT_HEADS][HELD] = {}, totals[SPLIT_HEADS], peaks[SPLIT_HEADS];
    // A sink is the first score of the first team.
    const bool has_sink = args.sinks && split == 0 && team == 0;
    UNROLL for (u32 h = 0; h < SPLIT_HEADS; h++) {
        peaks[h] = has_sink ? larger(args.sinks[first_head + least(h, heads - 1)], LOWEST) : LOWEST;
        totals[h] = has_sink;
    }
    NO_UNROLL for (u32 start = begin; start < end; start += AHEAD * TEAMS) {
        KvChunk<STORED> keys[AHEAD][CHUNKS], values[AHEAD][CHUNKS];
        UNROLL for (u32 p = 0; p < AHEAD; p++) {
            // Lanes past either end read something real, which then counts for nothing.
            const u32 position = least(start + p * TEAMS + team, end - 1);
            const auto load = [&](const Cache& from, u32 chunk) {
                const u32 stored = least(dim(8 * chunk), from.padded_dim - 8);
                return KvChunk<STORED>::load(from, from.plane(entry, position, kv_head), position, stored);
            };
            UNROLL for (u32 chunk = 0; chunk < CHUNKS; chunk++)
                keys[p][chunk] = load(cache, chunk), values[p][chunk] = load(value_cache, chunk);
        }
        UNROLL for (u32 h = 0; h < SPLIT_HEADS; h++) {
            float scores[AHEAD], peak = peaks[h];
            UNROLL for (u32 p = 0; p < AHEAD; p++) {
                float dot = 0;
                UNROLL for (u32 i = 0; i < HELD; i++) dot += q[h][i] * keys[p][i / 8].at(i % 8);
                scores[p] = lanes_sum<LANES>(dot) * cache.scale;
                peak = larger(peak, scores[p]);
            }
            const float rescale = exponential(peaks[h] - peak);
            peaks[h] = peak, totals[h] *= rescale;
            UNROLL for (u32 i = 0; i < HELD; i++) sums[h][i] *= rescale;
            UNROLL for (u32 p = 0; p < AHEAD; p++) {
                const float weight = start + p * TEAMS + team < end ? exponential(scores[p] - peak) : 0.0f;
                totals[h] += weight;
                UNROLL for (u32 i = 0; i < HELD; i++) sums[h][i] += weight * values[p][i / 8].at(i % 8);
            }
        }
    }

    UNROLL for (u32 h = 0; h < SPLIT_HEADS; h++) {
        UNROLL for (u32 i = 0; i < HELD; i++) shared.values[h][(team * DIM + dim(i)) / 4].at[i % 4] = sums[h][i];
        if (lane == 0) shared.peaks[h][team] = peaks[h], shared.totals[h][team] = totals[h];
    }
    sync_block();
    const u32 h = thread_index() / WARP;
    if (h >= heads) return;
    float peak = LOWEST, total = 0, rescales[TEAMS];
    UNROLL for (u32 other = 0; other < TEAMS; other++) peak = larger(peak, shared.peaks[h][other]);
    UNROLL for (u32 other = 0; other < TEAMS; other++) {
        rescales[other] = exponential(shared.peaks[h][other] - peak);
        total += rescales[other] * shared.totals[h][other];
    }
    const u64 unit = (u64)row * cache.heads + first_head + h;
    float* out = args.splits == 1 ? args.out + unit * cache.value_dim
                                  : args.partials + (unit * args.splits + split) * (cache.value_dim + 2);
    for (u32 own = thread_index() % WARP; own < cache.value_dim; own += WARP) {
        float sum = 0;
        UNROLL for (u32 other = 0; other < TEAMS; other++) {
            sum += rescales[other] * ((const float*)shared.values[h])[DIM * other + own];
        }
        out[own] = args.splits == 1 ? sum / total : sum;
    }
    if (args.splits > 1 && thread_index() % WARP == 0) out[cache.value_dim] = peak, out[cache.value_dim + 1] = total;
}

// The largest heads need more registers than a thread of three blocks may have.
#define ATTEND_SPLIT(name, format, dim) \
    BOUNDED_KERNEL(name, SPLIT_THREADS, dim > 256 ? 2 : 3, AttendArgs) { attend_part<format, dim>(args); }

ATTEND_SPLIT(attend_split_f32_64, KV_F32, 64)
ATTEND_SPLIT(attend_split_f32_128, KV_F32, 128)
ATTEND_SPLIT(attend_split_f32_256, KV_F32, 256)
ATTEND_SPLIT(attend_split_f32_512, KV_F32, 512)
ATTEND_SPLIT(attend_split_f16_64, KV_F16, 64)
ATTEND_SPLIT(attend_split_f16_128, KV_F16, 128)
ATTEND_SPLIT(attend_split_f16_256, KV_F16, 256)
ATTEND_SPLIT(attend_split_f16_512, KV_F16, 512)
ATTEND_SPLIT(attend_split_q8_64, KV_Q8, 64)
ATTEND_SPLIT(attend_split_q8_128, KV_Q8, 128)
ATTEND_SPLIT(attend_split_q8_256, KV_Q8, 256)
ATTEND_SPLIT(attend_split_q8_512, KV_Q8, 512)

constexpr u32 COMBINE_THREADS = 256, MAX_SPLITS = 64;

// A block takes 32 values of one head, and each of its warps an eighth of the parts.
KERNEL(combine, COMBINE_THREADS, AttendArgs) {
    constexpr u32 WARPS = COMBINE_THREADS / WARP, HELD = MAX_SPLITS / WARPS;
    SHARED float sums[WARPS][WARP], peaks[WARPS], totals[WARPS];
    const Cache& cache = args.cache;
    const u32 lane = thread_index() % WARP, warp = thread_index() / WARP, dim = cache.value_dim;
    const u32 visible = VisibleEntries::of(cache, args.groups, cache.entry(block_z()).position).count;
    const u32 length = split_length(visible, args.splits);
    const u64 unit = (u64)block_z() * cache.heads + block_y();

    float values[HELD] = {}, part_peaks[HELD], part_totals[HELD] = {}, peak = LOWEST, sum = 0, total = 0;
    UNROLL for (u32 i = 0; i < HELD; i++) {
        const u32 split = warp + i * WARPS;
        const float* part = args.partials + (unit * args.splits + split) * (dim + 2);
        part_peaks[i] = LOWEST;
        if (split * length < visible) {
            values[i] = part[least(block_x() * WARP + lane, dim - 1)], part_peaks[i] = part[dim],
            part_totals[i] = part[dim + 1];
        }
    }
    UNROLL for (u32 i = 0; i < HELD; i++) peak = larger(peak, part_peaks[i]);
    UNROLL for (u32 i = 0; i < HELD; i++) {
        const float rescale = exponential(part_peaks[i] - peak);
        sum += rescale * values[i], total += rescale * part_totals[i];
    }
    sums[warp][lane] = sum;
    if (lane == 0) peaks[warp] = peak, totals[warp] = total;
    sync_block();
    if (warp > 0) return;

    Quad<float> four = {};
    total = 0;
    UNROLL for (u32 other = 0; other < WARPS; other++) peak = larger(peak, peaks[other]);
    UNROLL for (u32 other = 0; other < WARPS; other++) {
        const float rescale = exponential(peaks[other] - peak);
        total += rescale * totals[other];
        UNROLL for (u32 i = 0; i < 4; i++) four.at[i] += rescale * sums[other][4 * (lane % 8) + i];
    }
    UNROLL for (u32 i = 0; i < 4; i++) four.at[i] /= total;
    const u32 column = lane < 8 ? block_x() * WARP + 4 * lane : dim + 3 & ~3;
    store_four(args.out + unit * dim, column, dim, four);
    if (args.quantized) store_quantized(args.quantized + unit * dim / GROUP, column, dim, four);
}
