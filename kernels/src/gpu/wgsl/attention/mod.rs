//! The WGSL launches of RoPE and of attention over the KV cache.

mod entries;

pub(super) use entries::{attend_latent, attend_sparse, compress, index, store};

use super::{
    cost::{FLOAT_OPS, WorkgroupCost},
    launch::{Launch, launch},
};
use crate::{
    KvFormat, KvShape, PAGE_TOKENS, Pairing, Phase,
    gpu::{Attend, KvCache, Rotate, RotateHeads, Slice, attention_splits},
};

const THREADS: usize = 128;
/// Positions that a thread scores at a time in prefill, as far as a page has them.
const PREFILL_LANE_KEYS: usize = 4;
/// Threads that join a head's splits: no fewer than there are splits.
const MERGE_THREADS: usize = attention_splits(Phase::Decode, 1);

/// Runs of eight values in a cached head.
fn chunks(stored: KvShape) -> usize {
    stored.padded_dim() / 8
}

/// The threads of a team, which has one for each chunk.
fn lanes(stored: KvShape) -> usize {
    chunks(stored).next_power_of_two().max(8)
}

/// The cost of a workgroup that scores cached keys for so many `queries`, and adds up their values.
fn attention_cost(stored: KvShape, queries: usize, most_keys: usize, splits: usize) -> WorkgroupCost {
    let ops = 2 * 2 * FLOAT_OPS * queries * stored.padded_dim();
    let bytes = 2 * stored.plane_bytes() / stored.slots();
    WorkgroupCost::per_key(ops, bytes, most_keys, splits)
}

fn stored(cache: &KvCache) -> KvShape {
    cache.shape.kv_shape(cache.format)
}

impl Launch {
    /// What `cache.wgsl` needs, and what both layouts do.
    fn caches(self, stored: KvShape, element: &str, [first, second, row_table, page_table]: [Slice; 4]) -> Launch {
        let bits = match stored.format {
            KvFormat::F32 => 32,
            KvFormat::F16 => 16,
            KvFormat::Q8 => 8,
        };
        self.file(include_str!("cache.wgsl"))
            .constant("KV_BITS", bits)
            .constant("HEAD_DIM", stored.head_dim)
            .constant("CHUNKS", chunks(stored))
            .constant("LANES", lanes(stored))
            .constant("PAGE_TOKENS", PAGE_TOKENS)
            .constant("PLANE_WORDS", stored.plane_bytes() / 4)
            .buffer("first_cache", element, first)
            .buffer("second_cache", element, second)
            .buffer("row_table", "RowEntry", row_table)
            .buffer("page_table", "u32", page_table)
            .number("kv_heads", stored.heads)
    }

    /// What `layout_heads.wgsl` needs.
    fn cache(self, cache: &KvCache, element: &str, row_table: Slice, page_table: Slice) -> Launch {
        self.file(include_str!("layout_heads.wgsl"))
            .caches(stored(cache), element, [cache.keys, cache.values, row_table, page_table])
            .constant("VALUE_CHUNKS", chunks(stored(cache).values()))
            .constant("VALUE_PLANE_WORDS", stored(cache).values().plane_bytes() / 4)
    }

    /// What `picked_rows.wgsl` needs, but for the row table.
    fn picks(self, picks: Option<Slice>) -> Launch {
        self.file(include_str!("picked_rows.wgsl")).optional_table("picks", picks)
    }

    /// What `rope.wgsl` needs.
    fn rope(self, rotary: usize, angles: Slice, pairing: Pairing) -> Launch {
        self.file(include_str!("rope.wgsl"))
            .constant("ROTARY", rotary)
            .buffer("angles", "f32", angles)
            .number("neighbours", usize::from(pairing == Pairing::Neighbours))
    }

    /// What `splits.wgsl` needs.
    fn splits(self, splits: &ContextSplits) -> Launch {
        self.file(include_str!("splits.wgsl"))
            .constant("STEP_KEYS", splits.step_keys)
            .constant("VALUE_DIM", splits.value_dim)
            .optional_weights("sinks", splits.sinks)
            .buffer("partials", "f32", splits.partials)
            .buffer("out", "f32", splits.out)
            .number("heads", splits.heads)
            .number("rows", splits.rows)
            .number("splits", splits.count())
    }

    /// What `visible_positions.wgsl` needs.
    fn visible_positions(self, attend: &Attend) -> Launch {
        let window = attend.cache.shape.window.unwrap_or(usize::MAX).min(u32::MAX as usize);
        self.file(include_str!("visible_positions.wgsl")).picks(attend.picks).number("window", window)
    }

    /// What every shader that attends needs, but for its cache.
    fn softmax(self, splits: &ContextSplits, scale: f32) -> Launch {
        self.file(include_str!("cache_read.wgsl"))
            .file(include_str!("softmax.wgsl"))
            .splits(splits)
            .float("scale", scale)
    }

    /// What `attention.wgsl` needs.
    fn attention(self, attend: &Attend, splits: &ContextSplits, lane_keys: usize) -> Launch {
        self.file(include_str!("attention.wgsl"))
            .cache(&attend.cache, "vec4u", attend.row_table, attend.page_table)
            .visible_positions(attend)
            .softmax(splits, attend.cache.shape.scale)
            .constant("LANE_KEYS", lane_keys)
            .buffer("queries", "f32", attend.queries)
    }
}

