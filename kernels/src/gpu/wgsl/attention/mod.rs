//! The launches that write and read the KV cache.

use super::launch::{Launch, launch};
use crate::{
    Attention, KvFormat, PAGE_TOKENS, Pairing, Phase,
    gpu::{Attend, AttendLatent, KvCache, Rotate, Slice, attention_splits},
};

const THREADS: usize = 128;
/// Positions that a thread scores at a time in prefill, as far as a page has them.
const PREFILL_LANE_KEYS: usize = 4;
/// Heads that share each load of a latent cache. Their queries take 18 KiB of a workgroup's memory.
const LATENT_HEADS: usize = 8;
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
        let stored = cache.shape.kv_shape(cache.format);
        self.file(include_str!("cache.wgsl"))
            .constant("KV_BITS", bits)
            .constant("HEAD_DIM", cache.shape.head_dim)
            .constant("CHUNKS", chunks(cache))
            .constant("LANES", lanes(cache))
            .constant("PAGE_TOKENS", PAGE_TOKENS)
            .constant("PLANE_WORDS", stored.plane_bytes() / 4)
            .constant("VALUE_CHUNKS", stored.values().padded_dim() / 8)
            .constant("VALUE_PLANE_WORDS", stored.values().plane_bytes() / 4)
            .buffer("keys", element, cache.keys)
            .buffer("values", element, cache.values)
            .buffer("row_table", "RowEntry", row_table)
            .buffer("page_table", "u32", page_table)
            .number("kv_heads", cache.shape.kv_heads)
    }

    /// What `picks.wgsl` needs, but for the row table.
    fn picks(self, picks: Option<Slice>) -> Launch {
        let launch = self.file(include_str!("picks.wgsl")).flag("HAS_PICKS", picks.is_some());
        match picks {
            Some(picks) => launch.buffer("picks", "u32", picks),
            None => launch.declare(format_args!("var<private> picks: array<u32, 1>;")),
        }
    }

    /// What `turn.wgsl` needs.
    fn turn(self, rotary: usize, angles: Slice, pairing: Pairing) -> Launch {
        self.file(include_str!("turn.wgsl"))
            .constant("ROTARY", rotary)
            .buffer("angles", "f32", angles)
            .number("neighbours", usize::from(pairing == Pairing::Neighbours))
    }

    /// What `context.wgsl` needs.
    fn context(self, context: &Context<'_>) -> Launch {
        let (attend, shape) = (context.attend, &context.attend.cache.shape);
        self.file(include_str!("context.wgsl"))
            .picks(attend.picks)
            .constant("STEP_KEYS", context.step_keys)
            .constant("VALUE_DIM", shape.value_dim)
            .optional_weights("sinks", attend.sinks)
            .buffer("partials", "f32", attend.partials)
            .buffer("out", "f32", attend.out)
            .number("heads", shape.heads)
            .number("window", shape.window.unwrap_or(usize::MAX).min(u32::MAX as usize))
            .number("splits", context.splits())
    }

    /// What every shader that reads the cache needs.
    fn reader(self, context: &Context<'_>) -> Launch {
        let attend = context.attend;
        self.file(include_str!("cache_read.wgsl"))
            .file(include_str!("softmax.wgsl"))
            .cache(&attend.cache, "vec4u", attend.row_table, attend.page_table)
            .context(context)
            .number("rows", attend.rows)
            .float("scale", attend.cache.shape.scale)
    }

    /// What `attention.wgsl` needs.
    fn attention(self, context: &Context<'_>, lane_keys: usize) -> Launch {
        let launch = self.file(include_str!("attention.wgsl")).reader(context);
        launch.constant("LANE_KEYS", lane_keys).buffer("queries", "f32", context.attend.queries)
    }
}

/// How a kind of attention goes through each row's context.
struct Context<'a> {
    attend: &'a Attend,
    /// Positions that a block takes at a time in decode.
    step_keys: usize,
}

