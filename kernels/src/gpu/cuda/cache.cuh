// The KV cache. A plane holds a padded head for each position, and in Q8 each position's scales after those.
#pragma once
#include "basics.cuh"

constexpr u32 PAGE_TOKENS = 64, MAX_HEAD_DIM = 256;

enum KvFormat : u32 { KV_F32, KV_F16, KV_Q8 };

struct Cache {
    u8 *keys, *values;
    const RowEntry* rows;
    const u32* page_table;
    u32 format, plane_bytes, heads, kv_heads, head_dim, padded_dim;
    // How many positions a row sees; all ones if there is no limit.
    u32 window;
    float scale;

    DEVICE u64 plane(RowEntry row, u32 position, u32 kv_head) const {
        return ((u64)page_table[row.pages + position / PAGE_TOKENS] * kv_heads + kv_head) * plane_bytes;
    }

    DEVICE u32 scale_offset(u32 position, u32 dim) const {
        const u32 groups = (padded_dim + GROUP - 1) / GROUP;
        return PAGE_TOKENS * padded_dim + 4 * (position % PAGE_TOKENS * groups + dim / GROUP);
    }

    DEVICE u32 first_visible(u32 position) const { return position < window ? 0 : position + 1 - window; }
};

// Eight values of one head and position, as stored.
template <u32 STORED> struct Eight {
    u32 words[STORED == KV_F32 ? 8 : 4];

    static DEVICE Eight load(const Cache& cache, const u8* plane, u32 position, u32 dim) {
        const u32 index = position % PAGE_TOKENS * cache.padded_dim + dim;
        Eight out;
        if constexpr (STORED == KV_Q8) {
            const u64 bytes = *(const u64*)(plane + index);
            out = {{(u32)bytes, (u32)(bytes >> 32), *(const u32*)(plane + cache.scale_offset(position, dim)), 0}};
        } else {
            constexpr u32 QUADS = sizeof(Eight) / 16;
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

struct AttendArgs {
    Cache cache;
    const float* queries;
    float *partials, *out;
    // If given, `combine` rounds its result to eight bits too.
    Quantized* quantized;
    u32 rows, splits;
};
