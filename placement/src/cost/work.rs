//! Counts the bytes that each operation reads and the arithmetic that it does.

use offload_kernels::{KvShape, Phase};

use super::{active_share, hit_rate};
use crate::{
    BatchLoad, DeviceId, ExpertTimes, GatedFfn, Hardware, NodeId, Op, Plan, Rates, TensorId, TimeCorrections,
    slot_bytes,
};

/// The memory traffic and the arithmetic of one node for one batch.
#[derive(Default)]
pub(crate) struct NodeWork {
    pub bytes: f64,
    integer_ops: f64,
    float_ops: f64,
    /// Weights that come over the bus, and have not come before its turn.
    streamed_bytes: f64,
    /// The time of kernels that were measured, which are not among the operations above.
    measured_s: f64,
    /// Values that prompt rows take in and out.
    values: f64,
}

impl NodeWork {
    /// Attention in which each row makes `products` multiplications and `scores` scores for each of the entries `seen`.
    fn attention(
        load: &BatchLoad,
        rows: f64,
        rates: &Rates,
        cache: KvShape,
        seen: f64,
        products: usize,
        scores: usize,
    ) -> NodeWork {
        // Prompt rows share their reads of the cache.
        let passes = if load.phase == Phase::Decode { rows } else { 1.0 };
        let bytes = passes * seen * cache.page_bytes() as f64 / cache.slots() as f64;
        let Some(rates) = rates.attention.get(cache.format.name()) else {
            return NodeWork { bytes, float_ops: 2.0 * rows * seen * products as f64, ..NodeWork::default() };
        };
        let values = (cache.heads * (cache.head_dim + cache.value_dim)) as f64;
        let each = match load.phase {
            Phase::Decode => products as f64 * rates.decode_product_s + values * rates.decode_value_s,
            Phase::Prefill => products as f64 * rates.prefill_product_s + scores as f64 * rates.prefill_score_s,
        };
        NodeWork { bytes, measured_s: rows * seen * each, ..NodeWork::default() }
    }

    pub fn seconds(&self, hardware: &Hardware, id: DeviceId) -> f64 {
        let device = &hardware[id];
        let computing =
            self.measured_s + self.integer_ops / device.integer_ops_per_s + self.float_ops / device.float_ops_per_s;
        let streaming = self.streamed_bytes / hardware.link(id).bytes_per_s;
        device.launch_s
            + self.values * device.rates.value_s
            + computing.max(self.bytes / device.read_bytes_per_s).max(streaming)
    }
}

/// How much of the work on a layer's experts falls to the GPU that caches them.
struct GpuShares {
    /// The share of the choices that hit its cache.
    cached: f64,
    /// The share whose experts are copied over the bus.
    streamed: f64,
    /// The seconds of those copies that pass before the layer's turn.
    lead_s: f64,
}

impl Plan {
    /// `None` unless a GPU caches the block's experts.
    fn gpu_shares(&self, id: NodeId, gated: GatedFfn, load: &BatchLoad, choices: f64) -> Option<GpuShares> {
        let gpu = self.cache_of(gated)?;
        let cached = hit_rate(load.phase, self.cache_room(gpu, load));
        if load.phase == Phase::Decode {
            let streamed = (1.0 - cached) * self.fetched_share(gated, gpu);
            return Some(GpuShares { cached, streamed, lead_s: 0.0 });
        }
        let ring_slots = self.expert_cache(gpu).ring_slots;
        if ring_slots == 0 {
            return Some(GpuShares { cached, streamed: 0.0, lead_s: 0.0 });
        }
        let times = self.expert_times(gated, gpu, TimeCorrections::NONE);
        let experts = self.program[gated.gate].matrices as f64;
        // Only experts that are all but sure to be chosen are sent ahead.
        let ahead = if choices >= ExpertTimes::SURE_ROWS * experts { ring_slots as f64 } else { 0.0 };
        let lead_s = self.seconds_since_experts(id, gpu, load).min(ahead * times.bus_s);
        let streamed = (1.0 - cached) * times.streamed_share(experts, choices, cached, lead_s);
        Some(GpuShares { cached, streamed, lead_s })
    }

    /// How long `gpu` works between the block of experts before and that of node `id`.
    fn seconds_since_experts(&self, id: NodeId, gpu: DeviceId, load: &BatchLoad) -> f64 {
        let earlier = (0..id.0).rev().filter(|&index| self.origins[index] != self.origins[id.0]).map(NodeId);
        let between = earlier.take_while(|&other| !matches!(self.program[other].op, Op::Experts(_)));
        between.filter(|other| self.homes[other.0] == gpu).map(|other| self.node_seconds(other, gpu, load)).sum()
    }

    /// How many of a node's experts this many rows activate, and how many of their choices it multiplies.
    fn demand(&self, id: NodeId, gated: GatedFfn, load: &BatchLoad, rows: f64) -> [f64; 2] {
        let of_all =
            |experts: usize, used: f64| [experts as f64 * active_share(experts as f64, used, rows), rows * used];
        let used = self.program.experts_multiplied(id);
        let Some(subset) = self.program.shard_tensor(gated.gate) else {
            return of_all(self.program[gated.gate].matrices, used);
        };
        let [active, choices] = of_all(subset.all_experts, used / subset.shard.share);
        let share = subset.expected_share(load, active);
        [share * active, share * choices]
    }

