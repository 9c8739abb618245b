//! Cuts out the part of a program that one rank of a cluster runs.

use std::{collections::BTreeSet, ops::Range, sync::Arc};

use crate::{Graph, GraphId, Port, Program, ValueId};

/// One graph of a rank's slice: consecutive nodes, with the values that the rank receives and sends for them.
pub(crate) struct SliceGraph {
    pub nodes: Range<usize>,
    pub inputs: BTreeSet<ValueId>,
    pub outputs: BTreeSet<ValueId>,
}

impl Program {
    /// A program with these graphs. Tensors, values and caches keep their ids.
    pub(crate) fn slice(self: &Arc<Self>, graphs: impl Iterator<Item = SliceGraph>) -> Program {
        let mut slice = self.without_nodes();
        slice.graphs.clear();
        slice.draft_kind = None;
        slice.whole = Some(Arc::clone(self));
        for (index, SliceGraph { nodes, inputs, outputs }) in graphs.enumerate() {
            let ports = |values: BTreeSet<ValueId>| values.into_iter().map(|value| (Port::Crossing, value)).collect();
            slice.graphs.push(Graph { inputs: ports(inputs), outputs: ports(outputs), nodes: 0..0 });
            slice.set_nodes(GraphId(index), self.nodes()[nodes].iter().cloned());
        }
        slice
    }

    /// The program that this is a slice of, or else itself.
    pub fn whole(&self) -> &Program {
        self.whole.as_deref().unwrap_or(self)
    }

    /// The graphs that a batch of text passes through: the text graph, or every graph of a slice.
    pub(crate) fn text_graphs(&self) -> impl Iterator<Item = GraphId> + use<> {
        let count = if self.whole.is_some() { self.graphs.len() } else { 1 };
        (0..count).map(GraphId)
    }

    /// The values that are made before the node `cut`, and read from there on.
    pub(crate) fn values_across(&self, cut: usize) -> BTreeSet<ValueId> {
        let (before, after) = self.nodes().split_at(cut);
        let read: BTreeSet<ValueId> = after.iter().flat_map(|node| &node.inputs).copied().collect();
        before.iter().flat_map(|node| &node.outputs).copied().filter(|value| read.contains(value)).collect()
    }
}
