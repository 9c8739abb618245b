//! The cost model: how long a plan's segments should take.

use offload_kernels::{KvShape, PAGE_TOKENS, Phase};

use crate::{
    Device, DeviceId, Gated, Limits, NodeId, Op, Plan, Rates, Rows, Segment, TensorId, Tier, ValueId,
    choices::{served_share, woken_share},
    slot_bytes,
};

/// What one batch asks of the model.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Load {
    /// The phase of its rows.
    pub phase: Phase,
    /// How many rows it has.
    pub rows: usize,
    /// How many of them want logits.
    pub wanted: usize,
    /// The rows' mean position.
    pub position: f64,
}

impl Load {
    /// A batch of the predicted prompt and a token of the predicted answer, after `depth` tokens.
    pub fn predicted(limits: &Limits, depth: usize) -> [Load; 2] {
        let rows = Prediction::PROMPT_TOKENS.min(limits.batch_rows);
        let midway = |tokens: usize| (depth + tokens / 2) as f64;
        [
            Load { phase: Phase::Prefill, rows, wanted: 1, position: midway(Prediction::PROMPT_TOKENS) },
            Load { phase: Phase::Decode, rows: 1, wanted: 1, position: midway(Prediction::GENERATED_TOKENS) },
        ]
    }

    /// The time of a typical exchange, given that of a batch: a prompt and its answer, an eighth into the context.
    pub(crate) fn typical_seconds(limits: &Limits, seconds: impl Fn(&Load) -> f64) -> f64 {
        const ANSWER_TOKENS: f64 = 256.0;
        let [prefill, decode] = Load::predicted(limits, limits.context / 8);
        seconds(&prefill) * Prediction::PROMPT_TOKENS as f64 / prefill.rows as f64 + ANSWER_TOKENS * seconds(&decode)
    }

    pub(crate) fn rows_of(&self, rows: Rows) -> f64 {
        match rows {
            Rows::All => self.rows as f64,
            Rows::Wanted => self.wanted as f64,
        }
    }
}

/// Predicted speeds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Prediction {
    /// For a prompt of [`Prediction::PROMPT_TOKENS`].
    pub prefill_tokens_per_s: f64,
    /// For [`Prediction::GENERATED_TOKENS`], one at a time.
    pub decode_tokens_per_s: f64,
}

impl Prediction {
    /// The length of the prompt that is predicted.
    pub const PROMPT_TOKENS: usize = 512;
    /// The length of the answer that is predicted.
    pub const GENERATED_TOKENS: usize = 64;
}

/// What a node reads and computes.
#[derive(Default)]
struct Work {
    bytes: f64,
    integer_ops: f64,
    float_ops: f64,
    /// Weights that come over the bus.
    streamed_bytes: f64,
    /// The time of kernels that were measured, which are not among the operations above.
    measured_s: f64,
    /// Values that prompt rows take in and out.
    values: f64,
}

impl Work {
    /// Attention in which each row makes `products` multiplications and `scores` scores for each position it sees.
    fn attention(
        load: &Load,
        rates: &Rates,
        cache: KvShape,
        window: Option<usize>,
        [products, scores]: [usize; 2],
    ) -> Work {
        let (rows, seen) =
            (load.rows as f64, (load.position + 1.0).min(window.map_or(f64::MAX, |window| window as f64)));
        // Prompt rows share their reads of the cache.
        let passes = if load.phase == Phase::Decode { rows } else { 1.0 };
        let bytes = passes * seen * cache.page_bytes() as f64 / PAGE_TOKENS as f64;
        let Some(rates) = rates.attention.get(cache.format.name()) else {
            return Work { bytes, float_ops: 2.0 * rows * seen * products as f64, ..Work::default() };
        };
        let values = (cache.heads * cache.head_dim * cache.planes) as f64;
        let each = match load.phase {
            Phase::Decode => products as f64 * rates.decode_product_s + values * rates.decode_value_s,
            Phase::Prefill => products as f64 * rates.prefill_product_s + scores as f64 * rates.prefill_score_s,
        };
        Work { bytes, measured_s: rows * seen * each, ..Work::default() }
    }

    fn seconds(&self, device: &Device) -> f64 {
        let computing =
            self.measured_s + self.integer_ops / device.integer_ops_per_s + self.float_ops / device.float_ops_per_s;
        let streaming = device.link.map_or(0.0, |link| self.streamed_bytes / link.bytes_per_s);
        device.launch_s
            + self.values * device.rates.value_s
            + computing.max(self.bytes / device.read_bytes_per_s).max(streaming)
    }
}

