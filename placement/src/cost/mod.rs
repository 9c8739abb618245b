//! The cost model: how long a plan's segments should take.

mod bottleneck;
mod drafting;
mod routing;
mod wire;
mod work;

use std::ops::Range;

pub use bottleneck::Bottleneck;
pub use drafting::DraftPrediction;
use offload_kernels::{PAGE_TOKENS, Phase};
pub(crate) use routing::{active_share, hit_rate};

use crate::{DeviceId, GraphId, Limits, Node, NodeId, Op, Plan, Rows, Segment, ValueId};

/// The phase, size and position of a batch, which are all that the cost model knows of it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BatchLoad {
    /// The phase of its rows.
    pub phase: Phase,
    /// How many rows it has.
    pub rows: usize,
    /// How many of them want logits.
    pub wanted: usize,
    /// The rows' mean position.
    pub position: f64,
}

impl BatchLoad {
    /// The prefill batch and the decode batch that a [`Prediction`] is made for, after `depth` tokens.
    pub fn predicted(limits: &Limits, depth: usize) -> [BatchLoad; 2] {
        let rows = Prediction::PROMPT_TOKENS.min(limits.batch_rows);
        let midway = |tokens: usize| (depth + tokens / 2) as f64;
        [
            BatchLoad { phase: Phase::Prefill, rows, wanted: 1, position: midway(Prediction::PROMPT_TOKENS) },
            BatchLoad::token_at(midway(Prediction::GENERATED_TOKENS)),
        ]
    }

    fn token_at(position: f64) -> BatchLoad {
        BatchLoad { phase: Phase::Decode, rows: 1, wanted: 1, position }
    }

    /// The time of a typical exchange, given that of a batch: a prompt and its answer, an eighth into the context.
    pub(crate) fn typical_seconds(limits: &Limits, seconds: impl Fn(&BatchLoad) -> f64) -> f64 {
        const ANSWER_TOKENS: f64 = 256.0;
        let [prefill, decode] = BatchLoad::predicted(limits, limits.context / 8);
        seconds(&prefill) * prefill.batches_in_prompt() + ANSWER_TOKENS * seconds(&decode)
    }

    fn batches_in_prompt(&self) -> f64 {
        Prediction::PROMPT_TOKENS as f64 / self.rows as f64
    }

    pub(crate) fn rows_of(&self, rows: Rows) -> f64 {
        match rows {
            Rows::All => self.rows as f64,
            Rows::Wanted => self.wanted as f64,
        }
    }
}

/// A plan's predicted prefill and decode speeds.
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

impl Plan {
    /// The speeds with `depth` tokens already in the context, without drafts.
    pub fn predict(&self, depth: usize) -> Prediction {
        let [prefill, decode] = BatchLoad::predicted(&self.limits, depth);
        Prediction {
            prefill_tokens_per_s: prefill.rows as f64 / self.mean_batch_seconds(&prefill),
            decode_tokens_per_s: 1.0 / self.batch_seconds(&decode),
        }
    }

    /// The time of a prompt of 512 tokens and an answer of 256, an eighth into the context. The planner minimises this.
    pub fn typical_seconds(&self) -> f64 {
        self.typical_seconds_with(DraftPrediction::USUAL_GUESSES)
    }

    /// The time of one batch alone: the critical path through the text graph's segments.
    pub fn batch_seconds(&self, load: &BatchLoad) -> f64 {
        self.program.text_graphs().map(|graph| self.graph_seconds(graph, load)).sum()
    }

    fn graph_seconds(&self, graph: GraphId, load: &BatchLoad) -> f64 {
        self.timeline(graph, load).iter().map(|span| span.end).fold(0.0, f64::max)
    }

    /// The time that a batch adds to its step. A token waits for the one before it, but a prompt's batches overlap.
    fn mean_batch_seconds(&self, load: &BatchLoad) -> f64 {
        if load.phase == Phase::Decode {
            return self.batch_seconds(load);
        }
        if self.split().is_some() {
            let rows = self.batch_rows_for(Prediction::PROMPT_TOKENS, load.position);
            return self.prompt_seconds(Prediction::PROMPT_TOKENS, rows, load.position) / load.batches_in_prompt();
        }
        let mean = |graph| {
            let [alone, interval] = self.alone_and_interval(graph, load);
            interval + (alone - interval) / load.batches_in_prompt()
        };
        self.program.text_graphs().map(mean).sum()
    }

    /// A batch's latency when it runs alone, and the interval between a prompt's batches when they overlap.
    fn alone_and_interval(&self, graph: GraphId, load: &BatchLoad) -> [f64; 2] {
        let first = self.schedule.passes[graph.0].segments.start;
        let spans = self.timeline(graph, load);
        let alone = spans.iter().map(|span| span.end).fold(0.0, f64::max);
        // Each batch after the first waits for room in flight, for the busiest device, and for the caches that it uses.
        let mut interval = alone / self.schedule.batches_in_flight as f64;
        let mut busy = vec![0.0; self.hardware.devices().len()];
        for (segment, span) in self.schedule.segments_of(graph).iter().zip(&spans) {
            if let Some(slowest) = self.slowest_stage_seconds(segment, load) {
                interval = interval.max(slowest);
                continue;
            }
            busy[segment.device.0] += span.end - span.start;
            let in_caches = spans[segment.after_previous - first].end - span.start;
            interval = interval.max(busy[segment.device.0]).max(in_caches);
        }
        [alone, interval]
    }

