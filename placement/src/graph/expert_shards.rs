//! Expert parallelism: rewrites a program so that each layer's experts are sharded over several ranks.

use std::{ops::Range, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{GatedFfn, GraphId, Node, NodeId, Op, Program, Tensor, TensorId, ValueId};

/// One rank's shard of every layer's experts.
///
/// Neighbouring shards may hold some of the same experts. Each batch's work can then be evened out between them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ExpertShard {
    /// The rank.
    pub rank: usize,
    /// The experts that it holds, as fractions of their number.
    pub held: Range<f64>,
    /// Its share of a batch's work on experts.
    pub share: f64,
    /// Its share while a prompt's batches overlap. Rank 0 then takes less, since it has all the other work.
    pub overlapped_share: f64,
}

impl ExpertShard {
    /// The indices of the experts that it holds, out of `count`. It holds at least one.
    pub fn experts(&self, count: usize) -> Range<usize> {
        let [start, end] = [self.held.start, self.held.end].map(|fraction| (fraction * count as f64).round() as usize);
        let start = start.min(count - 1);
        start..end.clamp(start + 1, count)
    }
}

/// A tensor that holds one shard of a stack of experts, or of their biases.
#[derive(Clone, Debug, PartialEq)]
pub struct ShardTensor {
    /// The model's tensor that it is cut from.
    pub whole: TensorId,
    /// The number of experts in that tensor.
    pub all_experts: usize,
    /// The shard that it holds.
    pub shard: ExpertShard,
    /// The number of shards.
    pub shards: usize,
}

impl ShardTensor {
    /// The indices of its experts in the model's tensor.
    pub fn experts(&self) -> Range<usize> {
        self.shard.experts(self.all_experts)
    }
}

impl Program {
    /// How many of its tensors are the model's own. The shards' tensors follow them.
    pub fn own_tensors(&self) -> usize {
        self.tensors().len() - self.shard_tensors.len()
    }

    /// The shard that a tensor holds, unless it is one of the model's own.
    pub fn shard_tensor(&self, tensor: TensorId) -> Option<&ShardTensor> {
        self.shard_tensors.get(tensor.0.checked_sub(self.own_tensors())?)
    }

    /// The model's own tensor that holds the weights of `tensor`.
    pub fn source_of(&self, tensor: TensorId) -> TensorId {
        self.shard_tensor(tensor).map_or(tensor, |subset| subset.whole)
    }

    /// The text graph's expert nodes that can be cut into this many shards.
    pub(crate) fn shardable(&self, shards: usize) -> impl Iterator<Item = (NodeId, GatedFfn)> {
        self[GraphId::TEXT].nodes.clone().map(NodeId).filter_map(move |id| {
            let Op::Experts(gated) = self[id].op else { return None };
            // An expert's biases need not begin a block of an integer format.
            let has_plain_biases = gated.biases.iter().flatten().all(|&bias| !self[bias].format.is_integer());
            (self[gated.gate].matrices >= shards && has_plain_biases).then_some((id, gated))
        })
    }

    /// A copy in which those nodes are sharded, and the rank of each of its nodes. The first shard is rank 0's.
    pub(crate) fn with_sharded_experts(&self, shards: &[ExpertShard]) -> (Program, Vec<usize>) {
        let shardable: Vec<_> = self.shardable(shards.len()).collect();
        let (mut sharded, mut ranks) = (self.without_nodes(), Vec::new());
        for (index, graph) in self.graphs().iter().enumerate() {
            let mut nodes = Vec::new();
            for id in graph.nodes.clone().map(NodeId) {
                match shardable.iter().find(|(each, _)| *each == id) {
                    Some(&(_, gated)) => {
                        let router = self.producer(id, 1).unwrap_or(id);
                        nodes.extend(sharded.shard_node(&self[id], &self[router], gated, shards));
                    }
                    None => nodes.push((self[id].clone(), 0)),
                }
            }
            ranks.extend(nodes.iter().map(|&(_, rank)| rank));
            sharded.set_nodes(GraphId(index), nodes.into_iter().map(|(node, _)| node));
        }
        (sharded, ranks)
    }

    /// The nodes that replace `whole`, each with its rank: a dispatch, each shard's experts, and the sums of their
    /// results. The sums join the unit of the `router`.
    fn shard_node(
        &mut self,
        whole: &Node,
        router: &Node,
        gated: GatedFfn,
        shards: &[ExpertShard],
    ) -> Vec<(Node, usize)> {
        let (x, choices, experts) = (whole.inputs[0], whole.inputs[1], self[gated.gate].matrices);
        let node = |op, inputs, outputs, unit| Node { op, inputs, outputs, caches: Vec::new(), unit };
        let taken: Vec<ValueId> = shards.iter().map(|_| self.add_value(self[choices])).collect();
        let results: Vec<ValueId> = shards.iter().map(|_| self.add_value(self[x])).collect();
        let assign = Op::ShardChoices { experts, shards: shards.to_vec() };
        let mut nodes = vec![(node(assign, vec![choices], taken.clone(), whole.unit), 0)];
        // Rank 0's own part comes last, so that the others can start at once.
        for index in (1..shards.len()).chain([0]) {
            let op = Op::Experts(self.add_shard_tensors(gated, &shards[index], shards.len()));
            nodes.push((node(op, vec![x, taken[index]], vec![results[index]], whole.unit), shards[index].rank));
        }
        let mut sum = results[0];
        for (index, &result) in results.iter().enumerate().skip(1) {
            let total = if index + 1 == shards.len() { whole.outputs[0] } else { self.add_value(self[x]) };
            nodes.push((node(Op::Add { scale: 1.0 }, vec![sum, result], vec![total], router.unit), 0));
            sum = total;
        }
        nodes
    }

    /// Adds the tensors of one shard of a layer's experts.
    fn add_shard_tensors(&mut self, gated: GatedFfn, shard: &ExpertShard, shards: usize) -> GatedFfn {
        let all_experts = self[gated.gate].matrices;
        let held = shard.experts(all_experts).len();
        let mut add = |whole: TensorId| {
            let tensor = self[whole].clone();
            let part = match tensor.matrices {
                1 => Tensor { columns: tensor.columns / all_experts * held, ..tensor },
                _ => Tensor { matrices: held, ..tensor },
            };
            Arc::make_mut(&mut self.shard_tensors).push(ShardTensor {
                whole,
                all_experts,
                shard: shard.clone(),
                shards,
            });
            self.add_tensor(part)
        };
        let up = add(gated.up);
        let gate = if gated.has_gate() { add(gated.gate) } else { up };
        GatedFfn { gate, up, down: add(gated.down), biases: gated.biases.map(|biases| biases.map(add)), ..gated }
    }
}