impl Plan {
    /// The speeds with `depth` tokens already in the context.
    pub fn predict(&self, depth: usize) -> Prediction {
        let [prefill, decode] = Load::predicted(&self.limits, depth);
        Prediction {
            prefill_tokens_per_s: prefill.rows as f64 / self.batch_seconds(&prefill),
            decode_tokens_per_s: 1.0 / self.batch_seconds(&decode),
        }
    }

    /// The time of a prompt of 512 tokens and an answer of 256, an eighth into the context. The planner minimises this.
    pub fn typical_seconds(&self) -> f64 {
        Load::typical_seconds(&self.limits, |load| self.batch_seconds(load))
    }

    /// The critical path through the segments.
    pub fn batch_seconds(&self, load: &Load) -> f64 {
        let mut ends: Vec<f64> = Vec::with_capacity(self.schedule.segments.len());
        for segment in &self.schedule.segments {
            let start = segment.after.iter().map(|&earlier| ends[earlier]).fold(0.0, f64::max);
            ends.push(start + self.segment_seconds(segment, load));
        }
        ends.into_iter().fold(0.0, f64::max)
    }

    /// How long a segment keeps its device busy, transfers included.
    pub fn segment_seconds(&self, segment: &Segment, load: &Load) -> f64 {
        let computing: f64 = segment.nodes.iter().map(|&id| self.node_seconds(id, segment.device, load)).sum();
        // Only cached experts and right guesses run beside the reads, so half of the shorter time is taken to be hidden.
        let reading = self.disk_seconds(segment, load);
        computing.max(reading) + 0.5 * computing.min(reading) + self.crossing_seconds(segment, load)
    }

    pub(crate) fn node_seconds(&self, id: NodeId, on: DeviceId, load: &Load) -> f64 {
        match &self.hardware[on] {
            Device { tier: Tier::Npu, .. } => self.npu_seconds(id, on, load),
            device => self.work(id, on, load).seconds(device).max(self.contended_seconds(id, load)),
        }
    }

    pub(crate) fn crossing_seconds(&self, segment: &Segment, load: &Load) -> f64 {
        self.hardware[segment.device].link.map_or(0.0, |link| {
            let transfers = segment.receives.iter().chain(&segment.sends);
            let bytes: f64 = transfers.map(|transfer| self.value_bytes(transfer.value, load)).sum();
            link.latency_s + bytes / link.bytes_per_s
        })
    }

    /// How long a segment keeps the disk busy.
    pub fn disk_seconds(&self, segment: &Segment, load: &Load) -> f64 {
        if !self.disk.is_used() {
            return 0.0;
        }
        let unused = self.unused_kv_share(load.position);
        let missed = segment.nodes.iter().filter(|id| self.disk.block_of.contains_key(id)).map(|&id| {
            let share = self.disk.missed_share(&self.graph, id, load.phase, [unused, self.share_on_gpu(id)]);
            share * self.work(id, segment.device, load).bytes
        });
        missed.fold(0.0, |all, bytes| all + bytes) / self.hardware[DeviceId::HOST].rates.disk_bytes_per_s
    }

    /// The bytes on disk that neither RAM nor a GPU has room to cache, with `depth` tokens in the context.
    pub fn uncached_disk_bytes(&self, depth: usize) -> u64 {
        let unused = self.unused_kv_share(depth as f64);
        let uncached = self.disk.blocks.iter().map(|block| {
            let (node, tensors) = (block.nodes[0], block.tensors.iter());
            let above = self.share_on_gpu(node);
            // A prompt reads every weight once.
            let share = (1.0 - above) * self.disk.missed_share(&self.graph, node, Phase::Prefill, [unused, above]);
            (share * tensors.map(|&tensor| self.graph[tensor].bytes() as f64).sum::<f64>()) as u64
        });
        uncached.sum()
    }

    fn unused_kv_share(&self, position: f64) -> f64 {
        1.0 - position / (self.limits.kv_pages() * PAGE_TOKENS) as f64
    }

    /// The share of a node's weights that a GPU caches.
    fn share_on_gpu(&self, id: NodeId) -> f64 {
        if let Op::Experts(gated) = self.graph[id].op { self.cached_share(gated).unwrap_or(0.0) } else { 0.0 }
    }

    pub(crate) fn value_bytes(&self, value: ValueId, load: &Load) -> f64 {
        4.0 * self.graph[value].width as f64 * load.rows_of(self.graph[value].rows)
    }

