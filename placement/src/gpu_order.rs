//! Orders the nodes of a split plan, so that the GPU has work while the host runs experts.

use crate::{DeviceId, Node, Op, Rows, Value, ValueId};

/// Puts off whatever only sums up or trims the result of experts that `gpu` routed to the host, until it is needed.
/// Cached experts, shared experts and the dense path beside a shortcut then run while the host does.
///
/// The host's experts are put off too where they have only the wanted rows, which is in the last layer. That gives up
/// one overlap, and keeps a token at two submissions for each layer.
pub(crate) fn overlapped(placed: Vec<(Node, DeviceId)>, values: &[Value], gpu: DeviceId) -> Vec<(Node, DeviceId)> {
    let (mut ordered, mut put_off) = (Vec::with_capacity(placed.len()), Vec::new());
    // Values that the GPU makes, and those that wait for the host's experts.
    let (mut on_gpu, mut awaited) = (vec![false; values.len()], Vec::<ValueId>::new());
    for (node, home) in placed {
        let is_split = matches!(node.op, Op::Experts(_)) && home != gpu && on_gpu[node.inputs[1].0];
        let waits = node.inputs.iter().any(|input| awaited.contains(input));
        let can_wait = waits && matches!(node.op, Op::Add { .. } | Op::KeepWanted);
        if waits && !can_wait {
            ordered.append(&mut put_off);
            awaited.clear();
        }
        node.outputs.iter().for_each(|output| on_gpu[output.0] = home == gpu);
        if is_split || can_wait {
            awaited.extend(node.outputs.iter().copied());
        }
        let is_last = is_split && values[node.outputs[0].0].rows == Rows::Wanted;
        if can_wait || is_last { &mut put_off } else { &mut ordered }.push((node, home));
    }
    ordered.append(&mut put_off);
    ordered
}
