//! Counts the bytes of weights and KV cache that a segment's kernels read, by the same rules as the CPU tier.

use offload_kernels::{
    Compression, Indexer, KvShape, PAGE_TOKENS, Phase, Visible, ends_group, finished_groups,
    gpu::{Elementwise, Function, Kernel, Matrix, Normalize, Prepare, Routed},
};
use offload_placement::{CpuWorkspace, Region};

use super::storage::GpuStorage;
use crate::{Batch, Row};

/// A count of the bytes that some kernels read. [`ChoiceReader`](super::routing::ChoiceReader) counts routed experts.
#[derive(Default)]
pub(super) struct ReadCounter {
    /// Weights and recurrent states, which are the same for every batch of a shape.
    fixed_bytes: usize,
    /// KV caches, of which each batch sees its own part.
    caches: Vec<CacheRead>,
    /// The caches of compressors, indexers and sparse attention, each with the size of an entry.
    entries: Vec<(EntryRead, usize)>,
}

/// One kernel's pass over a KV cache.
struct CacheRead {
    shape: KvShape,
    window: Option<usize>,
    phase: Phase,
    is_for_wanted_rows: bool,
}

/// Which entries of a cache a kernel reads.
enum EntryRead {
    Groups(Compression),
    Keys(Indexer),
    Lists(Visible),
}

impl EntryRead {
    fn count(&self, rows: &[Row]) -> usize {
        let positions = rows.iter().map(|row| row.position as usize);
        match *self {
            EntryRead::Groups(Compression { ratio, .. }) => {
                ratio * positions.filter(|&position| ends_group(position, ratio)).count()
            }
            EntryRead::Keys(shape) => {
                rows.chunk_by(|a, b| a.pages == b.pages).map(|sequence| keys_scored(shape, sequence)).sum()
            }
            EntryRead::Lists(visible) => positions.map(|position| visible.count(position)).sum(),
        }
    }
}

/// Rows within the budget score nothing, and a few of the others share each pass over the keys.
fn keys_scored(shape: Indexer, sequence: &[Row]) -> usize {
    let finished = |row: &Row| finished_groups(row.position as usize, shape.ratio);
    let scoring = &sequence[sequence.partition_point(|row| finished(row) <= shape.keep)..];
    scoring.chunks(CpuWorkspace::INDEX_ROWS).filter_map(<[Row]>::last).map(finished).sum()
}

fn entry_bytes(shape: KvShape) -> usize {
    shape.page_bytes() / shape.slots()
}

impl ReadCounter {
    pub fn add(&mut self, kernel: &Kernel, storage: &GpuStorage) {
        match kernel {
            // Each row is looked up in one part of the table, so the first part stands for all.
            Kernel::Embed(embed) if embed.first_token == 0 => self.fixed_bytes += embed.rows * row_bytes(&embed.table),
            Kernel::GateNgram(gate) => self.fixed_bytes += 3 * gate.streams * gate.width * size_of::<f32>(),
            Kernel::ConvolveDilated(convolve) => self.fixed_bytes += convolve.runs * convolve.shape.state_bytes(),
            Kernel::Prepare(Prepare { norm: Some(Normalize { weight: Some(_), sets, .. }), width, .. }) => {
                self.fixed_bytes += sets * width * size_of::<f32>();
            }
            Kernel::Elementwise(Elementwise { function: Function::Scale { .. }, .. }) => {
                self.fixed_bytes += size_of::<f32>();
            }
            Kernel::Multiply(multiply) => {
                let matrices = multiply.routed.map_or(1, |routed| heads_of(routed, storage));
                for product in &multiply.products {
                    self.fixed_bytes += matrices * product.matrix.rows * row_bytes(&product.matrix);
                }
            }
            Kernel::Attend(attend) => self.caches.push(CacheRead {
                shape: attend.cache.shape.kv_shape(attend.cache.format),
                window: attend.cache.shape.window,
                phase: attend.phase,
                is_for_wanted_rows: attend.picks.is_some(),
            }),
            Kernel::AttendLatent(attend) => self.caches.push(CacheRead {
                shape: attend.shape.kv_shape(attend.format),
                window: None,
                phase: attend.phase,
                is_for_wanted_rows: false,
            }),
            Kernel::LayerNorm(norm) => self.fixed_bytes += 2 * norm.width * size_of::<f32>(),
            Kernel::Compress(compress) => {
                let bytes = compress.cache.shape.head_dim * size_of::<f32>();
                self.entries.push((EntryRead::Groups(compress.shape), bytes));
            }
            Kernel::Index(index) => self.entries.push((EntryRead::Keys(index.shape), entry_bytes(index.cache.shape))),
            Kernel::AttendSparse(attend) => {
                self.entries.push((EntryRead::Lists(attend.shape.visible), entry_bytes(attend.cache.shape)));
            }
            Kernel::AttendDelta(attend) => self.fixed_bytes += attend.runs * attend.shape.state_bytes(),
            _ => {}
        }
    }

    /// What the kernels read when they run for `batch`.
    pub fn bytes(&self, batch: &Batch) -> u64 {
        let cached: usize = self.caches.iter().map(|cache| cache.bytes(batch)).sum();
        let gathered: usize = self.entries.iter().map(|(read, bytes)| read.count(&batch.rows) * bytes).sum();
        (self.fixed_bytes + cached + gathered) as u64
    }
}

fn row_bytes(matrix: &Matrix) -> usize {
    matrix.format.row_bytes(matrix.columns)
}

/// The matrices of a stack that has one for each head, or zero for a stack of experts.
fn heads_of(routed: Routed, storage: &GpuStorage) -> usize {
    let every_head = storage.get(Region::EveryHead(routed.experts));
    let is_heads = every_head.is_some_and(|table| table.part(0, 0) == routed.choices.part(0, 0));
    if is_heads { routed.experts } else { 0 }
}

impl CacheRead {
    fn bytes(&self, batch: &Batch) -> usize {
        let positions = if self.is_for_wanted_rows {
            self.positions(batch.wanted.iter().map(|&row| &batch.rows[row as usize]))
        } else {
            self.positions(batch.rows.iter())
        };
        positions * self.shape.page_bytes() / PAGE_TOKENS
    }

    /// A generated row reads all that it sees. A prompt's rows share their reads within a sequence.
    fn positions<'a>(&self, rows: impl Iterator<Item = &'a Row>) -> usize {
        let mut count = 0;
        let mut previous: Option<&Row> = None;
        for row in rows {
            let end = row.position as usize + 1;
            let first = match previous {
                Some(previous) if self.phase == Phase::Prefill && previous.pages == row.pages => {
                    previous.position as usize + 1
                }
                _ => self.window.map_or(0, |window| end.saturating_sub(window)),
            };
            count += end - first;
            previous = Some(row);
        }
        count
    }
}
