//! The cost model of a cluster: the time on other ranks and on the network, and the batch sizes that pipeline best.

use offload_kernels::Phase;

use crate::{BatchLoad, GraphId, Plan, Port, RankSplit, Segment, ShardTensor, ValueId};

/// The time to encode a message and to decode it.
const HANDLING_S: f64 = 5e-6;
/// The approximate size of a batch's description in a message, and what each of its rows adds.
const BATCH_BYTES: f64 = 100.0;
const ROW_BYTES: f64 = 6.0;
/// A prompt is not cut into shorter batches than this to overlap them.
const LEAST_OVERLAPPED_ROWS: usize = 96;
/// Kernels take rows in tiles.
const ROW_MULTIPLE: usize = 16;

impl Plan {
    /// The time from sending a job to other ranks until its result is back.
    pub(super) fn remote_seconds(&self, graph: GraphId, load: &BatchLoad) -> f64 {
        let each = self.parts().iter().map(|part| part.plan.graph_seconds(graph, load));
        let working = if self.stages() > 1 { each.sum() } else { each.fold(0.0, f64::max) };
        working + self.wire_seconds(graph, load)
    }

    /// The part of that time which is spent on the network.
    pub(super) fn wire_seconds(&self, graph: GraphId, load: &BatchLoad) -> f64 {
        let hops = self.hops(graph, load);
        let sending: f64 = hops.iter().map(|hop| hop.sending_s + HANDLING_S).sum();
        let latencies = hops.iter().map(|hop| hop.latency_s);
        // Messages about experts take turns on rank 0's link, and are then all in flight together.
        sending + if self.stages() > 1 { latencies.sum() } else { 2.0 * latencies.fold(0.0, f64::max) }
    }

    /// Each message of one job.
    fn hops(&self, graph: GraphId, load: &BatchLoad) -> Vec<Hop> {
        let hop = |ranks: [usize; 2], ports: &[(Port, ValueId)]| {
            let values: f64 = ports.iter().map(|&(_, value)| self.value_bytes(value, load)).sum();
            let bytes = BATCH_BYTES + ROW_BYTES * load.rows as f64 + values;
            let link = self.hardware.link_between(ranks);
            Hop { latency_s: link.latency_s, sending_s: bytes / link.bytes_per_s }
        };
        let (mut hops, mut sender) = (Vec::new(), 0);
        for (index, part) in self.parts().iter().enumerate() {
            let (rank, ports) = (part.plan.hardware.rank(), &part.plan.program[graph]);
            hops.push(hop([sender, rank], &ports.inputs));
            if index + 2 < self.stages() {
                sender = rank;
            } else {
                hops.push(hop([rank, 0], &ports.outputs));
            }
        }
        hops
    }

    /// The number of pipeline stages: how many ranks a batch passes through, one after another.
    pub fn stages(&self) -> usize {
        if let Some(RankSplit::Layers(stages)) = self.split() { stages.len() + 1 } else { 1 }
    }

    /// For a segment that stands for other ranks' pipeline stages, the least interval between two batches.
    pub(super) fn slowest_stage_seconds(&self, segment: &Segment, load: &BatchLoad) -> Option<f64> {
        let graph = self.remote_graph(segment).filter(|_| self.stages() > 1)?;
        let of_rank = |plan: &Plan| match load.phase {
            Phase::Prefill => plan.alone_and_interval(graph, load)[1],
            Phase::Decode => plan.graph_seconds(graph, load),
        };
        let on_ranks = self.parts().iter().map(|part| of_rank(&part.plan));
        on_ranks.chain(self.hops(graph, load).iter().map(|hop| hop.sending_s)).reduce(f64::max)
    }

    /// The rows of each batch of a prompt of so many `tokens`, whose mean position is given.
    ///
    /// Several machines get to work sooner with shorter batches, but then read their weights more often.
    pub fn batch_rows_for(&self, tokens: usize, position: f64) -> usize {
        let (most, frames) = (self.limits.batch_rows, self.schedule.batches_in_flight);
        if self.split().is_none() || tokens < 2 * LEAST_OVERLAPPED_ROWS || most < LEAST_OVERLAPPED_ROWS {
            return most;
        }
        let fewest = tokens.div_ceil(most);
        if self.stages() == 1 {
            // Batches take turns on each rank, and the last must not be left without a partner.
            return tokens.div_ceil(fewest.next_multiple_of(frames));
        }
        let counts = std::iter::successors(Some(fewest), |count| Some(count + count.div_ceil(3)));
        let lengths = counts.take_while(|&count| count == fewest || tokens / count >= LEAST_OVERLAPPED_ROWS);
        let lengths = lengths.map(|count| tokens.div_ceil(count).next_multiple_of(ROW_MULTIPLE).min(most));
        let timed = lengths.map(|rows| (rows, self.prompt_seconds(tokens, rows, position)));
        timed.min_by(|a, b| a.1.total_cmp(&b.1)).map_or(most, |(rows, _)| rows)
    }

    /// The time of such a prompt in batches of `rows`, on several machines.
    pub(super) fn prompt_seconds(&self, tokens: usize, rows: usize, position: f64) -> f64 {
        let load = BatchLoad { phase: Phase::Prefill, rows: rows.min(tokens), wanted: 1, position };
        let [alone, interval] = self.alone_and_interval(GraphId::TEXT, &load);
        let batches = tokens as f64 / load.rows as f64;
        // With shards of experts, all ranks are at work from the first layer on.
        if self.stages() == 1 && tokens > rows { batches * interval } else { alone + (batches - 1.0) * interval }
    }

    /// The best number of micro-batches for decoding this many answers, and the time in which each answer then gets a
    /// token. Smaller micro-batches read the weights more often.
    pub fn best_groups(&self, answers: usize, position: f64) -> (usize, f64) {
        let round_seconds = |groups: usize| {
            let rows = answers.div_ceil(groups);
            let load = BatchLoad { phase: Phase::Decode, rows, wanted: rows, position };
            let (alone, first) = (self.batch_seconds(&load), &self.schedule.segments[0]);
            let Some(elsewhere) = self.slowest_stage_seconds(first, &load) else { return alone };
            let here = alone - self.segment_seconds(first, &load);
            alone.max(groups as f64 * elsewhere.max(here))
        };
        let each = (1..=self.stages().min(answers)).map(|groups| (groups, round_seconds(groups)));
        each.min_by(|a, b| a.1.total_cmp(&b.1)).expect("there is an answer")
    }
}

/// The cost of one message between two ranks.
struct Hop {
    latency_s: f64,
    sending_s: f64,
}

impl ShardTensor {
    /// The share of a batch's work that its shard is expected to get, when `active` of all the experts are chosen.
    ///
    /// All wait for the shard with the most, so each is taken to be that one.
    pub(super) fn expected_share(&self, load: &BatchLoad, active: f64) -> f64 {
        if load.phase == Phase::Prefill && load.rows >= LEAST_OVERLAPPED_ROWS {
            return self.shard.overlapped_share;
        }
        let (share, held) = (self.shard.share, &self.shard.held);
        // Experts are drawn without replacement. The surplus is about the largest of one normal deviate for each shard.
        let variance = active * share * (1.0 - share) * (1.0 - active / self.all_experts as f64);
        let surplus = variance.max(f64::EPSILON).sqrt() * (self.shards as f64).ln().sqrt();
        let movable = active * (held.end - held.start - share).max(0.0);
        let own = active * share + surplus * (-movable / surplus).exp();
        (own.max(1.0) / active).min(1.0)
    }
}
