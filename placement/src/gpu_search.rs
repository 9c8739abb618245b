//! Fills a GPU: attention and its KV cache block by block, then dense feed-forward blocks, the head, and experts.
//! Beside that order, a search over the blocks finds the set that saves the most time.

use crate::{
    DeviceId, ExpertCache, Gated, Graph, Hardware, Limits, Load, NodeId, Op, Plan, Rows,
    gpu_support::gpu_runs,
    knapsack::{Choices, Item, KINDS},
    search::{dealt, largest, longer_batches},
    slot_bytes,
};

/// A streaming buffer holds about this much: enough to hide its launches, and to keep every upload thread busy.
const WAVE_BYTES: usize = 48 << 20;

/// In the order in which they get a GPU's memory.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Attention,
    Dense,
    Head,
    Experts,
    Embedding,
}

/// Nodes that are placed together.
struct Block {
    kind: Kind,
    nodes: Vec<NodeId>,
}

/// Cuts the graph where the residual stream is complete: after the embedding, and after the last of a block's
/// additions. Routing stays with the block before it, and experts stand alone.
fn blocks(graph: &Graph) -> Vec<Block> {
    let ids: Vec<NodeId> = (0..graph.nodes.len()).map(NodeId).collect();
    let ends = |last: &Op, next: &Op| matches!((last, next), (Op::Embed { .. }, _) | (Op::Add { .. }, Op::Norm(_)));
    let mut blocks: Vec<Block> = Vec::new();
    for run in ids.chunk_by(|&last, &next| !ends(&graph[last].op, &graph[next].op)) {
        let (experts, mut nodes): (Vec<NodeId>, _) =
            run.iter().partition(|&&id| matches!(graph[id].op, Op::Experts(_)));
        let kind = nodes.iter().find_map(|&id| match graph[id].op {
            Op::Embed { .. } => Some(Kind::Embedding),
            ref op if op.attends() => Some(Kind::Attention),
            Op::Ffn(_) => Some(Kind::Dense),
            _ => None,
        });
        let route = nodes.iter().position(|&id| matches!(graph[id].op, Op::Route { .. }));
        if let Some((route, before)) = route.zip(blocks.last_mut()) {
            before.nodes.extend(nodes.drain(..if kind.is_some() { route + 1 } else { nodes.len() }));
        }
        if !nodes.is_empty() {
            blocks.push(Block { kind: kind.unwrap_or(Kind::Head), nodes });
        }
        blocks.extend(experts.into_iter().map(|id| Block { kind: Kind::Experts, nodes: vec![id] }));
    }
    // A block that the GPU cannot run whole would cross the bus for little. A router alone may stay behind.
    let may_move = |id: &NodeId| matches!(graph[*id].op, Op::Route { .. }) || gpu_runs(graph, &graph[*id]).is_ok();
    blocks.retain(|block| block.nodes.iter().all(may_move));
    blocks
}

/// A placement under construction.
#[derive(Clone)]
pub(crate) struct Filling<'a> {
    graph: &'a Graph,
    hardware: &'a Hardware,
    pinned: &'a [Option<DeviceId>],
    gpu: DeviceId,
    limits: Limits,
    homes: Vec<DeviceId>,
    cache: ExpertCache,
}

impl<'a> Filling<'a> {
    /// Everything on the host, but for what is pinned.
    pub fn new(
        graph: &'a Graph,
        hardware: &'a Hardware,
        limits: &Limits,
        pinned: &'a [Option<DeviceId>],
        gpu: DeviceId,
    ) -> Self {
        let homes = pinned.iter().map(|home| home.unwrap_or(DeviceId::HOST)).collect();
        Filling { graph, hardware, pinned, gpu, limits: limits.clone(), homes, cache: ExpertCache::default() }
    }

