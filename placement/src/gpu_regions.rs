//! Everything that a plan keeps in a GPU's memory. The backend allocates this list and nothing else.

use std::collections::BTreeMap;

use offload_kernels::gpu::{RowEntry, groups_bytes, matrix_stride, partials_bytes, quantized_bytes};

use crate::{ALIGNMENT, DeviceId, ExpertCache, Gated, Node, NodeId, Op, Plan, RopeId, Rows, TensorId};

/// One use of a GPU's memory. A number is a lane, unless it says otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Region {
    /// One matrix, as stored. It may be split by rows between buffers.
    Matrix(TensorId),
    /// Norm weights or a bias, as `f32`.
    Vector(TensorId),
    /// Every expert's matrix.
    Experts(TensorId),
    /// The matrices of the experts that are cached.
    Slots(TensorId),
    /// One of the buffers for streamed experts.
    Wave(usize),
    /// An attention block's keys.
    Keys(NodeId),
    /// An attention block's values.
    Values(NodeId),
    /// A batch's values.
    Arena(usize),
    /// A batch's rows.
    RowTable(usize),
    /// The rows that want logits.
    Wanted(usize),
    /// A batch's KV pages.
    PageTable(usize),
    /// The rotation of each row.
    Angles(usize, RopeId),
    /// The slot table that puts every expert in its own slot.
    EverySlot,
    /// The slot table of each cached block, [`table_stride`] apart.
    SlotTables,
    /// While streaming, the table of the experts claimed, or those of the waves.
    StreamTables,
    /// A node's input in eight bits.
    Quantized,
    /// What a node's first kernels pass on: queries, a router's scores, or gated activations.
    Hidden,
    /// Gated activations in eight bits.
    HiddenQuantized,
    /// Results yet to be combined: each choice's output, or parts of attention.
    Parts,
    /// Choices, sorted by expert.
    Groups,
}

impl Region {
    /// Whether it holds weights, which kernels only read.
    pub fn is_weights(self) -> bool {
        matches!(self, Region::Matrix(_) | Region::Vector(_) | Region::Experts(_) | Region::Slots(_) | Region::Wave(_))
    }
}

/// The distance between slot tables.
pub fn table_stride(plan: &Plan) -> usize {
    let experts = plan.graph.tensors.iter().map(|tensor| tensor.matrices).fold(1, usize::max);
    (4 * experts).next_multiple_of(ALIGNMENT)
}

/// The size of each region on `device`, a multiple of [`ALIGNMENT`].
pub fn gpu_regions(plan: &Plan, device: DeviceId) -> BTreeMap<Region, usize> {
    let mut regions = Regions { plan, sizes: BTreeMap::new() };
    plan.nodes_on(device).for_each(|(id, node)| regions.add_node(id, node));
    regions.need_per_lane(Region::Arena, plan.schedule.arenas[device.0].bytes);
    regions.sizes
}

struct Regions<'a> {
    plan: &'a Plan,
    sizes: BTreeMap<Region, usize>,
}

