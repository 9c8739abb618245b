//! The prefix cache in memory: the sequences of finished answers, kept for prompts that begin the same way.

use super::prompt_images::before_any_image;
use crate::engine::{Engine, EngineError, SequenceId};

/// A finished answer's sequence, with its tokens.
struct CachedSequence {
    sequence: SequenceId,
    tokens: Vec<u32>,
    /// How many of them a later entry has too.
    shared: usize,
    last_used: u64,
}

/// The finished sequences from which new ones are forked.
pub(super) struct PrefixCache {
    entries: Vec<CachedSequence>,
    capacity: usize,
    /// Counts prompts.
    clock: u64,
}

/// A new sequence that already holds the cached prefix of its prompt.
pub(super) struct CachedPrefix {
    pub sequence: SequenceId,
    /// The tokens that it holds.
    pub length: usize,
    /// The most tokens that the prompt has in common with any sequence. A recurrent model may not get back to there.
    pub common: usize,
}

fn common_length(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

impl PrefixCache {
    pub fn new(capacity: usize) -> Self {
        PrefixCache { entries: Vec::new(), capacity, clock: 0 }
    }

    /// A sequence with as much of `tokens` as an entry has, or one of the `running` sequences. Those stay whole.
    pub fn resume<'a>(
        &mut self,
        engine: &mut Engine,
        tokens: &[u32],
        running: impl Iterator<Item = (SequenceId, &'a [u32])>,
    ) -> Result<CachedPrefix, EngineError> {
        self.clock += 1;
        let mut best = CachedPrefix { sequence: engine.create_sequence(), length: 0, common: 0 };
        let mut try_source = |source, held: &[u32]| {
            let common = before_any_image(tokens, common_length(held, tokens));
            best.common = best.common.max(common);
            if common <= best.length {
                return Ok(false);
            }
            let mut fork = engine.fork(source)?;
            let length = engine.truncate(fork, common)?;
            let is_better = length > best.length;
            if is_better {
                std::mem::swap(&mut fork, &mut best.sequence);
                best.length = length;
            }
            engine.release(fork).map(|()| is_better)
        };
        let mut used = None;
        for entry in &mut self.entries {
            if try_source(entry.sequence, &entry.tokens)? {
                used = Some(entry);
            }
        }
        for (source, held) in running {
            try_source(source, held)?;
        }
        if let Some(entry) = used.filter(|entry| 2 * best.length > entry.tokens.len()) {
            entry.last_used = self.clock;
        }
        // The new sequence may outlive its source, and is then the only way back to here.
        engine.save_state(best.sequence).map(|()| best)
    }

    /// Takes over a sequence that holds `tokens`.
    pub fn keep(&mut self, engine: &mut Engine, sequence: SequenceId, tokens: &[u32]) -> Result<(), EngineError> {
        let is_covered = |entry: &CachedSequence| entry.tokens.len() > tokens.len() && entry.tokens.starts_with(tokens);
        if tokens.is_empty() || self.entries.iter().any(is_covered) {
            return engine.release(sequence);
        }
        for entry in self.entries.extract_if(.., |entry| tokens.starts_with(&entry.tokens)) {
            engine.release(entry.sequence)?;
        }
        for entry in &mut self.entries {
            entry.shared = entry.shared.max(common_length(&entry.tokens, tokens));
        }
        self.entries.push(CachedSequence { sequence, tokens: tokens.to_vec(), shared: 0, last_used: self.clock });
        if self.entries.len() > self.capacity {
            self.evict(engine, usize::MAX)?;
        }
        Ok(())
    }

    /// Evicts up to this many tokens from the end of the entry that has the fewest of its own for its age. So a long
    /// conversation outlasts short requests. Returns whether there was any entry.
    pub fn evict(&mut self, engine: &mut Engine, tokens: usize) -> Result<bool, EngineError> {
        let worth = |entry: &CachedSequence| {
            ((entry.tokens.len().saturating_sub(entry.shared) as u64) << 16) / (1 + self.clock - entry.last_used)
        };
        let Some(index) = (0..self.entries.len()).min_by_key(|&index| worth(&self.entries[index])) else {
            return Ok(false);
        };
        let entry = &mut self.entries[index];
        let length = engine.truncate(entry.sequence, entry.tokens.len().saturating_sub(tokens))?;
        entry.tokens.truncate(length);
        if length == 0 {
            engine.release(self.entries.remove(index).sequence)?;
        }
        Ok(true)
    }
}
