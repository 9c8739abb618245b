//! The WGSL launches of latent and sparse attention, whose caches hold one vector per entry.

use std::ops::Range;

use super::{ContextSplits, THREADS, attention_cost, capacity, lanes};
use crate::{
    PAGE_TOKENS, SparseValues,
    gpu::{
        AttendLatent, AttendSparse, Compress, EntryCache, SelectGroups, Slice, StoreEntries,
        wgsl::{
            cost::{FLOAT_OPS, WorkgroupCost},
            launch::{Launch, MAX_THREADS, launch},
        },
    },
};

/// Heads that share each load of an entry. Their queries take up to 18 KiB of a workgroup's memory.
const BLOCK_HEADS: usize = 8;
/// Entries that a block takes at a time: as many as the widest value has chunks.
const STEP_ENTRIES: usize = 64;
/// Values of an indexer's queries that a workgroup holds, and the most heads that a thread scores at once.
const INDEX_FLOATS: usize = 4096;
const INDEX_HEADS: usize = 32;
/// How often the choice of the best groups reads a row's scores, at most.
const CHOOSE_PASSES: usize = 8;

impl Launch {
    /// What `layout_entries.wgsl` needs.
    fn entries(self, first: EntryCache, second: Option<EntryCache>, element: &str, row_table: Slice) -> Launch {
        let launch = self.optional_table("second_page_table", second.map(|second| second.page_table));
        let second = second.unwrap_or(first);
        launch
            .file(include_str!("layout_entries.wgsl"))
            .caches(first.shape, element, [first.pages, second.pages, row_table, first.page_table])
            .constant("FIRST_RATIO", first.shape.ratio)
            .constant("SECOND_RATIO", second.shape.ratio)
            .constant("SECOND_PLANE_WORDS", second.shape.plane_bytes() / 4)
    }

    /// What `visible_entries.wgsl` needs.
    fn visible_entries(self, attend: &AttendSparse) -> Launch {
        let list = attend.list();
        self.file(include_str!("visible_entries.wgsl"))
            .constant("RATIO", list.ratio as usize)
            .constant("GROUP_ENTRIES", list.group_entries as usize)
            .number("keep", list.keep as usize)
            .number("window", list.window as usize)
    }

    /// What `whole_queries.wgsl` needs.
    fn whole_queries(self, queries: Slice) -> Launch {
        self.file(include_str!("whole_queries.wgsl")).buffer("q", "f32", queries)
    }

    /// What `compress_cache.wgsl` needs, and both of a compressor's shaders.
    fn compress_cache(self, compress: &Compress) -> Launch {
        self.file(include_str!("compress_cache.wgsl"))
            .constant("PAGE_TOKENS", PAGE_TOKENS)
            .flag("GATED", compress.shape.gated)
            .buffer("recent", "f32", compress.cache.pages)
            .buffer("row_table", "RowEntry", compress.row_table)
            .buffer("page_table", "u32", compress.cache.page_table)
            .number("stride", compress.cache.shape.padded_dim())
            .number("ratio", compress.shape.ratio)
            .number("input_width", compress.shape.input_width())
    }
}

/// It still needs a file that gives the entries' values.
fn store_heads(cache: EntryCache, heads: &Range<usize>, row_table: Slice, rows: usize) -> Launch {
    launch!("store", lanes(cache.shape))
        .entries(cache, None, "u32", row_table)
        .file(include_str!("cache_write.wgsl"))
        .number("first_head", heads.start)
        .number("heads", heads.len())
        .blocks(rows * heads.len())
}

pub fn store(store: &StoreEntries) -> Launch {
    let launch = store_heads(store.cache, &store.heads, store.row_table, store.rows);
    launch.file(include_str!("whole_entry.wgsl")).buffer("input", "f32", store.input)
}