impl Context<'_> {
    fn splits(&self) -> usize {
        // No context is longer than the cache, and no split shorter than a step.
        let (attend, cache) = (self.attend, &self.attend.cache);
        let page_bytes = cache.shape.kv_heads * cache.shape.kv_shape(cache.format).plane_bytes();
        let capacity = cache.keys.bytes / page_bytes * PAGE_TOKENS;
        attention_splits(attend.phase, attend.rows).min(capacity.div_ceil(self.step_keys))
    }

    /// Joins the splits, if there may be several.
    fn merge(&self) -> Option<Launch> {
        let (attend, head_blocks) = (self.attend, self.attend.cache.shape.value_dim.div_ceil(MERGE_THREADS));
        (self.splits() > 1).then(|| {
            launch!("attend_merge", MERGE_THREADS)
                .context(self)
                .buffer("row_table", "RowEntry", attend.row_table)
                .number("head_blocks", head_blocks)
                .blocks(attend.rows * attend.cache.shape.heads * head_blocks)
        })
    }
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
        .turn(rotate.rotary, rotate.angles, rotate.pairing)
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
        .blocks(teams.div_ceil(THREADS / lanes(&rotate.cache)))
}

pub(super) fn attend(attend: &Attend) -> Vec<Launch> {
    let (shape, lanes) = (&attend.cache.shape, lanes(&attend.cache));
    let context = Context { attend, step_keys: THREADS };
    if attend.phase == Phase::Prefill {
        let blocks = attend.rows.div_ceil(4 * THREADS / lanes) * shape.heads;
        let lane_keys = PREFILL_LANE_KEYS.min(PAGE_TOKENS / lanes);
        return vec![launch!("attend_prefill", THREADS).attention(&context, lane_keys).blocks(blocks)];
    }
    let quads = shape.kv_heads * (shape.heads / shape.kv_heads).div_ceil(4);
    let decode =
        launch!("attend_decode", THREADS).attention(&context, 1).blocks(attend.rows * quads * context.splits());
    [decode].into_iter().chain(context.merge()).collect()
}

/// The cache is laid out as the keys of a single head, whose first `rank` values serve as its values too.
pub(super) fn attend_latent(given: &AttendLatent) -> Vec<Launch> {
    let AttendLatent { phase, shape: latent, row_table, page_table, rows, format, partials, out, .. } = *given;
    let head_dim = latent.rank + latent.rotary;
    let shape = Attention {
        heads: latent.heads,
        kv_heads: 1,
        head_dim,
        value_dim: latent.rank,
        scale: latent.scale,
        window: None,
    };
    let cache = KvCache { keys: given.cache, values: given.cache, format, shape };
    let attend =
        Attend { phase, queries: given.q, row_table, picks: None, page_table, rows, cache, sinks: None, partials, out };
    let context = Context { attend: &attend, step_keys: PAGE_TOKENS };
    let write = launch!("latent_cache", lanes(&cache))
        .cache(&cache, "u32", row_table, page_table)
        .file(include_str!("cache_write.wgsl"))
        .turn(latent.rotary, given.angles, given.pairing)
        .constant("RANK", latent.rank)
        .buffer("latent", "f32", given.latent)
        .buffer("k_rot", "f32", given.k_rot)
        .blocks(rows);
    let read = launch!("latent_attend", LATENT_HEADS / 4 * PAGE_TOKENS)
        .reader(&context)
        .turn(latent.rotary, given.angles, given.pairing)
        .buffer("q", "f32", given.q)
        .buffer("q_rot", "f32", given.q_rot)
        .blocks(rows * latent.heads.div_ceil(LATENT_HEADS) * context.splits());
    [write, read].into_iter().chain(context.merge()).collect()
}

pub(super) fn copy_page(pages: Slice, page_bytes: usize, from: u32, to: u32) -> Launch {
    launch!("copy_page", THREADS)
        .buffer("pages", "vec4u", pages)
        .number("from_page", from as usize)
        .number("to_page", to as usize)
        .items(page_bytes / 16)
}
