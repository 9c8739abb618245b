// The paged KV cache. A plane (one head's part of a page) holds a padded head for each entry, and in Q8 their scales
// after those.
//
// Where several positions share an entry, its slot stands for its position within a plane.
#pragma once
#include "basics.cuh"

constexpr u32 PAGE_TOKENS = 64;
constexpr u16 HALF_NAN = 0x7e00;

enum KvFormat : u32 { KV_F32, KV_F16, KV_Q8 };

struct Cache {
    u8 *keys, *values;
    const RowEntry* rows;
    // If given, a launch takes only these of the batch's rows.
    const u32* picks;
    const u32* page_table;
    u32 format, heads, kv_heads, head_dim, padded_dim, plane_bytes;
    u32 value_dim, padded_value_dim, value_plane_bytes;
    // How many positions a row sees; all ones if there is no limit.
    u32 window;
    float scale;
    // Entries in a page.
    u32 slots;

    // The values, as if they were the keys of a cache.
    DEVICE Cache of_values() const {
        Cache other = *this;
        other.keys = values, other.plane_bytes = value_plane_bytes;
        other.head_dim = value_dim, other.padded_dim = padded_value_dim;
        return other;
    }

    DEVICE u32 batch_row(u32 row) const { return picks ? picks[row] : row; }
    DEVICE RowEntry entry(u32 row) const { return rows[batch_row(row)]; }

    DEVICE u8* plane(RowEntry row, u32 position, u32 kv_head) const {
        return keys + ((u64)page_table[row.pages + position / PAGE_TOKENS] * kv_heads + kv_head) * plane_bytes;
    }

    DEVICE u32 scale_offset(u32 position, u32 dim) const {
        const u32 groups = (padded_dim + GROUP - 1) / GROUP;
        return slots * padded_dim + 4 * (position % PAGE_TOKENS * groups + dim / GROUP);
    }

    // A warp stores 32 neighbouring values of a head, from a multiple of 32.
    DEVICE void store(u8* plane, u32 position, u32 dim, float value) const {
        const u32 index = position % PAGE_TOKENS * padded_dim + dim;
        if (format == KV_Q8) {
            const float step = lanes_peak<WARP>(value) / 127.0f;
            if (dim < padded_dim) plane[index] = (u8)(step > 0 ? round_to_int(value / step) : 0);
            if (dim % WARP == 0) *(float*)(plane + scale_offset(position, dim)) = step;
        } else if (dim < padded_dim) {
            // NaN reaches the logits, where an infinite key might only lose its weight.
            if (format == KV_F16) ((u16*)plane)[index] = magnitude(value) > 65504.0f ? HALF_NAN : float_to_half(value);
            else ((float*)plane)[index] = value;
        }
    }

    DEVICE u32 first_visible(u32 position) const { return position < window ? 0 : position + 1 - window; }
};

// Eight values of one head and position, as stored.
template <u32 STORED> struct KvChunk {
    u32 words[STORED == KV_F32 ? 8 : 4];

    static DEVICE KvChunk load(const Cache& cache, const u8* plane, u32 position, u32 dim) {
        const u32 index = position % PAGE_TOKENS * cache.padded_dim + dim;
        KvChunk out;
        if constexpr (STORED == KV_Q8) {
            const u64 bytes = *(const u64*)(plane + index);
            out = {{(u32)bytes, (u32)(bytes >> 32), *(const u32*)(plane + cache.scale_offset(position, dim)), 0}};
        } else {
            constexpr u32 QUADS = sizeof(KvChunk) / 16;
            UNROLL for (u32 i = 0; i < QUADS; i++) {
                const Quad<u32> quad = ((const Quad<u32>*)plane)[index / 8 * QUADS + i];
                UNROLL for (u32 j = 0; j < 4; j++) out.words[4 * i + j] = quad.at[j];
            }
        }
        return out;
    }

    DEVICE float at(u32 i) const {
        if constexpr (STORED == KV_F32) return as_float(words[i]);
        else if constexpr (STORED == KV_F16) return half_to_float(words[i / 2] >> 16 * (i % 2));
        else return as_float(words[2]) * signed_byte(words[i / 4], i % 4);
    }

    // Values `2 * i` and `2 * i + 1`.
    DEVICE u32 halves(u32 i) const { return STORED == KV_F16 ? words[i] : pack_halves(at(2 * i), at(2 * i + 1)); }
};

// The positions in each part of a context. Short contexts leave the later parts empty.
DEVICE u32 split_length(u32 visible, u32 splits) { return ((visible + splits - 1) / splits + 31) / 32 * 32; }

// RoPE for one value of a head: it is multiplied by a cosine, and its `partner` by a sine.
struct RopePair {
    u32 partner;
    float cosine, sine;

    static DEVICE RopePair of(u32 own, u32 rotary, bool neighbours, const float* angles) {
        const u32 pairs = rotary / 2, inside = least(own, rotary - 1);
        const bool is_second = neighbours ? inside % 2 : inside >= pairs, rotates = own < rotary;
        const u32 partner = neighbours ? inside ^ 1 : is_second ? inside - pairs : inside + pairs;
        const u32 pair = neighbours ? inside / 2 : least(inside, partner);
        const float cosine = angles[pair], sine = angles[pairs + pair];
        return {partner, rotates ? cosine : 1.0f, !rotates ? 0.0f : is_second ? sine : -sine};
    }
};

// The most groups of `ratio` positions that a row sees, and the entries that each gives: zero if it sees none.
struct VisibleGroups {
    u32 ratio, keep, entries, padding;
};

// What a row sees: so many entries that come from groups, and then the positions from `first_latest`.
struct VisibleEntries {
    u32 finished, from_groups, first_latest, count;

    // A window of zero stands for the unfinished group.
    static DEVICE VisibleEntries of(const Cache& cache, const VisibleGroups& groups, u32 position) {
        const u32 finished = groups.entries ? (position + 1) / groups.ratio : 0;
        const u32 from_groups = least(finished, groups.keep) * groups.entries;
        const u32 first_latest = cache.window ? cache.first_visible(position) : finished * groups.ratio;
        return {finished, from_groups, first_latest, from_groups + position + 1 - first_latest};
    }
};

struct AttendArgs {
    Cache cache;
    VisibleGroups groups;
    // There may be no sinks.
    const float *queries, *sinks;
    float *partials, *out;
    // If given, `combine` rounds its result to eight bits too.
    Quantized* quantized;
    u32 rows, splits;
};
