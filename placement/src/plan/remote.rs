//! The plans of a cluster's other ranks, which rank 0's plan contains.

use crate::{GraphId, Node, NodeId, Placement, Plan, RankSplit, Segment};

/// The plan of a rank other than 0.
#[derive(Clone, Debug)]
pub struct RankPlan {
    /// The plan of its slice of the program.
    pub plan: Plan,
    /// What [`RankSplit::lower`] makes that plan from, on the rank itself.
    pub placement: Placement,
}

/// How a model is split over a cluster, with the plan of every rank but 0.
#[derive(Debug)]
pub(crate) struct RemotePlans {
    pub split: RankSplit,
    /// In the order of [`RankSplit::other_ranks`].
    pub parts: Vec<RankPlan>,
    /// For each graph of the parts, the node with which its job begins.
    pub job_starts: Vec<NodeId>,
}

impl Plan {
    /// How it divides the model between machines, if it does.
    pub fn split(&self) -> Option<&RankSplit> {
        self.remote.as_ref().map(|remote| &remote.split)
    }

    /// The plans of the other ranks.
    pub fn parts(&self) -> &[RankPlan] {
        self.remote.as_ref().map_or(&[], |remote| &remote.parts)
    }

    /// Itself, and then the plans of the other ranks that it uses, in order of rank.
    pub fn machines(&self) -> Vec<&Plan> {
        let mut plans: Vec<&Plan> = self.parts().iter().map(|part| &part.plan).chain([self]).collect();
        plans.sort_by_key(|plan| plan.hardware.rank());
        plans
    }

    /// The plan of one rank.
    pub fn of_rank(&self, rank: usize) -> &Plan {
        let mut others = self.parts().iter().map(|part| &part.plan);
        others.find(|plan| plan.hardware.rank() == rank).unwrap_or(self)
    }

    /// The nodes that this machine runs itself, in order.
    pub fn local_nodes(&self) -> impl Iterator<Item = &Node> {
        let wire = self.hardware.wire();
        self.program.nodes().iter().zip(&self.homes).filter(move |&(_, &home)| Some(home) != wire).map(|(node, _)| node)
    }

    /// The graph that other ranks run for `segment`, if it is on the wire.
    pub fn remote_graph(&self, segment: &Segment) -> Option<GraphId> {
        let remote = self.remote.as_ref().filter(|_| self.hardware.wire() == Some(segment.device))?;
        let origin = self.origins[segment.nodes[0].0];
        Some(GraphId(remote.job_starts.partition_point(|&start| start <= origin) - 1))
    }
}
