//! Groups a program's nodes into the sets that the search moves together: units, joined where they share a cache.

use std::collections::{BTreeMap, BTreeSet};

use super::FixedPlacement;
use crate::{Node, NodeId, Program, Role, Unit, UnitKind};

/// Nodes that the search moves to a device together.
pub(super) struct NodeGroup {
    pub kind: UnitKind,
    /// The index of its span: one layer, or several that share a cache. The embedding lies in the first span, and the
    /// head in the last.
    pub span: usize,
    pub nodes: Vec<NodeId>,
}

/// The groups of the nodes that are free to move, in the order of their first nodes.
pub(super) fn of(program: &Program, fixed: &FixedPlacement) -> Vec<NodeGroup> {
    let is_free = |index: usize| fixed.is_free(program, NodeId(index));
    let layers = program.nodes().iter().filter_map(|node| node.unit.layer).max().map_or(1, |last| last + 1);
    let own_layers = program.nodes().iter().enumerate().filter(|&(index, _)| is_free(index));
    let lowest = own_layers.filter_map(|(_, node)| node.unit.layer).min().unwrap_or(layers - 1);
    let layer_of = |unit: Unit| unit.layer.unwrap_or(if unit.kind == UnitKind::Head { layers - 1 } else { lowest });
    let mut units = units(program);

    // Units that share a cache take the name of the earliest, and no card's run may end between them.
    let mut begins_span = vec![true; layers];
    let mut first_user = vec![None; program.caches().len()];
    for (index, node) in program.nodes().iter().enumerate() {
        for cache in &node.caches {
            let (first, own) = (units[*first_user[cache.0].get_or_insert(index)], units[index]);
            if first != own {
                let (earlier, later) = (first.min(own), first.max(own));
                for unit in units.iter_mut().filter(|unit| **unit == later) {
                    *unit = earlier;
                }
                for begins in begins_span.iter_mut().take(layer_of(later) + 1).skip(layer_of(earlier) + 1) {
                    *begins = false;
                }
            }
        }
    }

    let span_starts: Vec<usize> = (lowest..layers).filter(|&layer| begins_span[layer]).collect();
    let (mut groups, mut group_of) = (Vec::<NodeGroup>::new(), BTreeMap::new());
    for (index, unit) in units.into_iter().enumerate().filter(|&(index, _)| is_free(index)) {
        let group = *group_of.entry(unit).or_insert(groups.len());
        if group == groups.len() {
            let span = span_starts.partition_point(|&start| start <= layer_of(unit)) - 1;
            groups.push(NodeGroup { kind: unit.kind, span, nodes: Vec::new() });
        }
        groups[group].nodes.push(NodeId(index));
    }
    groups
}

/// Each node's unit. A feed-forward unit that only routes and sums is too small to stand alone, and joins attention.
fn units(program: &Program) -> Vec<Unit> {
    let is_dense = |node: &&Node| node.op.matrices().iter().any(|&tensor| program[tensor].role == Role::Ffn);
    let dense: BTreeSet<Unit> = program.nodes().iter().filter(is_dense).map(|node| node.unit).collect();
    let joined = |unit: Unit| match unit.kind {
        UnitKind::FeedForward if !dense.contains(&unit) => Unit { kind: UnitKind::Attention, ..unit },
        _ => unit,
    };
    program.nodes().iter().map(|node| joined(node.unit)).collect()
}