/// `with_queries` adds the file that gives the queries.
fn attend_list(attend: &AttendSparse, with_queries: impl FnOnce(Launch) -> Launch) -> Vec<Launch> {
    let AttendSparse { phase, shape, rows, cache, compressed, sinks, partials, out, .. } = *attend;
    let most_keys: usize =
        [Some(cache), compressed].iter().flatten().map(|each| capacity(each.pages, each.shape)).sum();
    let (heads, value_dim, shared_heads) = (shape.heads, shape.value_dim(), shape.heads / shape.kv_heads);
    let splits =
        ContextSplits { phase, rows, heads, value_dim, step_keys: STEP_ENTRIES, most_keys, sinks, partials, out };
    let list = attend.list();
    let longest_list = list.keep.saturating_mul(list.group_entries).saturating_add(list.window.max(list.ratio));
    let most_seen = most_keys.min(longest_list as usize);
    let read = launch!("attend_list", BLOCK_HEADS / 4 * STEP_ENTRIES)
        .entries(cache, compressed, "vec4u", attend.row_table)
        .cost(attention_cost(cache.shape, BLOCK_HEADS, most_seen, splits.count()))
        .visible_entries(attend)
        .softmax(&splits, shape.scale)
        .flag("HAS_CHOSEN", attend.chosen.is_some())
        .buffer("chosen", "u32", attend.chosen.unwrap_or(attend.queries))
        .number("shared_heads", shared_heads)
        .number("value_head", if shape.values == SparseValues::Separate { shape.kv_heads } else { 0 });
    let row_blocks = shape.kv_heads * shared_heads.div_ceil(BLOCK_HEADS) * splits.count();
    let merge = splits.merge(attend.row_table).map(|merge| merge.picks(None).visible_entries(attend));
    [with_queries(read).blocks(rows * row_blocks)].into_iter().chain(merge).collect()
}

pub fn attend_sparse(attend: &AttendSparse) -> Vec<Launch> {
    attend_list(attend, |launch| launch.whole_queries(attend.queries))
}

pub fn attend_latent(given: &AttendLatent) -> Vec<Launch> {
    let attend = given.as_sparse();
    let write = store_heads(attend.cache, &(0..1), given.row_table, given.rows)
        .file(include_str!("latent_entry.wgsl"))
        .rope(given.shape.rotary, given.angles, given.pairing)
        .constant("RANK", given.shape.rank)
        .buffer("latent", "f32", given.latent)
        .buffer("k_rot", "f32", given.k_rot);
    let read = attend_list(&attend, |launch| {
        launch
            .file(include_str!("latent_queries.wgsl"))
            .rope(given.shape.rotary, given.angles, given.pairing)
            .buffer("q", "f32", given.q)
            .buffer("q_rot", "f32", given.q_rot)
    });
    [write].into_iter().chain(read).collect()
}

pub fn compress(compress: &Compress) -> Vec<Launch> {
    let (shape, rows) = (compress.shape, compress.rows);
    let write = launch!("compress_store", THREADS)
        .compress_cache(compress)
        .buffer("values", "f32", compress.values)
        .buffer("gates", "f32", compress.gates.unwrap_or(compress.values))
        .optional_weights("bias", compress.bias)
        .items(rows * shape.input_width());
    let read = launch!("compress", THREADS)
        .compress_cache(compress)
        .buffer("out", "f32", compress.out)
        .number("width", shape.width)
        .number("span", shape.span())
        .items(rows * shape.width);
    vec![write, read]
}

pub fn index(index: &SelectGroups) -> Vec<Launch> {
    let shape = index.shape;
    let held_heads = (INDEX_FLOATS / index.cache.shape.padded_dim()).min(INDEX_HEADS).min(shape.heads);
    let score_ops = 2 * FLOAT_OPS * shape.heads * index.cache.shape.padded_dim();
    let key_bytes = index.cache.shape.plane_bytes() / index.cache.shape.slots();
    let launches = |rows: Range<usize>| {
        let slices = index.slices(rows.len(), 2 * THREADS);
        let score = launch!("index_scores", THREADS)
            .entries(index.cache, None, "vec4u", index.row_table)
            .file(include_str!("cache_read.wgsl"))
            .whole_queries(index.queries)
            .constant("QUADS", held_heads.div_ceil(4))
            .flag("WEIGHTED", index.weights.is_some())
            .buffer("weights", "f32", index.weights.unwrap_or(index.queries))
            .buffer("scores", "f32", index.scores)
            .number("heads", shape.heads)
            .number("slices", slices)
            .cost(WorkgroupCost::per_key(score_ops, key_bytes, index.most_groups, slices))
            .blocks(rows.len() * slices);
        let choose = launch!("index_choose", MAX_THREADS)
            .buffer("row_table", "RowEntry", index.row_table)
            .buffer("scores", "u32", index.scores)
            .buffer("out", "u32", index.out)
            .number("ratio", shape.ratio)
            .cost(WorkgroupCost::per_key(0, CHOOSE_PASSES * 4, index.most_groups, 1))
            .blocks(rows.len());
        let stride = SelectGroups::stride(index.most_groups);
        [score, choose]
            .map(|launch| launch.number("first_row", rows.start).number("keep", shape.keep).number("stride", stride))
    };
    index.waves().flat_map(launches).collect()
}
