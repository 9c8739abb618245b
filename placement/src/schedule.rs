//! Cuts a placed graph into segments, and gives every value its place in memory.

use std::mem::replace;

use crate::{
    DeviceId, Graph, Limits, NodeId, ValueId,
    layout::{Lifetime, pack},
};

/// A GPU may run this many neighbouring nodes as one kernel, so their values must not share memory.
const FUSED_NODES: usize = 3;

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
    /// Values that it copies into mailboxes, the logits among them.
    pub sends: Vec<Transfer>,
    /// The earlier segments that must have ended: those it receives from, and its device's last.
    pub after: Vec<usize>,
}

/// Where one device keeps the values of one batch.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Arena {
    /// By value.
    offsets: Vec<Option<usize>>,
    /// Its size.
    pub bytes: usize,
}

impl Arena {
    /// The first byte of a value that the device reads or writes. Rows are dense.
    pub fn offset(&self, value: ValueId) -> usize {
        self.offsets[value.0].expect("the device uses the value")
    }
}

/// The order of work and the layout of its values.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Schedule {
    /// Each follows those it waits for. The last one sends the logits.
    pub segments: Vec<Segment>,
    /// One per device. A device holds one copy for each lane.
    pub arenas: Vec<Arena>,
    /// The size of each mailbox. The host holds one copy for each lane.
    pub mailbox_bytes: Vec<usize>,
    /// How many batches may be in flight at once.
    pub lanes: usize,
}

impl Schedule {
    /// Schedules `graph` with each node on the device that `homes` gives it.
    pub(crate) fn new(graph: &Graph, homes: &[DeviceId], devices: usize, limits: &Limits) -> Self {
        let mut segments = cut(graph, homes, devices);
        let mailbox_bytes = assign_mailboxes(graph, &mut segments, devices, limits);
        let arenas = (0..devices).map(|device| lay_out(graph, &segments, DeviceId(device), limits)).collect();
        // A second batch keeps one device busy while the first is on another.
        let lanes = if segments.len() > 2 { 2 } else { 1 };
        Schedule { segments, arenas, mailbox_bytes, lanes }
    }

    /// The mailbox in which the logits arrive.
    pub fn logits_mailbox(&self) -> usize {
        self.segments.last().expect("a schedule has segments").sends[0].mailbox
    }
}

/// A segment ends where the device changes, and before a node that needs something newly sent,
/// so that the nodes before it need not wait.
fn cut(graph: &Graph, homes: &[DeviceId], devices: usize) -> Vec<Segment> {
    let mut made_on = vec![DeviceId::HOST; graph.values.len()];
    let mut sent = vec![false; graph.values.len()];
    for (node, &home) in graph.nodes.iter().zip(homes) {
        for input in node.inputs.iter().filter(|input| made_on[input.0] != home) {
            sent[input.0] = true;
        }
        node.outputs.iter().for_each(|output| made_on[output.0] = home);
    }
    sent[graph.logits().0] = true;

    let mut segments: Vec<Segment> = Vec::new();
    let mut made_in = vec![0; graph.values.len()];
    let mut received = vec![vec![false; graph.values.len()]; devices];
    for (index, (node, &device)) in graph.nodes.iter().zip(homes).enumerate() {
        let foreign = node.inputs.iter().copied().filter(|input| made_on[input.0] != device);
        let arriving: Vec<ValueId> = foreign.filter(|input| !replace(&mut received[device.0][input.0], true)).collect();
        let continues = segments.last().is_some_and(|last| {
            last.device == device && arriving.iter().all(|value| last.after.contains(&made_in[value.0]))
        });
        if !continues {
            let previous = segments.iter().rposition(|segment| segment.device == device);
            let after = previous.into_iter().collect();
            segments.push(Segment { device, receives: Vec::new(), nodes: Vec::new(), sends: Vec::new(), after });
        }
        let current = segments.len() - 1;
        let segment = &mut segments[current];
        for value in arriving {
            segment.receives.push(Transfer { value, mailbox: 0 });
            if !segment.after.contains(&made_in[value.0]) {
                segment.after.push(made_in[value.0]);
            }
        }
        segment.nodes.push(NodeId(index));
        for &value in &node.outputs {
            made_in[value.0] = current;
            if sent[value.0] {
                segment.sends.push(Transfer { value, mailbox: 0 });
            }
        }
    }
    segments
}

/// Reuses a mailbox only when every reader of its last value is known to have ended.
fn assign_mailboxes(graph: &Graph, segments: &mut [Segment], devices: usize, limits: &Limits) -> Vec<usize> {
    let mut readers = vec![Vec::new(); graph.values.len()];
    for (index, segment) in segments.iter().enumerate() {
        segment.receives.iter().for_each(|transfer| readers[transfer.value.0].push((segment.device, index)));
    }
    // For each segment and device, all of that device's segments below this index have ended.
    let mut ended: Vec<Vec<usize>> = Vec::with_capacity(segments.len());
    let mut mailboxes: Vec<(usize, ValueId)> = Vec::new();
    let mut mailbox_of = vec![0; graph.values.len()];
    for index in 0..segments.len() {
        let mut known = vec![0; devices];
        for &earlier in &segments[index].after {
            known.iter_mut().zip(&ended[earlier]).for_each(|(known, &through)| *known = through.max(*known));
            let device = segments[earlier].device.0;
            known[device] = known[device].max(earlier + 1);
        }
        let segment = &mut segments[index];
        for transfer in &mut segment.sends {
            let bytes = limits.value_bytes(graph[transfer.value]);
            let free = mailboxes.iter().position(|&(size, held)| {
                size == bytes && readers[held.0].iter().all(|&(device, reader)| reader < known[device.0])
            });
            transfer.mailbox = free.unwrap_or(mailboxes.len());
            mailboxes.resize(mailboxes.len().max(transfer.mailbox + 1), (bytes, transfer.value));
            mailboxes[transfer.mailbox].1 = transfer.value;
            mailbox_of[transfer.value.0] = transfer.mailbox;
        }
        segment.receives.iter_mut().for_each(|transfer| transfer.mailbox = mailbox_of[transfer.value.0]);
        ended.push(known);
    }
    mailboxes.into_iter().map(|(bytes, _)| bytes).collect()
}

/// A device runs its segments in order, so its values' lifetimes lie on one line.
fn lay_out(graph: &Graph, segments: &[Segment], device: DeviceId, limits: &Limits) -> Arena {
    let (mut lifetimes, mut places, mut step) = (Vec::<Lifetime>::new(), vec![None; graph.values.len()], 0);
    let lingering = if device == DeviceId::HOST { 0 } else { FUSED_NODES - 1 };
    let mut take_step = |touched: &mut dyn Iterator<Item = &ValueId>| {
        for &value in touched {
            let place = *places[value.0].get_or_insert_with(|| {
                lifetimes.push(Lifetime { bytes: limits.value_bytes(graph[value]), steps: step..step });
                lifetimes.len() - 1
            });
            lifetimes[place].steps.end = step + 1 + lingering;
        }
        step += 1;
    };
    for segment in segments.iter().filter(|segment| segment.device == device) {
        take_step(&mut segment.receives.iter().map(|transfer| &transfer.value));
        segment.nodes.iter().for_each(|&id| take_step(&mut graph[id].inputs.iter().chain(&graph[id].outputs)));
        take_step(&mut segment.sends.iter().map(|transfer| &transfer.value));
    }
    let (offsets, bytes) = pack(&lifetimes);
    Arena { offsets: places.into_iter().map(|place| Some(offsets[place?])).collect(), bytes }
}