impl Regions<'_> {
    fn need(&mut self, region: Region, bytes: usize) {
        if bytes > 0 {
            let size = self.sizes.entry(region).or_default();
            *size = bytes.checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX).max(*size);
        }
    }

    fn need_per_lane(&mut self, region: impl Fn(usize) -> Region, bytes: usize) {
        (0..self.plan.schedule.lanes).for_each(|lane| self.need(region(lane), bytes));
    }

    fn need_vector(&mut self, tensor: TensorId) {
        self.need(Region::Vector(tensor), 4 * self.plan.graph[tensor].columns);
    }

    /// Room for `rows` inputs of `tensor` in eight bits, if it multiplies those.
    fn need_input(&mut self, region: Region, tensor: TensorId, rows: usize) {
        let tensor = &self.plan.graph[tensor];
        if tensor.format.is_integer() {
            self.need(region, quantized_bytes(rows, tensor.columns));
        }
    }

    fn need_matrix(&mut self, tensor: TensorId) {
        self.need(Region::Matrix(tensor), self.plan.graph[tensor].bytes() as usize);
    }

    fn need_gated_space(&mut self, gated: Gated, rows: usize, choices: usize) {
        self.need_input(Region::Quantized, gated.gate, rows);
        self.need_input(Region::Quantized, gated.up, rows);
        self.need(Region::Hidden, 4 * choices * self.plan.graph[gated.gate].rows);
        self.need_input(Region::HiddenQuantized, gated.down, choices);
    }

    fn add_node(&mut self, id: NodeId, node: &Node) {
        let (graph, limits) = (&self.plan.graph, &self.plan.limits);
        let rows = limits.max_rows(graph[node.outputs[0]].rows);
        match node.op {
            Op::Embed { table, .. } => {
                self.need_matrix(table);
                self.need_per_lane(Region::RowTable, rows * size_of::<RowEntry>());
            }
            Op::Norm(norm) => self.need_vector(norm.weight),
            Op::Linear { ref projections, .. } => {
                for projection in projections {
                    self.need_matrix(projection.weight);
                    self.need_input(Region::Quantized, projection.weight, rows);
                    projection.bias.into_iter().for_each(|bias| self.need_vector(bias));
                }
            }
            Op::Attention { shape, rope, head_norms, .. } => {
                head_norms.iter().flatten().for_each(|norm| self.need_vector(norm.weight));
                let bytes = limits.kv_pages().saturating_mul(shape.kv_shape(limits.kv_format).page_bytes() / 2);
                self.need(Region::Keys(id), bytes);
                self.need(Region::Values(id), bytes);
                self.need_per_lane(Region::RowTable, rows * size_of::<RowEntry>());
                self.need_per_lane(Region::PageTable, 4 * limits.kv_pages());
                self.need_per_lane(|lane| Region::Angles(lane, rope), 4 * rows * shape.head_dim);
                self.need(Region::Hidden, 4 * rows * shape.heads * shape.head_dim);
                self.need(Region::Parts, partials_bytes(&shape));
            }
            Op::Ffn(gated) => {
                gated.tensors().into_iter().for_each(|tensor| self.need_matrix(tensor));
                self.need_gated_space(gated, rows, rows);
            }
            Op::Route { router, routing, .. } => {
                self.need_matrix(router);
                self.need_input(Region::Quantized, router, rows);
                self.need(Region::Hidden, 4 * rows * routing.experts);
            }
            Op::Experts(gated) => self.add_experts(gated, rows, graph.experts_used(node)),
            Op::KeepWanted => self.need_per_lane(Region::Wanted, 4 * limits.max_rows(Rows::Wanted)),
            Op::Claim(_) | Op::Add { .. } => {}
            // `gpu_runs` keeps these on the host.
            Op::Split { .. }
            | Op::Gate
            | Op::HeadLinear { .. }
            | Op::LatentAttention { .. }
            | Op::DeltaAttention { .. } => {}
        }
    }

    fn add_experts(&mut self, gated: Gated, rows: usize, used: usize) {
        let (plan, graph) = (self.plan, &self.plan.graph);
        let (experts, slots) = (graph[gated.gate].matrices, plan.cache.slots_of(gated));
        self.need_gated_space(gated, rows, rows * used);
        self.need(Region::Parts, 4 * rows * used * graph[gated.down].rows);
        self.need(Region::Groups, groups_bytes(rows, experts, used));
        for tensor in gated.tensors() {
            let region = if slots.is_some() { Region::Slots(tensor) } else { Region::Experts(tensor) };
            self.need(region, slots.unwrap_or(experts) * matrix_stride(graph[tensor].matrix_bytes() as usize));
        }
        if slots.is_none() {
            return self.need(Region::EverySlot, 4 * experts);
        }
        self.need(Region::SlotTables, plan.cache.slots.len() * table_stride(plan));
        let wave_slots = plan.cache.wave_slots(graph, gated);
        if wave_slots > 0 {
            (0..ExpertCache::WAVES).for_each(|wave| self.need(Region::Wave(wave), plan.cache.wave_bytes));
            self.need(Region::StreamTables, experts.div_ceil(wave_slots) * table_stride(plan));
        }
    }
}
