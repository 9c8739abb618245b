//! The two ways to split a model over machines: pipeline parallelism by layers, and expert parallelism.

use std::{fmt, str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{ExpertShard, Hardware, Limits, NodeId, Placement, Plan, PlanError, Program, graph::SliceGraph, lower};

/// Whether a model is split over machines by layers or by experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SplitKind {
    /// A run of layers. That adds memory, and lets a prompt's batches and several answers overlap.
    Layers,
    /// A share of each layer's experts. That adds bandwidth, and takes a round trip for every layer.
    Experts,
}

impl fmt::Display for SplitKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            SplitKind::Layers => "layers",
            SplitKind::Experts => "experts",
        })
    }
}

impl FromStr for SplitKind {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut kinds = [SplitKind::Layers, SplitKind::Experts].into_iter();
        let named = kinds.find(|kind| kind.to_string().eq_ignore_ascii_case(text));
        named.ok_or_else(|| format!("`{text}` is neither layers nor experts"))
    }
}

/// A pipeline stage: the consecutive layers that one rank runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PipelineStage {
    /// The rank.
    pub rank: usize,
    /// The first node of the next stage.
    pub end: usize,
}

/// Which layers, or which experts, each rank of a cluster runs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum RankSplit {
    /// A batch passes through these stages in turn. Rank 0 has the rest, so the logits are made where they are needed.
    Layers(Vec<PipelineStage>),
    /// Rank 0 has the first of these shards, and everything but routed experts.
    Experts(Vec<ExpertShard>),
}

impl RankSplit {
    /// Which of the two it is.
    pub fn kind(&self) -> SplitKind {
        match self {
            RankSplit::Layers(_) => SplitKind::Layers,
            RankSplit::Experts(_) => SplitKind::Experts,
        }
    }

    /// The ranks that it uses besides rank 0.
    pub fn other_ranks(&self) -> Vec<usize> {
        match self {
            RankSplit::Layers(stages) => stages.iter().map(|stage| stage.rank).collect(),
            RankSplit::Experts(shards) => shards[1..].iter().map(|shard| shard.rank).collect(),
        }
    }

    /// The routes along which a job leaves rank 0 and comes back, all at once. Each lists the ranks that it passes.
    pub fn routes(&self) -> Vec<Vec<usize>> {
        match self {
            RankSplit::Layers(_) => vec![self.other_ranks()],
            RankSplit::Experts(_) => self.other_ranks().into_iter().map(|rank| vec![rank]).collect(),
        }
    }

    /// The plan of the slice of `model` that the rank of `hardware` runs. The split must have been made for `model`.
    pub fn lower(
        &self,
        model: &Program,
        hardware: &Hardware,
        limits: &Limits,
        placement: &Placement,
    ) -> Result<Plan, PlanError> {
        lower(&self.assign_ranks(model).slice(hardware.rank()), hardware, limits, placement)
    }

    pub(crate) fn assign_ranks(&self, model: &Program) -> RankedProgram {
        let (program, ranks) = match self {
            RankSplit::Experts(shards) => model.with_sharded_experts(shards),
            RankSplit::Layers(stages) => {
                let rank_of = |node| stages.iter().find(|stage| node < stage.end).map_or(0, |stage| stage.rank);
                (model.clone(), (0..model.nodes().len()).map(rank_of).collect())
            }
        };
        RankedProgram { program: Arc::new(program), ranks, kind: self.kind() }
    }
}

/// A model's program with a rank for each node.
pub(crate) struct RankedProgram {
    pub program: Arc<Program>,
    pub ranks: Vec<usize>,
    kind: SplitKind,
}

impl RankedProgram {
    /// The program of a rank other than 0. It has a graph for each job that a batch sends over the wire.
    pub fn slice(&self, rank: usize) -> Program {
        let program = &self.program;
        let (mut start, mut graphs) = (0, Vec::new());
        for run in self.ranks.chunk_by(|a, b| a == b) {
            let nodes = start..start + run.len();
            start = nodes.end;
            if run[0] != rank {
                continue;
            }
            let [inputs, outputs] = match self.kind {
                // What a later stage needs of an earlier one passes through those between.
                SplitKind::Layers => [nodes.start, nodes.end].map(|cut| program.values_across(cut)),
                SplitKind::Experts => {
                    let node = &program[NodeId(nodes.start)];
                    [&node.inputs, &node.outputs].map(|values| values.iter().copied().collect())
                }
            };
            graphs.push(SliceGraph { nodes, inputs, outputs });
        }
        program.slice(graphs.into_iter())
    }

    /// The first node of each job that a batch sends over the wire.
    pub fn job_starts(&self) -> Vec<NodeId> {
        let starts_job = |&node: &usize| self.ranks[node] != 0 && (node == 0 || self.ranks[node - 1] == 0);
        (0..self.ranks.len()).filter(starts_job).map(NodeId).collect()
    }
}
