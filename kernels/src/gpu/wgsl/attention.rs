//! The launches that write and read the KV cache.

use super::launch::{Launch, launch};
use crate::{
    KvFormat, PAGE_TOKENS, Pairing, Phase,
    gpu::{Attend, KvCache, Rotate, Slice, attention_splits},
};

const THREADS: usize = 128;
/// Positions that a thread scores at a time in prefill, as far as a page has them.
const PREFILL_LANE_KEYS: usize = 4;
/// Threads that join a head's splits: no fewer than there are splits.
const MERGE_THREADS: usize = attention_splits(Phase::Decode, 1);

/// Runs of eight values in a cached head.
fn chunks(cache: &KvCache) -> usize {
    cache.shape.kv_shape(cache.format).padded_dim() / 8
}

/// The threads of a team, which has one for each chunk.
fn lanes(cache: &KvCache) -> usize {
    chunks(cache).next_power_of_two().max(8)
}

impl Launch {
    /// What `cache.wgsl` needs.
    fn cache(self, cache: &KvCache, element: &str, row_table: Slice, page_table: Slice) -> Launch {
        let bits = match cache.format {
            KvFormat::F32 => 32,
            KvFormat::F16 => 16,
            KvFormat::Q8 => 8,
        };
        self.file(include_str!("cache.wgsl"))
            .constant("KV_BITS", bits)
            .constant("HEAD_DIM", cache.shape.head_dim)
            .constant("CHUNKS", chunks(cache))
            .constant("LANES", lanes(cache))
            .constant("PAGE_TOKENS", PAGE_TOKENS)
            .constant("PLANE_WORDS", cache.shape.kv_shape(cache.format).plane_bytes() / 4)
            .buffer("keys", element, cache.keys)
            .buffer("values", element, cache.values)
            .buffer("row_table", "RowEntry", row_table)
            .buffer("page_table", "u32", page_table)
            .number("kv_heads", cache.shape.kv_heads)
    }

    /// What `context.wgsl` needs.
    fn context(self, attend: &Attend, splits: usize) -> Launch {
        let shape = &attend.cache.shape;
        self.file(include_str!("context.wgsl"))
            .constant("STEP_KEYS", THREADS)
            .buffer("partials", "f32", attend.partials)
            .buffer("out", "f32", attend.out)
            .number("heads", shape.heads)
            .number("window", shape.window.unwrap_or(usize::MAX).min(u32::MAX as usize))
            .number("splits", splits)
    }

    /// What `attention.wgsl` needs.
    fn attention(self, attend: &Attend, lane_keys: usize, splits: usize) -> Launch {
        self.file(include_str!("attention.wgsl"))
            .cache(&attend.cache, "vec4u", attend.row_table, attend.page_table)
            .context(attend, splits)
            .constant("LANE_KEYS", lane_keys)
            .buffer("queries", "f32", attend.queries)
            .number("rows", attend.rows)
            .float("scale", attend.cache.shape.scale)
    }
}

pub(super) fn rotate(rotate: &Rotate) -> Launch {
    let shape = &rotate.cache.shape;
    let teams = rotate.rows * (shape.heads + 2 * shape.kv_heads);
    let launch = launch!("rotate", THREADS)
        .cache(&rotate.cache, "u32", rotate.row_table, rotate.page_table)
        .flag("NORMS", rotate.head_norms.is_some())
        .buffer("q", "f32", rotate.q)
        .buffer("k", "f32", rotate.k)
        .buffer("v", "f32", rotate.v)
        .buffer("angles", "f32", rotate.angles)
        .buffer("queries", "f32", rotate.queries)
        .number("heads", shape.heads)
        .number("teams", teams)
        .number("neighbours", usize::from(rotate.pairing == Pairing::Neighbours))
        .blocks(teams.div_ceil(THREADS / lanes(&rotate.cache)));
    let [(query_norm, query_eps), (key_norm, key_eps)] = rotate.head_norms.unwrap_or([(rotate.angles, 0.0); 2]);
    let bind = if rotate.head_norms.is_some() { Launch::weights } else { Launch::buffer };
    let launch = bind(bind(launch, "query_norm", "f32", query_norm), "key_norm", "f32", key_norm);
    launch.float("query_eps", query_eps).float("key_eps", key_eps)
}

pub(super) fn attend(attend: &Attend) -> Vec<Launch> {
    let (shape, lanes) = (&attend.cache.shape, lanes(&attend.cache));
    if attend.phase == Phase::Prefill {
        let blocks = attend.rows.div_ceil(4 * THREADS / lanes) * shape.heads;
        let lane_keys = PREFILL_LANE_KEYS.min(PAGE_TOKENS / lanes);
        return vec![launch!("attend_prefill", THREADS).attention(attend, lane_keys, 1).blocks(blocks)];
    }
    // No context is longer than the cache, and no split shorter than a position for each thread.
    let plane_bytes = shape.kv_shape(attend.cache.format).plane_bytes();
    let capacity = attend.cache.keys.bytes / (shape.kv_heads * plane_bytes) * PAGE_TOKENS;
    let splits = attention_splits(attend.phase, attend.rows).min(capacity.div_ceil(THREADS));
    let quads = shape.kv_heads * (shape.heads / shape.kv_heads).div_ceil(4);
    let mut launches =
        vec![launch!("attend_decode", THREADS).attention(attend, 1, splits).blocks(attend.rows * quads * splits)];
    if splits > 1 {
        let head_blocks = shape.head_dim.div_ceil(MERGE_THREADS);
        launches.push(
            launch!("attend_merge", MERGE_THREADS)
                .context(attend, splits)
                .constant("HEAD_DIM", shape.head_dim)
                .buffer("row_table", "RowEntry", attend.row_table)
                .number("head_blocks", head_blocks)
                .blocks(attend.rows * shape.heads * head_blocks),
        );
    }
    launches
}

pub(super) fn copy_page(cache: &KvCache, from: u32, to: u32) -> Launch {
    launch!("copy_page", THREADS)
        .buffer("keys", "vec4u", cache.keys)
        .buffer("values", "vec4u", cache.values)
        .number("from_page", from as usize)
        .number("to_page", to as usize)
        .items(cache.shape.kv_heads * cache.shape.kv_shape(cache.format).plane_bytes() / 16)
}
