//! The CUDA launches of sparse attention: storing entries, compressing, indexing and attending.

use offload_kernels::{
    KvFormat, SparseValues,
    gpu::{AttendSparse, Compress, EntryCache, RowEntry, SelectGroups, Slice, StoreEntries, attention_splits},
};

use super::{
    arguments::{
        AttendArgs, Cache, CompressArgs, GatheredArgs, IndexArgs, StoreArgs, VisibleGroups, address, optional,
    },
    attention::{THREADS, WARPS, cache},
    launches::CallList,
};

/// The most heads of an indexer, and the most values in each, that tensor cores score.
const TILED_HEADS: usize = 64;
const TILED_DIM: usize = 128;
/// Heads that share each tile of gathered entries.
const GATHERED_HEADS: usize = 16;

/// A cache that is filled or read with so many `heads` in each row.
fn entries(entries: EntryCache, row_table: Slice, heads: usize) -> Cache {
    cache(entries.shape, [entries.pages, row_table, entries.page_table], heads, 1.0)
}

fn blocks(threads: usize) -> usize {
    threads.div_ceil(THREADS as usize)
}

impl CallList {
    pub fn store(&mut self, store: &StoreEntries) {
        let arguments = StoreArgs {
            cache: entries(store.cache, store.row_table, store.heads.len()),
            input: address(store.input),
            first_head: store.heads.start as u32,
            ratio: store.cache.shape.ratio as u32,
        };
        let grid = [store.rows, store.heads.len(), blocks(store.cache.shape.padded_dim())];
        self.launch(["sparse", "sparse_store"], grid, THREADS, arguments);
    }

    pub fn compress(&mut self, compress: &Compress) {
        let shape = compress.shape;
        let arguments = CompressArgs {
            cache: entries(compress.cache, compress.row_table, 1),
            values: address(compress.values),
            gates: optional(compress.gates),
            bias: optional(compress.bias),
            out: address(compress.out),
            ratio: shape.ratio as u32,
            span: shape.span() as u32,
            width: shape.width as u32,
            input_width: shape.input_width() as u32,
        };
        for (name, width) in [("sparse_keep", shape.input_width()), ("sparse_compress", shape.width)] {
            self.launch(["sparse", name], [compress.rows, blocks(width), 1], THREADS, arguments);
        }
    }

    pub fn index(&mut self, index: &SelectGroups) {
        let (shape, cache) = (index.shape, entries(index.cache, index.row_table, index.shape.heads));
        // Tensor cores would round an exact cache to halves.
        let is_rounded = index.cache.shape.format != KvFormat::F32;
        let is_tiled = is_rounded && shape.heads <= TILED_HEADS && shape.head_dim <= TILED_DIM;
        let score = if is_tiled { "sparse_score_tiled" } else { "sparse_score_exact" };
        let choosers = (index.most_groups / 16).next_power_of_two().clamp(32, 1024) as u32;
        for rows in index.waves() {
            let first_row = |slice: Slice, row_bytes: usize| address(slice) + (rows.start * row_bytes) as u64;
            let arguments = IndexArgs {
                cache: Cache { rows: first_row(index.row_table, size_of::<RowEntry>()), ..cache },
                queries: first_row(index.queries, 4 * shape.heads * shape.head_dim),
                weights: index.weights.map_or(0, |weights| first_row(weights, 4 * shape.heads)),
                scores: address(index.scores),
                out: first_row(index.out, 4 * shape.keep),
                ratio: shape.ratio as u32,
                keep: shape.keep as u32,
                stride: SelectGroups::stride(index.most_groups) as u32,
                padding: 0,
            };
            let slices = index.slices(rows.len(), THREADS as usize);
            self.launch(["sparse", score], [slices, rows.len(), 1], THREADS, arguments);
            self.launch(["sparse", "sparse_choose"], [rows.len(), 1, 1], choosers, arguments);
        }
    }

    pub fn attend_sparse(&mut self, attend: &AttendSparse) {
        self.attend_list(attend, None);
    }

    /// If `rotated` is given, it has the part of each query that lies past the values.
    pub fn attend_list(&mut self, attend: &AttendSparse, rotated: Option<Slice>) {
        let (shape, list, splits) = (attend.shape, attend.list(), attention_splits(attend.phase, attend.rows));
        let (positions, shared_heads) =
            (entries(attend.cache, attend.row_table, shape.heads), shape.heads / shape.kv_heads);
        let arguments = GatheredArgs {
            attend: AttendArgs {
                cache: Cache {
                    value_dim: shape.value_dim() as u32,
                    window: list.window,
                    scale: shape.scale,
                    ..positions
                },
                groups: VisibleGroups { ratio: list.ratio, keep: list.keep, entries: list.group_entries, padding: 0 },
                queries: address(attend.queries),
                sinks: optional(attend.sinks),
                partials: address(attend.partials),
                out: address(attend.out),
                quantized: 0,
                rows: attend.rows as u32,
                splits: splits as u32,
            },
            compressed: attend.compressed.map(|each| entries(each, attend.row_table, shape.heads)).unwrap_or_default(),
            rotated: optional(rotated),
            chosen: optional(attend.chosen),
            query_dim: rotated.map_or(shape.key_dim, |_| shape.value_dim()) as u32,
            shared_heads: shared_heads as u32,
            value_head: if shape.values == SparseValues::Separate { shape.kv_heads as u32 } else { 0 },
            padding: 0,
        };
        let is_exact = attend.cache.shape.format == KvFormat::F32;
        let (name, heads) = if is_exact { ("gathered_exact", WARPS) } else { ("gathered_tiled", GATHERED_HEADS) };
        let grid = [shape.kv_heads * shared_heads.div_ceil(heads), splits, attend.rows];
        self.launch(["gathered", name], grid, THREADS, arguments);
        self.combine(arguments.attend);
    }
}
