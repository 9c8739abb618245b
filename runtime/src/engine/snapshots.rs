//! Exports a sequence's KV cache and recurrent states from the devices as bytes, and imports them again.

use std::collections::BTreeSet;

use offload_backends::CacheItem;
use offload_placement::{CacheId, DeviceId, GraphId};

use super::{Engine, EngineError, SequenceId};

/// A part of a sequence's cache that is exported as one. Its bytes suit only the same devices, with the same caches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CachePart {
    /// The full KV page with this number, in every cache that sees the whole context.
    Page(usize),
    /// What else it takes to go on from the sequence's end: a last page that is not full, windows and states.
    End,
}

impl Engine {
    /// Each of the text graph's caches, with its device.
    pub(crate) fn text_caches(&self) -> BTreeSet<(DeviceId, CacheId)> {
        let (program, homes) = (self.plan.program(), self.plan.homes());
        let nodes = program[GraphId::TEXT].nodes.clone();
        nodes.flat_map(|node| program.nodes()[node].caches.iter().map(move |&cache| (homes[node], cache))).collect()
    }

    /// The pages and state slots that make up a part, by device and in the order of their bytes.
    fn items(&self, sequence: SequenceId, part: CachePart) -> Vec<(DeviceId, Vec<CacheItem>)> {
        let mut all: Vec<(DeviceId, Vec<CacheItem>)> = Vec::new();
        for (device, cache) in self.text_caches() {
            if all.last().is_none_or(|(last, _)| *last != device) {
                all.push((device, Vec::new()));
            }
            let (kind, items) = (self.plan.program()[cache], &mut all.last_mut().expect("it was pushed").1);
            let indices = self.memories[GraphId::TEXT].indices_of(sequence, kind, part);
            let bytes = kind.item_bytes(self.plan.limits().kv_format);
            items.extend(indices.into_iter().map(|index| CacheItem { cache, index: index as usize, bytes }));
        }
        all
    }

    /// The size of a part of a sequence that exists.
    pub(crate) fn part_bytes(&self, sequence: SequenceId, part: CachePart) -> usize {
        self.items(sequence, part).iter().flat_map(|(_, items)| items).map(|item| item.bytes).sum()
    }

    /// Appends a part to `bytes`.
    pub(crate) fn export(
        &mut self,
        sequence: SequenceId,
        part: CachePart,
        bytes: &mut Vec<u8>,
    ) -> Result<(), EngineError> {
        self.check_not_failed()?;
        let mut each = self.items(sequence, part).into_iter();
        let outcome =
            each.try_for_each(|(device, items)| self.executor.call(device, |it| it.read_caches(&items, bytes)));
        self.remember_failure(outcome)
    }

    /// Starts a sequence of `tokens` without running them. It holds nonsense until all its parts are imported.
    pub(crate) fn create_unfilled(&mut self, tokens: &[u32]) -> Result<SequenceId, EngineError> {
        let sequence = self.create_sequence();
        if let Err(error) = self.memories[GraphId::TEXT].adopt(sequence, tokens) {
            self.release(sequence)?;
            return Err(error);
        }
        Ok(sequence)
    }

    /// Fills a part of such a sequence with as many `bytes` as [`Engine::part_bytes`] says.
    pub(crate) fn import(
        &mut self,
        sequence: SequenceId,
        part: CachePart,
        mut bytes: &[u8],
    ) -> Result<(), EngineError> {
        self.check_not_failed()?;
        let pages = self.memories.pages_after(GraphId::TEXT, std::iter::empty());
        let outcome = self.items(sequence, part).into_iter().try_for_each(|(device, items)| {
            let own = bytes.split_off(..items.iter().map(|item| item.bytes).sum()).expect("the caller has checked");
            self.executor.call(device, |backend| backend.write_caches(&items, own, pages))
        });
        self.remember_failure(outcome)
    }
}
