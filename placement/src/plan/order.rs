//! Reorders a graph's nodes, so that the router's device has work while another device runs experts.

use crate::{DeviceId, Node, NodeId, Op, Program, Rows, ValueId};

/// A node with its device.
pub(super) struct PlacedNode {
    pub node: Node,
    pub home: DeviceId,
    /// The model's node that it does the work of.
    pub origin: NodeId,
}

/// Defers each node that only sums or trims the result of experts on another device than their router's, until its own
/// result is needed. The router's own experts, shared experts and the dense path beside a shortcut run meanwhile.
///
/// The host's experts are deferred too where they have only the wanted rows, which is in the last layer. That gives up
/// one overlap, and keeps a token at two submissions to a GPU for each layer.
pub(super) fn overlapped(placed: Vec<PlacedNode>, program: &Program) -> Vec<PlacedNode> {
    let (mut ordered, mut deferred) = (Vec::with_capacity(placed.len()), Vec::new());
    let mut made_on = vec![DeviceId::HOST; program.values().len()];
    let mut awaited = Vec::<ValueId>::new();
    for each in placed {
        let PlacedNode { node, home, .. } = &each;
        let is_away = matches!(node.op, Op::Experts(_)) && made_on[node.inputs[1].0] != *home;
        let waits = node.inputs.iter().any(|input| awaited.contains(input));
        let can_wait = waits && matches!(node.op, Op::Add { .. } | Op::KeepWanted);
        if waits && !can_wait {
            ordered.append(&mut deferred);
            awaited.clear();
        }
        for output in &node.outputs {
            made_on[output.0] = *home;
        }
        if is_away || can_wait {
            awaited.extend(&node.outputs);
        }
        let is_last = is_away && *home == DeviceId::HOST && program[node.outputs[0]].rows == Rows::Wanted;
        if can_wait || is_last {
            deferred.push(each);
        } else {
            ordered.push(each);
        }
    }
    ordered.append(&mut deferred);
    ordered
}
