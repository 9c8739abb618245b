//! Lists every allocation that a plan needs in a GPU's memory. The backend allocates this list and nothing else.

use std::{collections::BTreeMap, ops::Range};

use offload_kernels::{
    ExpertChoice, SequenceRun,
    gpu::{
        AttendSparse, InputQuantization, RowEntry, SelectGroups, codebook_offset, codebooks_bytes, delta_scratch_bytes,
        groups_bytes, latent_partials_bytes, partials_bytes, quantized_bytes, stored_bytes,
    },
};

use crate::{
    ALIGNMENT, CacheId, DeviceId, GatedFfn, KvPool, Node, Op, Plan, RopeId, Rows, Tensor, TensorId, slot_bytes,
};

/// A matrix is cut between buffers at multiples of this many rows, or else of its tiles of scales.
const PART_ROWS: usize = 128;
/// The tables in [`Region::StreamTables`]: one for a claim, and one for each launch that may be unfinished.
pub const STREAM_TABLES: usize = 4;

/// One allocation in a GPU's memory. A number is the frame of a batch in flight, unless it says otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Region {
    /// One matrix, as stored. It may be cut into [`matrix_parts`].
    Matrix(TensorId),
    /// Norm weights or a bias, as `f32`.
    Vector(TensorId),
    /// The codebooks of the formats that have one.
    Codebooks,
    /// A whole stack: the matrix of every expert, or of every head.
    Stack(TensorId),
    /// The slots that the block with this gate adds to the expert cache for good.
    Slots(TensorId),
    /// The slots through which a batch's experts are streamed.
    Ring(usize),
    /// An attention block's keys or latents, or any other cache of entries.
    Keys(CacheId),
    /// An attention block's values.
    Values(CacheId),
    /// The slots of a delta attention block's recurrent state.
    States(CacheId),
    /// A batch's values.
    Arena(usize),
    /// A batch's rows.
    RowTable(usize),
    /// The same, for attention that looks ahead within an image.
    LookaheadTable(usize),
    /// The rows that want logits.
    Wanted(usize),
    /// A batch's KV pages.
    PageTable(usize, KvPool),
    /// A batch's runs of rows, with their slots of recurrent state.
    RunTable(usize),
    /// The rotation of each row.
    Angles(usize, RopeId),
    /// The slot table that puts every expert in its own slot.
    EverySlot,
    /// Choices by which each row picks every one of this many heads, in order.
    EveryHead(usize),
    /// The slot table of each cached block, [`table_stride`] apart.
    SlotTables,
    /// While streaming, the table of the experts claimed, and those of the launches.
    StreamTables,
    /// A node's input in eight bits.
    Quantized,
    /// An input of `w4` or `w8` on its way to eight bits.
    Rotated,
    /// What a node's first kernels pass on: queries, a router's scores, or gated activations. Also shortlists of logits.
    Hidden,
    /// Gated activations in eight bits.
    HiddenQuantized,
    /// Results yet to be combined: each choice's output, or parts of attention.
    Parts,
    /// Choices, sorted by expert.
    Groups,
}

impl Region {
    /// Whether it holds weights that never change.
    pub fn is_weights(self) -> bool {
        matches!(self, Region::Matrix(_) | Region::Vector(_) | Region::Stack(_) | Region::Codebooks)
    }

    /// Whether it is a table that the host fills.
    pub fn is_table(self) -> bool {
        use Region::{Angles, EveryHead, EverySlot, PageTable, RowTable, RunTable, SlotTables, StreamTables, Wanted};
        matches!(self, RowTable(_) | Wanted(_) | PageTable(..) | RunTable(_) | Angles(..))
            || matches!(self, Region::LookaheadTable(_) | EverySlot | EveryHead(_) | SlotTables | StreamTables)
    }
}

impl Tensor {
    /// What this many rows of one matrix take of a GPU's memory, with their side scales.
    pub fn gpu_bytes(&self, rows: usize) -> usize {
        stored_bytes(self.format, [rows, self.columns], self.scale_tile)
    }
}

/// The runs of a matrix's rows that each lie in one of `device`'s buffers.
pub fn matrix_parts(plan: &Plan, device: DeviceId, tensor: TensorId) -> impl Iterator<Item = Range<usize>> + use<> {
    let tensor = &plan.program[tensor];
    let (rows, limit) = (tensor.rows, plan.hardware.memory(device).max_buffer_bytes);
    let unit = tensor.scale_tile.map(|[tile_rows, _]| tile_rows).filter(|&tile| tile < rows).unwrap_or(PART_ROWS);
    let is_whole = tensor.gpu_bytes(rows) as u64 <= limit;
    let step = if is_whole { rows } else { (limit as usize / tensor.gpu_bytes(unit)).max(1) * unit };
    (0..rows).step_by(step).map(move |first| first..rows.min(first + step))
}