    /// A plan for each stage of the filling, from the emptiest GPU to the fullest. None has been checked.
    pub fn stages(mut self) -> impl DoubleEndedIterator<Item = Plan> {
        let blocks = blocks(self.graph);
        let of_kind = |kind| blocks.iter().filter(|block| block.kind == kind).collect::<Vec<_>>();
        let mut stages = vec![self.clone()];
        for kind in [Kind::Attention, Kind::Dense, Kind::Head] {
            self = self.with_most(&of_kind(kind));
            stages.push(self.clone());
        }
        let resident = self.with(&of_kind(Kind::Experts));
        self = if resident.excess() <= 0.0 { resident } else { self.with_cache() };
        stages.push(self.clone());

        // A lookup reads one row, so the table is worth no memory that anything else could use.
        let whole = self.with(&of_kind(Kind::Embedding));
        let free = whole.plan().memory(self.gpu).weight_bytes == self.plan().memory(self.gpu).weight_bytes;
        if (free || whole.homes.iter().all(|&home| home == self.gpu)) && whole.excess() <= 0.0 {
            stages.push(whole);
        }
        stages.dedup_by(|a, b| (&a.homes, &a.cache) == (&b.homes, &b.cache));
        stages.into_iter().map(|stage| stage.plan())
    }

    /// The blocks that save the most time together, with the embedding and without. No plan has been checked.
    pub fn searched(&self) -> impl Iterator<Item = Plan> {
        let (all, bare, card) = (blocks(self.graph), self.plan(), &self.hardware[self.gpu]);
        let (embedding, chain): (Vec<&Block>, _) = all.iter().partition(|block| block.kind == Kind::Embedding);
        let items: Vec<Item> = chain.iter().map(|block| self.item(block, &bare)).collect();
        let stream = self.graph.nodes[0].outputs[0];
        let visit_s = card.link.map_or(0.0, |link| {
            let seconds = |load: &Load| link.latency_s + 2.0 * bare.value_bytes(stream, load) / link.bytes_per_s;
            Load::typical_seconds(&self.limits, seconds)
        });
        let with = |indices: &[usize]| self.with(&indices.iter().map(|&index| chain[index]).collect::<Vec<_>>());
        let excess =
            |indices: &[usize]| with(indices).plan().memory(self.gpu).total_bytes().saturating_sub(card.budget_bytes);
        let best = Choices::new(&items, visit_s, card.budget_bytes).best(excess).map(|indices| with(&indices));
        // One run of blocks at either end needs a single lane, and so half the scratch that the search expects.
        let (forwards, backwards): (Vec<_>, Vec<_>) = (all.iter().collect(), all.iter().rev().collect());
        let ends = [forwards, backwards].map(|run| self.with_most(&run));
        best.map(|best| [best.with(&embedding), best]).into_iter().flatten().chain(ends).map(|each| each.plan())
    }

    /// What moving a block out of a `bare` plan would save, and take.
    fn item(&self, block: &Block, bare: &Plan) -> Item {
        let moves = |id: &&NodeId| self.pinned[id.0].is_none() && gpu_runs(self.graph, &self.graph[**id]).is_ok();
        let (mut gain_s, mut bytes) = (0.0, 0u64);
        for &id in block.nodes.iter().filter(moves) {
            let saved =
                |load: &Load| bare.node_seconds(id, DeviceId::HOST, load) - bare.node_seconds(id, self.gpu, load);
            gain_s += Load::typical_seconds(&self.limits, saved);
            let op = &self.graph[id].op;
            let weights: u64 = op.tensors().into_iter().map(|tensor| self.graph[tensor].bytes()).sum();
            bytes = bytes.saturating_add(weights).saturating_add(bare.cache_bytes(op) as u64);
        }
        // The end of the last layer runs on the wanted rows alone, and so needs less scratch than its kind.
        let narrow = block.nodes.iter().filter(|&&id| self.graph[self.graph[id].outputs[0]].rows == Rows::Wanted);
        let kind = match narrow.count() {
            0 => block.kind as usize,
            count if count == block.nodes.len() => Kind::Head as usize,
            _ => KINDS - 1,
        };
        Item { gain_s, bytes, kind }
    }

    fn plan(&self) -> Plan {
        let (graph, homes) = self.cache.lower(self.graph, &self.homes, self.gpu);
        Plan::unchecked(graph, self.hardware.clone(), self.limits.clone(), homes, self.cache.clone())
    }