/// How each row's context is split between workgroups, as in flash decoding, and where their results go.
struct ContextSplits {
    phase: Phase,
    rows: usize,
    heads: usize,
    value_dim: usize,
    /// Keys that a block takes at a time in decode.
    step_keys: usize,
    /// No row sees more than this.
    most_keys: usize,
    sinks: Option<Slice>,
    partials: Slice,
    out: Slice,
}

impl ContextSplits {
    fn count(&self) -> usize {
        attention_splits(self.phase, self.rows).min(self.most_keys.div_ceil(self.step_keys))
    }

    /// Joins the splits, if there may be several. It still needs to be told what a row sees.
    fn merge(&self, row_table: Slice) -> Option<Launch> {
        let head_blocks = self.value_dim.div_ceil(MERGE_THREADS);
        (self.count() > 1).then(|| {
            launch!("attend_merge", MERGE_THREADS)
                .splits(self)
                .buffer("row_table", "RowEntry", row_table)
                .number("head_blocks", head_blocks)
                .blocks(self.rows * self.heads * head_blocks)
        })
    }
}

/// The entries that `pages` has room for.
fn capacity(pages: Slice, stored: KvShape) -> usize {
    pages.bytes / (stored.heads * stored.plane_bytes()) * stored.slots()
}

pub(super) fn rotate_heads(rotate: &RotateHeads) -> Launch {
    launch!("rotate_heads", THREADS)
        .rope(rotate.rotated_dims.len(), rotate.angles, rotate.pairing)
        .buffer("input", "f32", rotate.input)
        .buffer("out", "f32", rotate.out)
        .number("width", rotate.width)
        .number("head_dim", rotate.head_dim)
        .number("first", rotate.rotated_dims.start)
        .items(rotate.rows * rotate.width)
}

pub(super) fn rotate(rotate: &Rotate) -> Launch {
    let shape = &rotate.cache.shape;
    let row_teams = shape.heads + rotate.new_kv.map_or(0, |_| 2 * shape.kv_heads);
    let teams = rotate.rows * row_teams;
    // What is absent still needs its name bound, and is never touched.
    let [k, v] = rotate.new_kv.unwrap_or([rotate.q; 2]);
    let [query_norm, key_norm] = rotate.head_norms;
    launch!("rotate", THREADS)
        .cache(&rotate.cache, "u32", rotate.row_table, rotate.page_table)
        .file(include_str!("cache_write.wgsl"))
        .rope(rotate.rotary, rotate.angles, rotate.pairing)
        .picks(rotate.picks)
        .constant("VALUE_DIM", shape.value_dim)
        .optional_weights("query_norm", query_norm.map(|(weight, _)| weight))
        .optional_weights("key_norm", key_norm.map(|(weight, _)| weight))
        .float("query_eps", query_norm.map_or(0.0, |(_, eps)| eps))
        .float("key_eps", key_norm.map_or(0.0, |(_, eps)| eps))
        .buffer("q", "f32", rotate.q)
        .buffer("k", "f32", k)
        .buffer("v", "f32", v)
        .buffer("queries", "f32", rotate.queries)
        .number("heads", shape.heads)
        .number("row_teams", row_teams)
        .number("teams", teams)
        .blocks(teams.div_ceil(THREADS / lanes(stored(&rotate.cache))))
}

pub(super) fn attend(attend: &Attend) -> Vec<Launch> {
    let Attend { phase, rows, cache, sinks, partials, out, .. } = *attend;
    let (heads, value_dim, lanes) = (cache.shape.heads, cache.shape.value_dim, lanes(stored(&cache)));
    let most_keys = capacity(cache.keys, stored(&cache));
    let splits = ContextSplits { phase, rows, heads, value_dim, step_keys: THREADS, most_keys, sinks, partials, out };
    let most_seen = most_keys.min(cache.shape.window.unwrap_or(usize::MAX));
    if phase == Phase::Prefill {
        let block_rows = 4 * THREADS / lanes;
        let cost = attention_cost(stored(&cache), block_rows, most_seen, 1);
        let lane_keys = PREFILL_LANE_KEYS.min(PAGE_TOKENS / lanes);
        let prefill = launch!("attend_prefill", THREADS).attention(attend, &splits, lane_keys).cost(cost);
        return vec![prefill.blocks(rows.div_ceil(block_rows) * heads)];
    }
    let quads = cache.shape.kv_heads * (heads / cache.shape.kv_heads).div_ceil(4);
    let decode = launch!("attend_decode", THREADS)
        .attention(attend, &splits, 1)
        .cost(attention_cost(stored(&cache), 4, most_seen, splits.count()))
        .blocks(rows * quads * splits.count());
    [decode].into_iter().chain(splits.merge(attend.row_table).map(|merge| merge.visible_positions(attend))).collect()
}

pub(super) fn copy_page(pages: Slice, page_bytes: usize, from: u32, to: u32) -> Launch {
    launch!("copy_page", THREADS)
        .buffer("pages", "vec4u", pages)
        .number("from_page", from as usize)
        .number("to_page", to as usize)
        .items(page_bytes / 16)
}