/// The distance between slot tables.
pub fn table_stride(plan: &Plan) -> usize {
    let experts = plan.program.tensors().iter().map(|tensor| tensor.matrices).fold(1, usize::max);
    (4 * experts).next_multiple_of(ALIGNMENT)
}

/// The size of each region on `device`, a multiple of [`ALIGNMENT`].
pub fn gpu_regions(plan: &Plan, device: DeviceId) -> BTreeMap<Region, usize> {
    let mut regions = RegionSizes { plan, device, table_stride: table_stride(plan), sizes: BTreeMap::new() };
    plan.nodes_on(device).for_each(|(_, node)| regions.add_node(node));
    for segment in plan.schedule.segments.iter().filter(|segment| segment.device == device) {
        if let Some(logits) = plan.shortlisted(segment) {
            let rows = plan.limits.max_rows(plan.program[logits.value].rows);
            regions.need(Region::Hidden, plan.shortlist_bytes(logits.value, rows));
        }
    }
    regions.need_per_frame(Region::Arena, plan.schedule.arenas[device.0].bytes);
    regions.sizes
}

/// Collects the size of each region on one GPU: the most that any node needs.
struct RegionSizes<'a> {
    plan: &'a Plan,
    device: DeviceId,
    table_stride: usize,
    sizes: BTreeMap<Region, usize>,
}

