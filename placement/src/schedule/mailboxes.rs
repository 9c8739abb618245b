//! Assigns mailboxes: the host buffers that carry values between devices.

use crate::{DeviceId, GraphPass, Limits, Port, Program, Segment, Transfer, ValueId};

/// Assigns the mailboxes of one graph after another, and reuses them where it can.
pub(super) struct MailboxAllocator<'a> {
    program: &'a Program,
    limits: &'a Limits,
    /// The size of each.
    pub bytes: Vec<usize>,
    /// Those of earlier graphs that the current one has not taken. Two graphs are never in flight together.
    spare: Vec<usize>,
}

impl<'a> MailboxAllocator<'a> {
    pub fn new(program: &'a Program, limits: &'a Limits) -> Self {
        MailboxAllocator { program, limits, bytes: Vec::new(), spare: Vec::new() }
    }

    fn add(&mut self, value: ValueId) -> usize {
        let bytes = self.limits.value_bytes(self.program[value]);
        if let Some(index) = self.spare.iter().position(|&mailbox| self.bytes[mailbox] == bytes) {
            return self.spare.remove(index);
        }
        self.bytes.push(bytes);
        self.bytes.len() - 1
    }

    /// Fills in the mailboxes of one graph, whose segments begin at `first`. Each port has one to itself.
    /// Any other is reused when every reader of its last value is known to have ended.
    pub fn assign(
        &mut self,
        all: &mut [Segment],
        first: usize,
        devices: usize,
        ports: [&[(Port, ValueId)]; 2],
    ) -> GraphPass {
        self.spare = (0..self.bytes.len()).collect();
        let values = self.program.values().len();
        let mut mailbox_of: Vec<Option<usize>> = vec![None; values];
        let [inputs, outputs] = ports.map(|ports| {
            let mut transfer = |value: ValueId| Transfer {
                value,
                mailbox: *mailbox_of[value.0].get_or_insert_with(|| self.add(value)),
            };
            ports.iter().map(|&(port, value)| (port, transfer(value))).collect()
        });
        let mut readers: Vec<Vec<(DeviceId, usize)>> = vec![Vec::new(); values];
        for (index, segment) in all.iter().enumerate().skip(first) {
            for transfer in &segment.receives {
                readers[transfer.value.0].push((segment.device, index));
            }
        }

        // For each segment and device, all of that device's segments below this index have ended.
        let mut ended: Vec<Vec<usize>> = vec![Vec::new(); first];
        // Each reusable mailbox, with its last value.
        let mut reusable: Vec<Transfer> = Vec::new();
        for index in first..all.len() {
            let mut known = vec![0; devices];
            for &earlier in &all[index].after {
                for (known, &through) in known.iter_mut().zip(&ended[earlier]) {
                    *known = through.max(*known);
                }
                let device = all[earlier].device.0;
                known[device] = known[device].max(earlier + 1);
            }
            let Segment { sends, receives, .. } = &mut all[index];
            for value in sends.iter().map(|transfer| transfer.value) {
                if mailbox_of[value.0].is_some() {
                    continue;
                }
                let bytes = self.limits.value_bytes(self.program[value]);
                let is_read = |held: ValueId| readers[held.0].iter().all(|&(device, reader)| reader < known[device.0]);
                let free = reusable.iter().position(|held| self.bytes[held.mailbox] == bytes && is_read(held.value));
                let mailbox = match free {
                    Some(free) => reusable.remove(free).mailbox,
                    None => self.add(value),
                };
                reusable.push(Transfer { value, mailbox });
                mailbox_of[value.0] = Some(mailbox);
            }
            for transfer in sends.iter_mut().chain(receives) {
                transfer.mailbox = mailbox_of[transfer.value.0].expect("a value is sent before it is received");
            }
            ended.push(known);
        }
        GraphPass { segments: first..all.len(), inputs, outputs }
    }
}