    pub(crate) fn work(&self, id: NodeId, device: DeviceId, load: &BatchLoad) -> NodeWork {
        let node = &self.program[id];
        let rows = load.rows_of(self.program[node.outputs[0]].rows);
        let mut work = NodeWork::default();
        if rows == 0.0 {
            return work;
        }
        let (rates, kv_format) = (&self.hardware[device].rates, self.limits.kv_format);
        let mut inner_values = 0.0;
        let mut multiply = |tensor: TensorId, matrices: f64, products: f64| {
            let tensor = &self.program[tensor];
            work.bytes += matrices * tensor.matrix_bytes() as f64;
            inner_values += products * tensor.rows as f64;
            let weights = tensor.matrix_parameters() as f64;
            match (rates.formats.get(&tensor.format), load.phase) {
                (Some(rates), Phase::Decode) => {
                    let further_rows = (products - matrices).max(0.0);
                    work.measured_s += weights * (matrices * rates.decode_s + further_rows * rates.product_s);
                }
                (Some(rates), Phase::Prefill) => {
                    let unpackings = matrices.max(products / Rates::BLOCK_ROWS as f64);
                    work.measured_s += weights * (unpackings * rates.unpack_s + products * rates.product_s);
                }
                (None, _) if tensor.format.is_integer() => work.integer_ops += 2.0 * products * weights,
                (None, _) => work.float_ops += 2.0 * products * weights,
            }
        };
        match &node.op {
            Op::Linear { projections, .. } => projections.iter().for_each(|each| multiply(each.weight, 1.0, rows)),
            &Op::HeadLinear { weight, .. } => {
                let heads = self.program[weight].matrices as f64;
                multiply(weight, heads, heads * rows);
            }
            Op::DilatedConvolution { shape, .. } => {
                let states = if load.phase == Phase::Decode { rows } else { 1.0 };
                work.bytes = states * shape.state_bytes() as f64 + 3.0 * self.value_bytes(node.outputs[0], load);
                work.float_ops = 2.0 * rows * (shape.taps * shape.channels) as f64;
            }
            Op::Route { router, .. } => multiply(*router, 1.0, rows),
            Op::Ffn(gated) => gated.tensors().for_each(|tensor| multiply(tensor, 1.0, rows)),
            Op::Experts(gated) => {
                let experts = self.program[gated.gate].matrices as f64;
                let [active, choices] = self.demand(id, *gated, load, rows);
                let (share, streamed, lead_s) = match self.gpu_shares(id, *gated, load, choices) {
                    None => (self.matrices_on(device, gated.gate).len() as f64 / experts, 0.0, 0.0),
                    Some(GpuShares { cached, streamed, .. }) if device == DeviceId::HOST => {
                        (1.0 - cached - streamed, 0.0, 0.0)
                    }
                    Some(GpuShares { cached, streamed, lead_s }) => (cached + streamed, streamed, lead_s),
                };
                gated.tensors().for_each(|tensor| multiply(tensor, share * active, share * choices));
                let bytes = streamed * active * slot_bytes(&self.program, *gated) as f64;
                work.streamed_bytes = (bytes - lead_s * self.hardware.link(device).bytes_per_s).max(0.0);
            }
            Op::Attention { shape, .. } => {
                let seen = (load.position + 1.0).min(shape.window.map_or(f64::MAX, |window| window as f64));
                let products = shape.heads * (shape.head_dim + shape.value_dim);
                work = NodeWork::attention(load, rows, rates, shape.kv_shape(kv_format), seen, products, shape.heads);
            }
            Op::LatentAttention { shape, .. } => {
                let seen = load.position + 1.0;
                let products = shape.heads * (2 * shape.rank + shape.rotary);
                work = NodeWork::attention(load, rows, rates, shape.kv_shape(kv_format), seen, products, shape.heads);
            }
            Op::SparseAttention { shape, .. } => {
                let seen = shape.visible.count(load.position as usize) as f64;
                let products = shape.heads * (shape.key_dim + shape.value_dim());
                work = NodeWork::attention(load, rows, rates, shape.kv_shape(kv_format), seen, products, shape.heads);
            }
            Op::Index(shape) => {
                let groups = (load.position + 1.0) / shape.ratio as f64;
                let scored = if groups > shape.keep as f64 { groups } else { 0.0 };
                let products = shape.heads * shape.head_dim;
                work = NodeWork::attention(load, rows, rates, shape.kv_shape(kv_format), scored, products, 1);
            }
            Op::DeltaAttention { shape, .. } => {
                work.bytes = if load.phase == Phase::Decode { rows } else { 1.0 } * shape.state_bytes() as f64;
                // Each value of the state is decayed, recalled, corrected and read. Mamba-2 recalls nothing.
                let steps = if shape.is_mamba { 3.0 } else { 4.0 };
                work.float_ops = 2.0 * steps * rows * (shape.heads * shape.head_floats()) as f64;
            }
            _ => {
                work.bytes = node.inputs.iter().chain(&node.outputs).map(|&value| self.value_bytes(value, load)).sum();
            }
        }
        if load.phase == Phase::Prefill {
            let widths: usize = node.inputs.iter().chain(&node.outputs).map(|&value| self.program[value].width).sum();
            work.values = inner_values + rows * widths as f64;
        }
        work
    }
}