impl RegionSizes<'_> {
    fn need(&mut self, region: Region, bytes: usize) {
        if bytes > 0 {
            let size = self.sizes.entry(region).or_default();
            *size = bytes.checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX).max(*size);
        }
    }

    fn need_per_frame(&mut self, region: impl Fn(usize) -> Region, bytes: usize) {
        (0..self.plan.schedule.batches_in_flight).for_each(|frame| self.need(region(frame), bytes));
    }

    fn need_vectors(&mut self, tensors: impl IntoIterator<Item = TensorId>) {
        tensors.into_iter().for_each(|tensor| self.need(Region::Vector(tensor), 4 * self.plan.program[tensor].columns));
    }

    /// Room for `rows` inputs of `tensor` in eight bits, if it multiplies those.
    fn need_input(&mut self, region: Region, tensor: TensorId, rows: usize) {
        let tensor = &self.plan.program[tensor];
        let Some(rounding) = InputQuantization::of(tensor.format) else { return };
        self.need(region, quantized_bytes(rows, tensor.columns));
        if rounding == InputQuantization::RotatedRows {
            self.need(Region::Rotated, 4 * rows * tensor.columns);
        }
    }

    fn need_matrix(&mut self, tensor: TensorId) {
        let parts = matrix_parts(self.plan, self.device, tensor);
        self.need(Region::Matrix(tensor), parts.map(|rows| self.plan.program[tensor].gpu_bytes(rows.len())).sum());
    }

    fn need_stack(&mut self, tensor: TensorId) {
        let shape = &self.plan.program[tensor];
        self.need(Region::Stack(tensor), shape.matrices * shape.gpu_bytes(shape.rows));
        self.need(Region::EverySlot, 4 * shape.matrices);
    }

    fn need_gated_space(&mut self, gated: GatedFfn, rows: usize, choices: usize) {
        self.need_vectors(gated.biases.into_iter().flatten());
        self.need_input(Region::Quantized, gated.gate, rows);
        self.need_input(Region::Quantized, gated.up, rows);
        self.need(Region::Hidden, 4 * choices * self.plan.program[gated.gate].rows);
        self.need_input(Region::HiddenQuantized, gated.down, choices);
    }

    /// A node's paged caches, and the tables by which a batch's rows find their places in them.
    fn need_caches(&mut self, node: &Node) {
        node.caches.iter().for_each(|&cache| self.need_cache(cache));
    }

    fn need_cache(&mut self, cache: CacheId) {
        let Some(shape) = self.plan.program[cache].kv_shape(self.plan.limits.kv_format) else { return };
        let pool = KvPool::of(self.plan.program[cache].window());
        let (pages, rows) = (self.plan.pages(pool), self.plan.limits.batch_rows);
        for (region, planes) in [(Region::Keys(cache), shape), (Region::Values(cache), shape.values())] {
            self.need(region, pages.saturating_mul(planes.heads * planes.plane_bytes()));
        }
        self.need_per_frame(Region::RowTable, rows * size_of::<RowEntry>());
        self.need_per_frame(|frame| Region::PageTable(frame, pool), 4 * self.plan.limits.kv_pages());
    }

    /// A recurrent state's slots, and the table by which a batch's rows find them.
    fn need_states(&mut self, cache: CacheId, rows: usize) {
        self.need(Region::States(cache), self.plan.cache_bytes(cache));
        self.need_per_frame(Region::RunTable, rows * size_of::<SequenceRun>());
    }

    fn need_angles(&mut self, rope: RopeId) {
        let bytes = 4 * self.plan.limits.batch_rows * self.plan.program[rope].width();
        self.need_per_frame(|frame| Region::Angles(frame, rope), bytes);
    }

    fn add_node(&mut self, node: &Node) {
        let (program, limits) = (&self.plan.program, &self.plan.limits);
        let rows = limits.max_rows(program[node.outputs[0]].rows);
        if node.op.tensors().into_iter().any(|tensor| codebook_offset(program[tensor].format).is_some()) {
            self.need(Region::Codebooks, codebooks_bytes());
        }
        match node.op {
            Op::Embed { table, .. } => {
                self.need_matrix(table);
                self.need_per_frame(Region::RowTable, rows * size_of::<RowEntry>());
            }
            Op::DilatedConvolution { weights, .. } => {
                self.need_vectors([weights]);
                self.need_states(node.caches[0], rows);
            }
            Op::ScaleByPosition(_) => self.need_per_frame(Region::RowTable, rows * size_of::<RowEntry>()),
            Op::Linear { ref projections, .. } => {
                for projection in projections {
                    self.need_matrix(projection.weight);
                    self.need_input(Region::Quantized, projection.weight, rows);
                    self.need_vectors(projection.bias);
                }
            }
            Op::HeadLinear { weight, .. } => {
                let heads = program[weight].matrices;
                self.need_stack(weight);
                self.need_input(Region::Quantized, weight, rows * heads);
                self.need(Region::EveryHead(heads), rows * heads * size_of::<ExpertChoice>());
                self.need(Region::Groups, groups_bytes(rows, heads, heads));
            }
            Op::Attention { shape, rope, .. } => {
                self.need_vectors(node.op.tensors());
                self.need_caches(node);
                self.need_angles(rope);
                self.need(Region::Hidden, 4 * rows * shape.heads * shape.head_dim);
                self.need(Region::Parts, partials_bytes(&shape));
                if !shape.is_causal {
                    self.need_per_frame(Region::LookaheadTable, limits.batch_rows * size_of::<RowEntry>());
                }
                if program[node.inputs[0]].rows == Rows::Wanted {
                    self.need_per_frame(Region::Wanted, 4 * rows);
                }
            }
            Op::LatentAttention { shape, rope } => {
                self.need_caches(node);
                self.need_angles(rope);
                self.need(Region::Hidden, 4 * rows * shape.heads * shape.rotary);
                self.need(Region::Parts, latent_partials_bytes(&shape));
            }
            Op::Rotate { rope, .. } => self.need_angles(rope),
            Op::Compress { position_bias, .. } => {
                self.need_vectors(position_bias);
                self.need_caches(node);
            }
            Op::Index(shape) => {
                self.need_caches(node);
                self.need(Region::Parts, SelectGroups::scores_bytes(limits.most_groups(shape.ratio), rows));
            }
            Op::SparseAttention { shape, sinks } => {
                self.need_vectors(sinks);
                self.need_caches(node);
                self.need(Region::Parts, AttendSparse::partials_bytes(&shape));
            }
            Op::DeltaAttention { shape, .. } => {
                self.need_vectors(node.op.tensors());
                self.need_states(node.caches[0], rows);
                self.need(Region::Hidden, delta_scratch_bytes(&shape, rows));
            }
            Op::Ffn(gated) => {
                gated.tensors().for_each(|tensor| self.need_matrix(tensor));
                self.need_gated_space(gated, rows, rows);
            }
            Op::Route { router, bias, selection_bias, expert_scales, routing, .. } => {
                self.need_matrix(router);
                self.need_vectors(bias.into_iter().chain(selection_bias).chain(expert_scales));
                self.need_input(Region::Quantized, router, rows);
                self.need(Region::Hidden, 4 * rows * routing.experts);
            }
            Op::Experts(gated) => self.add_experts(gated, rows, program.experts_used(node)),
            Op::KeepWanted => self.need_per_frame(Region::Wanted, 4 * limits.max_rows(Rows::Wanted)),
            _ => self.need_vectors(node.op.tensors()),
        }
    }

    fn add_experts(&mut self, gated: GatedFfn, rows: usize, used: usize) {
        let (program, cache) = (&self.plan.program, self.plan.expert_cache(self.device));
        let (experts, slots) = (program[gated.gate].matrices, cache.slots_of(gated));
        self.need_gated_space(gated, rows, rows * used);
        self.need(Region::Parts, 4 * rows * used * program[gated.down].rows);
        self.need(Region::Groups, groups_bytes(rows, experts, used));
        let Some(slots) = slots else { return gated.tensors().for_each(|tensor| self.need_stack(tensor)) };
        self.need(Region::Slots(gated.gate), slots * slot_bytes(program, gated));
        self.need(Region::SlotTables, cache.slots.len() * self.table_stride);
        self.need_per_frame(Region::Ring, cache.ring_bytes);
        if cache.ring_slots > 0 {
            self.need(Region::StreamTables, STREAM_TABLES * self.table_stride);
        }
    }
}
