//! One of the NPU's three cores: its RKNN contexts, its buffers, and its share of a matmul.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    ops::Range,
    sync::Arc,
    time::Instant,
};

use offload_placement::NpuShape;

use super::{
    NpuError, W4RunTimings,
    gather::{OctetSums, ResultUnpacker},
    input::PackedInput,
    matrix::NpuMatrix,
    memory::{Allocator, DomainGuard, NpuBuffer},
    rknn::{RknnContext, SyncTo},
    timings::{ms_since, timed},
};
use crate::cpu::memory::SharedTable;

/// A core's contexts and buffers in one IOMMU domain. The buffers are dropped before the contexts they were bound to.
#[derive(Default)]
struct DomainResources {
    /// By size, as are the outputs.
    inputs: BTreeMap<usize, NpuBuffer>,
    outputs: BTreeMap<usize, NpuBuffer>,
    contexts: BTreeMap<NpuShape, RknnContext>,
}

/// The context and the buffers for one matmul call.
struct RunResources<'a> {
    context: &'a mut RknnContext,
    input: &'a mut NpuBuffer,
    output: &'a mut NpuBuffer,
    earlier: &'a mut [OctetSums],
}

/// One core's contexts and buffers. It is used only on its own thread, with the matrix's domain active.
pub(super) struct Core {
    index: usize,
    allocator: Arc<Allocator>,
    domains: [DomainResources; NpuShape::DOMAINS],
    earlier: Vec<OctetSums>,
}

impl Core {
    pub fn new(index: usize, allocator: Arc<Allocator>) -> Core {
        Core { index, allocator, domains: Default::default(), earlier: Vec::new() }
    }

    pub fn clear(&mut self) {
        for (domain, resources) in self.domains.iter_mut().enumerate().filter(|(_, held)| !held.contexts.is_empty()) {
            let _active = DomainGuard::enter(domain);
            *resources = DomainResources::default();
        }
    }

    /// Makes whatever is missing for a run of `slots` rows on one part of a matrix.
    fn resources_for(
        &mut self,
        matrix: &NpuMatrix,
        part: &[Range<usize>; 2],
        slots: usize,
    ) -> Result<RunResources<'_>, NpuError> {
        let Core { index, allocator, domains, earlier } = self;
        let DomainResources { inputs, outputs, contexts } = &mut domains[matrix.domain];
        let shape = NpuShape { k: part[0].len(), n: part[1].len(), ..matrix.shape };
        let buffer = |buffers, row_bytes| {
            let bytes = NpuShape::buffer_bytes(slots, row_bytes);
            get_or_make(buffers, bytes, || allocator.allocate(matrix.domain, bytes))
        };
        if matrix.splits > 1 {
            earlier.resize(earlier.len().max(4 * slots * shape.n / size_of::<OctetSums>()), OctetSums::default());
        }
        Ok(RunResources {
            context: get_or_make(contexts, shape, || {
                RknnContext::new(allocator.library, matrix.domain, *index, shape)
            })?,
            input: buffer(inputs, shape.k)?,
            output: buffer(outputs, 4 * shape.n)?,
            earlier,
        })
    }

    /// Makes all that [`Core::multiply`] needs for up to `rows` rows.
    pub fn prepare(&mut self, matrix: &NpuMatrix, [place, cores]: [usize; 2], rows: usize) -> Result<(), NpuError> {
        for part in matrix.parts(place, cores) {
            matrix.part(&part[0], &part[1])?;
            for power in 0..=rows.min(NpuShape::RUN_ROWS).next_power_of_two().ilog2() {
                self.resources_for(matrix, &part, 1 << power)?;
            }
        }
        Ok(())
    }

    /// Writes the outputs that fall to the core at `place` among `cores`.
    pub fn multiply(
        &mut self,
        matrix: &NpuMatrix,
        [place, cores]: [usize; 2],
        rows: &PackedInput,
        out: SharedTable<'_, f32>,
    ) -> Result<W4RunTimings, NpuError> {
        let (start, mut timings) = (Instant::now(), W4RunTimings::default());
        for block in rows.blocks() {
            for part in matrix.parts(place, cores) {
                let RunResources { context, input, output, earlier } =
                    self.resources_for(matrix, &part, block.slots())?;
                let [inputs, outputs] = part;
                let buffers = [input.mem(), matrix.part(&inputs, &outputs)?, output.mem()];
                timed(&mut timings.input_sync_ms, || {
                    let bytes = block.part(&inputs);
                    input.bytes_mut()[..bytes.len()].copy_from_slice(bytes);
                    // SAFETY: the buffer is borrowed.
                    unsafe { context.sync(input.mem(), SyncTo::Npu) }
                })?;
                // SAFETY: the buffers are borrowed, and were made for this shape in this domain.
                timed(&mut timings.npu_ms, || unsafe { context.run(block.slots(), buffers) })?;
                timed(&mut timings.gather_ms, || {
                    // SAFETY: the buffer is borrowed.
                    unsafe { context.sync(output.mem(), SyncTo::Cpu) }?;
                    ResultUnpacker { matrix, block: &block, inputs, outputs, earlier, out }.add(output.bytes_mut());
                    Ok::<_, NpuError>(())
                })?;
            }
        }
        Ok(W4RunTimings { total_ms: ms_since(start), ..timings })
    }
}

fn get_or_make<K: Ord, V>(
    map: &mut BTreeMap<K, V>,
    key: K,
    make: impl FnOnce() -> Result<V, NpuError>,
) -> Result<&mut V, NpuError> {
    Ok(match map.entry(key) {
        Entry::Occupied(entry) => entry.into_mut(),
        Entry::Vacant(entry) => entry.insert(make()?),
    })
}