    /// The share of a block's experts that the GPU has room for, if it caches any.
    fn cached_share(&self, gated: Gated) -> Option<f64> {
        Some(self.cache.slots_of(gated)? as f64 / self.graph[gated.gate].matrices as f64)
    }

    /// The share of a block's choices that the GPU has cached, and the share that it streams.
    fn gpu_shares(&self, gated: Gated, load: &Load, rows: f64, used: f64) -> Option<[f64; 2]> {
        let cached = served_share(load.phase, self.cached_share(gated)?);
        if load.phase == Phase::Decode {
            return Some([cached, 0.0]);
        }
        let gpu = self.devices().find(|&id| self.hardware[id].tier == Tier::Gpu)?;
        Some([cached, (1.0 - cached) * self.streamed_share(gated, gpu, rows, used)])
    }

    /// The bytes of weights and KV cache that a segment is expected to read, apart from blocks of cached experts.
    pub fn segment_bytes(&self, segment: &Segment, load: &Load) -> f64 {
        let is_counted = |id: &&NodeId| match self.graph[**id].op {
            Op::Experts(gated) => self.cache.slots_of(gated).is_none(),
            Op::Linear { .. } | Op::HeadLinear { .. } | Op::Route { .. } | Op::Ffn(_) => true,
            ref op => op.attends(),
        };
        segment.nodes.iter().filter(is_counted).map(|&id| self.work(id, segment.device, load).bytes).sum()
    }

    fn work(&self, id: NodeId, device: DeviceId, load: &Load) -> Work {
        let node = &self.graph[id];
        let rows = load.rows_of(self.graph[node.outputs[0]].rows);
        let mut work = Work::default();
        if rows == 0.0 {
            return work;
        }
        let (rates, mut inner_values) = (&self.hardware[device].rates, 0.0);
        let mut multiply = |tensor: TensorId, matrices: f64, products: f64| {
            let tensor = &self.graph[tensor];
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
                let heads = self.graph[weight].matrices as f64;
                multiply(weight, heads, heads * rows);
            }
            Op::Route { router, .. } => multiply(*router, 1.0, rows),
            Op::Ffn(gated) => gated.tensors().into_iter().for_each(|tensor| multiply(tensor, 1.0, rows)),
            Op::Experts(gated) => {
                let (experts, used) = (self.graph[gated.gate].matrices as f64, self.graph.experts_multiplied(id));
                let woken = experts * woken_share(experts, used, rows);
                let (share, streamed) = match self.gpu_shares(*gated, load, rows, used) {
                    None => (self.matrices_on(device, gated.gate).len() as f64 / experts, 0.0),
                    Some([cached, streamed]) if device == DeviceId::HOST => (1.0 - cached - streamed, 0.0),
                    Some([cached, streamed]) => (cached + streamed, streamed),
                };
                gated.tensors().into_iter().for_each(|tensor| multiply(tensor, share * woken, share * rows * used));
                work.streamed_bytes = streamed * woken * slot_bytes(&self.graph, *gated) as f64;
            }
            Op::Attention { shape, .. } => {
                work = Work::attention(
                    load,
                    rates,
                    shape.kv_shape(self.limits.kv_format),
                    shape.window,
                    [2 * shape.heads * shape.head_dim, shape.heads],
                );
            }
            Op::LatentAttention { shape, .. } => {
                work = Work::attention(
                    load,
                    rates,
                    shape.kv_shape(self.limits.kv_format),
                    None,
                    [shape.heads * (2 * shape.rank + shape.rotary), shape.heads],
                );
            }
            Op::DeltaAttention { shape, .. } => {
                work.bytes = if load.phase == Phase::Decode { rows } else { 1.0 } * shape.state_bytes() as f64;
                // Each value of the state is decayed, recalled, corrected and read.
                work.float_ops = 8.0 * rows * (shape.heads * shape.head_floats()) as f64;
            }
            Op::Embed { .. }
            | Op::Norm(_)
            | Op::Split { .. }
            | Op::Gate
            | Op::Claim(_)
            | Op::Add { .. }
            | Op::KeepWanted => {
                work.bytes = node.inputs.iter().chain(&node.outputs).map(|&value| self.value_bytes(value, load)).sum();
            }
        }
        if load.phase == Phase::Prefill {
            let widths: usize = node.inputs.iter().chain(&node.outputs).map(|&value| self.graph[value].width).sum();
            work.values = inner_values + rows * widths as f64;
        }
        work
    }
}
