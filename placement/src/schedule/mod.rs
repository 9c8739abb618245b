//! Cuts a placed graph into segments, and gives every value its place in memory.

mod arena;
mod mailboxes;
mod packing;

use std::ops::Range;

pub use arena::Arena;
pub(crate) use arena::lay_out;
pub use packing::ALIGNMENT;

use self::mailboxes::MailboxAllocator;
use crate::{DeviceId, Graph, GraphId, Limits, NodeId, Port, Program, ValueId};

/// A value on its way between devices, and the host buffer that carries it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transfer {
    /// What is carried.
    pub value: ValueId,
    /// An index into [`Schedule::mailbox_bytes`].
    pub mailbox: usize,
}

/// A run of nodes on one device. It receives, computes, then sends.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Segment {
    /// Where it runs.
    pub device: DeviceId,
    /// Values that it copies from mailboxes into its device's arena.
    pub receives: Vec<Transfer>,
    /// In the order in which they run.
    pub nodes: Vec<NodeId>,
    /// Values that it copies into mailboxes, the graph's outputs among them.
    pub sends: Vec<Transfer>,
    /// The earlier segments that must have ended: those it receives from, and its device's last.
    pub after: Vec<usize>,
    /// The segment that must have ended in the batch before: the last that uses any of its caches, or else itself.
    pub after_previous: usize,
    /// Whether it is its device's first in its graph.
    pub is_first: bool,
    /// Whether it is its device's last in its graph.
    pub is_last: bool,
}

/// One graph's part of the schedule: its segments, and the mailboxes of its inputs and outputs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GraphPass {
    /// Indices into [`Schedule::segments`].
    pub segments: Range<usize>,
    /// The mailboxes that its caller fills.
    pub inputs: Vec<(Port, Transfer)>,
    /// The mailboxes that its caller may read once all its segments have ended.
    pub outputs: Vec<(Port, Transfer)>,
}

/// A plan's segments in running order, and the memory layout of the values between them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Schedule {
    /// Those of each graph in turn. Each follows those it waits for.
    pub segments: Vec<Segment>,
    /// One for each graph. Batches that are in flight together must be of one graph.
    pub passes: Vec<GraphPass>,
    /// One per device. A device holds one copy for each batch in flight.
    pub arenas: Vec<Arena>,
    /// The size of each mailbox. The host holds one copy for each batch in flight.
    pub mailbox_bytes: Vec<usize>,
    /// How many batches may be in flight at once.
    pub batches_in_flight: usize,
}

impl Schedule {
    /// Schedules `program` with each node on the device that `homes` gives it.
    pub(crate) fn new(program: &Program, homes: &[DeviceId], devices: usize, limits: &Limits, depth: usize) -> Self {
        let (mut segments, mut passes, mut mailboxes) =
            (Vec::new(), Vec::new(), MailboxAllocator::new(program, limits));
        for (index, graph) in program.graphs().iter().enumerate() {
            let mut outputs = graph.outputs.clone();
            let is_needed = |port: Port| match port {
                Port::Crossing => true,
                Port::Features if program.drafts_from_features() => true,
                _ => limits.outputs.contains(&port),
            };
            outputs.retain(|&(port, _)| GraphId(index) != GraphId::TEXT || is_needed(port));
            let first = segments.len();
            cut(program, &Graph { outputs: outputs.clone(), ..graph.clone() }, homes, devices, &mut segments);
            order_batches(program, &mut segments, first);
            passes.push(mailboxes.assign(&mut segments, first, devices, [&graph.inputs, &outputs]));
        }
        let arenas = (0..devices).map(|device| lay_out(program, &segments, DeviceId(device), limits)).collect();
        // A second batch keeps one device busy while the first is on another.
        let batches_in_flight = depth.max(if passes[0].segments.len() > 2 { 2 } else { 1 });
        Schedule { segments, passes, arenas, mailbox_bytes: mailboxes.bytes, batches_in_flight }
    }

    /// The segments of one graph.
    pub fn segments_of(&self, graph: GraphId) -> &[Segment] {
        &self.segments[self.passes[graph.0].segments.clone()]
    }

    /// How one of a graph's outputs is delivered, if it is.
    pub fn output(&self, graph: GraphId, port: Port) -> Option<Transfer> {
        self.passes[graph.0].outputs.iter().find(|(each, _)| *each == port).map(|&(_, transfer)| transfer)
    }
}

/// Appends a graph's segments. One ends where the device changes, and before a node that needs something newly sent,
/// so that the nodes before it need not wait.
fn cut(program: &Program, graph: &Graph, homes: &[DeviceId], devices: usize, segments: &mut Vec<Segment>) {
    let values = program.values().len();
    // The segment that makes each value. An input has none.
    let mut made_in: Vec<Option<usize>> = vec![None; values];
    let mut is_on = vec![vec![false; values]; devices];
    let mut is_sent = vec![false; values];
    let mut last_of_device: Vec<Option<usize>> = vec![None; devices];
    let first = segments.len();
    for id in graph.nodes.clone().map(NodeId) {
        let (node, device) = (&program[id], homes[id.0]);
        let is_here = &mut is_on[device.0];
        let arriving = node.inputs.iter().filter(|input| !is_here[input.0]);
        let mut senders = arriving.filter_map(|value| made_in[value.0]);
        let last = segments[first..].last();
        let joins_last =
            last.is_some_and(|last| last.device == device && senders.all(|sender| last.after.contains(&sender)));
        if !joins_last {
            let previous = last_of_device[device.0].replace(segments.len());
            segments.push(Segment::new(device, segments.len(), previous));
        }
        let current = segments.len() - 1;
        let segment = &mut segments[current];
        for &value in &node.inputs {
            if !is_here[value.0] {
                (is_here[value.0], is_sent[value.0]) = (true, true);
                segment.receives.push(Transfer { value, mailbox: 0 });
                let sender = made_in[value.0].filter(|sender| !segment.after.contains(sender));
                segment.after.extend(sender);
            }
        }
        segment.nodes.push(id);
        for output in &node.outputs {
            (is_here[output.0], made_in[output.0]) = (true, Some(current));
        }
    }
    for (_, value) in &graph.outputs {
        is_sent[value.0] = true;
    }
    for value in (0..values).filter(|&value| is_sent[value]) {
        if let Some(sender) = made_in[value] {
            segments[sender].sends.push(Transfer { value: ValueId(value), mailbox: 0 });
        }
    }
    for last in last_of_device.into_iter().flatten() {
        segments[last].is_last = true;
    }
}

impl Segment {
    fn new(device: DeviceId, index: usize, previous: Option<usize>) -> Segment {
        Segment {
            device,
            receives: Vec::new(),
            nodes: Vec::new(),
            sends: Vec::new(),
            after: Vec::from_iter(previous),
            after_previous: index,
            is_first: previous.is_none(),
            is_last: false,
        }
    }
}

/// A batch may write to pages that the one before it has left, so every reader of that cache must have ended there.
fn order_batches(program: &Program, segments: &mut [Segment], first: usize) {
    let mut last_user: Vec<Option<usize>> = vec![None; program.caches().len()];
    for (index, segment) in segments.iter_mut().enumerate().skip(first).rev() {
        for cache in segment.nodes.iter().flat_map(|&id| &program[id].caches) {
            let last = *last_user[cache.0].get_or_insert(index);
            segment.after_previous = segment.after_previous.max(last);
        }
    }
}