    /// When each of a graph's segments runs, in a batch that has the devices to itself.
    fn timeline(&self, graph: GraphId, load: &BatchLoad) -> Vec<Range<f64>> {
        let first = self.schedule.passes[graph.0].segments.start;
        let mut spans: Vec<Range<f64>> = Vec::new();
        for segment in self.schedule.segments_of(graph) {
            let start = segment.after.iter().map(|&earlier| spans[earlier - first].end).fold(0.0, f64::max);
            spans.push(start..start + self.segment_seconds(segment, load));
        }
        spans
    }

    /// How long a segment keeps its device busy, transfers included.
    pub fn segment_seconds(&self, segment: &Segment, load: &BatchLoad) -> f64 {
        if let Some(graph) = self.remote_graph(segment) {
            return self.remote_seconds(graph, load);
        }
        let computing: f64 = segment.nodes.iter().map(|&id| self.node_seconds(id, segment.device, load)).sum();
        // Only cached experts and right guesses run beside the reads, so half of the shorter time is taken to be hidden.
        let reading = self.disk_seconds(segment, load);
        computing.max(reading) + 0.5 * computing.min(reading) + self.crossing_seconds(segment, load)
    }

    pub(crate) fn node_seconds(&self, id: NodeId, on: DeviceId, load: &BatchLoad) -> f64 {
        self.target(on).seconds(self, on, id, load).max(self.contended_seconds(id, load))
    }

    /// The part of a segment's time that goes to transfers over a bus or the network.
    pub fn crossing_seconds(&self, segment: &Segment, load: &BatchLoad) -> f64 {
        if let Some(graph) = self.remote_graph(segment) {
            return self.wire_seconds(graph, load);
        }
        if segment.device == DeviceId::HOST {
            return 0.0;
        }
        let link = self.hardware.link(segment.device);
        let transfers = segment.receives.iter().chain(&segment.sends);
        let bytes: f64 = transfers.map(|transfer| self.value_bytes(transfer.value, load)).sum();
        link.latency_s + bytes / link.bytes_per_s
    }

    /// How long a segment keeps the disk busy.
    pub fn disk_seconds(&self, segment: &Segment, load: &BatchLoad) -> f64 {
        if !self.disk.is_used() {
            return 0.0;
        }
        let unused = self.unused_kv_share(load.position);
        let missed = segment.nodes.iter().filter(|id| self.disk.block_of.contains_key(id)).map(|&id| {
            let share = self.disk.missed_share(&self.program, id, load.phase, unused, self.share_on_gpu(id, load));
            share * self.work(id, segment.device, load).bytes
        });
        let tables = self.disk.tables.iter().filter(|table| segment.nodes.contains(&table.node));
        let rows = tables.map(|table| table.bytes_read(&self.program, load.rows));
        missed.chain(rows).fold(0.0, |all, bytes| all + bytes) / self.hardware.link(DeviceId::HOST).bytes_per_s
    }

    /// The bytes of matrices on disk that neither RAM nor a GPU has room to cache, with `depth` tokens in the context.
    pub fn uncached_disk_bytes(&self, depth: usize) -> u64 {
        let unused = self.unused_kv_share(depth as f64);
        let uncached = self.disk.blocks.iter().map(|block| {
            let (node, tensors) = (block.nodes[0], block.tensors.iter());
            let on_gpu = self.share_on_gpu(node, &BatchLoad::token_at(depth as f64));
            // A prompt reads every weight once.
            let share = (1.0 - on_gpu) * self.disk.missed_share(&self.program, node, Phase::Prefill, unused, on_gpu);
            (share * tensors.map(|&tensor| self.program[tensor].bytes() as f64).sum::<f64>()) as u64
        });
        uncached.sum()
    }

    /// The hit rate that predictions assume for a device's expert cache in decode at depth 0, if it has one.
    /// The host's is the cache of experts on disk, which gets only the choices that no GPU has served.
    pub fn assumed_hit_rate(&self, device: DeviceId) -> Option<f64> {
        let first = BatchLoad::token_at(0.0);
        let of_block = |(id, node): (NodeId, &Node)| {
            let Op::Experts(gated) = node.op else { return None };
            let on_gpu = self.share_on_gpu(id, &first);
            if self.disk.block_of.contains_key(&id) {
                let missed = self.disk.missed_share(&self.program, id, Phase::Decode, 1.0, on_gpu);
                return Some(1.0 - missed);
            }
            self.expert_cache(device).slots_of(gated).map(|_| hit_rate(Phase::Decode, on_gpu))
        };
        let rates: Vec<f64> = self.nodes_on(device).filter_map(of_block).collect();
        (!rates.is_empty()).then(|| rates.iter().sum::<f64>() / rates.len() as f64)
    }

    fn unused_kv_share(&self, position: f64) -> f64 {
        1.0 - position / (self.limits.kv_pages() * PAGE_TOKENS) as f64
    }

    /// The share of a node's weights that a GPU caches.
    fn share_on_gpu(&self, id: NodeId, load: &BatchLoad) -> f64 {
        let Op::Experts(gated) = self.program[id].op else { return 0.0 };
        self.cache_of(gated).map_or(0.0, |gpu| self.cache_room(gpu, load))
    }

    pub(crate) fn value_bytes(&self, value: ValueId, load: &BatchLoad) -> f64 {
        4.0 * self.program[value].width as f64 * load.rows_of(self.program[value].rows)
    }
}