    fn excess(&self) -> f64 {
        self.plan().excess(self.gpu)
    }

    /// With these blocks on the GPU too.
    fn with(&self, blocks: &[&Block]) -> Self {
        let mut more = self.clone();
        // The sums of a block whose tensors are all pinned to the host would cross the bus for nothing.
        let stays = |id: &NodeId| self.pinned[id.0] == Some(DeviceId::HOST) || self.graph[*id].op.tensors().is_empty();
        for &id in blocks.iter().filter(|block| !block.nodes.iter().all(stays)).flat_map(|block| &block.nodes) {
            let runs = gpu_runs(self.graph, &self.graph[id]).is_ok();
            more.homes[id.0] = self.pinned[id.0].unwrap_or(if runs { self.gpu } else { DeviceId::HOST });
        }
        more
    }

    /// With as many of these blocks as fit, from the first on.
    fn with_most(&self, blocks: &[&Block]) -> Self {
        self.with(&blocks[..largest(blocks.len(), |count| self.with(&blocks[..count]).excess())])
    }

    /// The blocks of experts that are free to move, and whose router is on the GPU.
    fn cacheable(&self) -> Vec<(NodeId, Gated)> {
        let mut on_gpu = vec![false; self.graph.values.len()];
        let mut found = Vec::new();
        for (index, node) in self.graph.nodes.iter().enumerate() {
            node.outputs.iter().for_each(|output| on_gpu[output.0] = self.homes[index] == self.gpu);
            let Op::Experts(gated) = node.op else { continue };
            if self.pinned[index].is_none() && on_gpu[node.inputs[1].0] && gpu_runs(self.graph, node).is_ok() {
                found.push((NodeId(index), gated));
            }
        }
        found
    }

    /// With `total` slots dealt evenly to the blocks. One that gets a slot for every expert holds them for good.
    fn with_slots(&self, blocks: &[(NodeId, Gated)], total: usize) -> Self {
        let mut more = self.clone();
        for (index, &(id, gated)) in blocks.iter().enumerate() {
            match dealt(total, index, blocks.len()) {
                0 => {}
                slots if slots >= self.graph[gated.gate].matrices => more.homes[id.0] = self.gpu,
                slots => _ = more.cache.slots.insert(gated.gate, slots),
            }
        }
        more
    }

    fn with_cache(mut self) -> Self {
        let blocks = self.cacheable();
        let Some(&(_, first)) = blocks.first() else { return self };
        let spare = self.hardware[self.gpu].budget_bytes.saturating_sub(self.plan().memory(self.gpu).total_bytes());
        let expert = blocks.iter().map(|&(_, gated)| slot_bytes(self.graph, gated)).fold(1, usize::max);
        let experts = blocks.iter().map(|&(_, gated)| self.graph[gated.gate].matrices).fold(1, usize::max);
        // The buffers may take a quarter of what is spare.
        let affordable = (spare / (4 * ExpertCache::WAVES * expert) as u64) as usize;
        self.cache.wave_bytes = expert * (WAVE_BYTES / expert).clamp(1, experts).min(affordable);

        let scratch = |filling: &Self| filling.with_slots(&blocks, blocks.len()).plan().memory(self.gpu).scratch_bytes;
        let longer = longer_batches(&self.limits).map(|limits| Filling { limits, ..self.clone() });
        let longer = longer.filter(|longer| scratch(longer).saturating_sub(scratch(&self)) <= spare / 8);
        let pays = |filling: &Self| filling.with_slots(&blocks, blocks.len()).plan().streams(first, self.gpu);
        let streaming = longer.chain([self.clone()]).find(pays);
        let plain = Filling { cache: ExpertCache::default(), ..self };
        let base = streaming.unwrap_or(plain.clone());
        let total = largest(blocks.len() * experts, |total| base.with_slots(&blocks, total).excess());
        if total > 0 { base.with_slots(&blocks, total) } else { plain }
    }
}
