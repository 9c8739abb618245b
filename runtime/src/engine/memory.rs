//! Allocates what sequences hold in one graph: KV pages, the pages of sliding windows, and recurrent states.

use std::{collections::HashMap, ops::Range, sync::Arc};

use offload_backends::{Batch, BatchPages, ImageSpan};
use offload_kernels::{PAGE_TOKENS, Phase};
use offload_placement::{Cache, GraphId, KvPool, Op, Plan, WindowPool};

use super::{
    CachePart, EngineError, SequenceId, sequences::Sequences, span_cut_at, states::RecurrentStates,
    token_pages::TokenPages, windows::SlidingWindows,
};

/// Recurrent states and sliding windows are saved at each multiple of this many tokens of a prompt, or of a longer
/// batch.
const SAVE_INTERVAL: usize = 2048;

/// The KV pages and recurrent states of all sequences in one graph. It numbers them, and the devices hold them.
pub(super) struct SequenceMemory {
    sequences: Sequences,
    /// If the graph has sliding windows.
    windows: Option<SlidingWindows>,
    /// If the graph has recurrent states.
    states: Option<RecurrentStates>,
    /// If the graph looks up n-grams.
    tokens: Option<TokenPages>,
    /// For each sequence that has any.
    images: HashMap<SequenceId, Arc<[ImageSpan]>>,
    keeps_images_whole: bool,
    /// The room in a batch's page tables.
    table_pages: usize,
    save_interval: usize,
    /// The sequence of the last rows in the batch that is being filled.
    last_grown: Option<SequenceId>,
}

impl SequenceMemory {
    pub fn new(plan: &Plan, graph: GraphId) -> Self {
        let (program, limits) = (plan.program(), plan.limits());
        let has_ngrams = program.nodes_of(graph).iter().any(|node| matches!(node.op, Op::NgramEmbed { .. }));
        let has_windows = program.caches_of(graph).any(|cache| cache.window().is_some());
        SequenceMemory {
            sequences: Sequences::new(limits),
            windows: WindowPool::of(program, limits)
                .filter(|_| has_windows)
                .map(|sizes| SlidingWindows::new(sizes, limits)),
            states: program.is_recurrent(graph).then(|| RecurrentStates::new(limits)),
            tokens: has_ngrams.then(|| TokenPages::new(limits.kv_pages())),
            images: HashMap::new(),
            keeps_images_whole: program.sees_images_whole(),
            table_pages: limits.kv_pages(),
            save_interval: SAVE_INTERVAL.max(limits.batch_rows),
            last_grown: None,
        }
    }

    pub fn len(&self, id: SequenceId) -> Result<usize, EngineError> {
        self.sequences.len(id)
    }

    pub fn create(&mut self) -> SequenceId {
        let id = self.sequences.create();
        self.open(id, None)
    }

    pub fn fork(&mut self, parent: SequenceId) -> Result<SequenceId, EngineError> {
        let id = self.sequences.fork(parent)?;
        Ok(self.open(id, Some(parent)))
    }

    fn open(&mut self, id: SequenceId, parent: Option<SequenceId>) -> SequenceId {
        if let Some(windows) = &mut self.windows {
            windows.open(id, parent);
        }
        if let Some(states) = &mut self.states {
            states.open(id, parent);
        }
        if let Some(spans) = parent.and_then(|parent| self.images.get(&parent)) {
            self.images.insert(id, Arc::clone(spans));
        }
        id
    }

    pub fn images_of(&self, id: SequenceId) -> Option<&[ImageSpan]> {
        self.images.get(&id).map(|spans| &**spans)
    }

    pub fn set_images(&mut self, id: SequenceId, spans: &[ImageSpan]) -> Result<(), EngineError> {
        self.len(id)?;
        self.images.remove(&id);
        if !spans.is_empty() {
            self.images.insert(id, spans.into());
        }
        Ok(())
    }

    pub fn release(&mut self, id: SequenceId) -> Result<(), EngineError> {
        self.sequences.release(id)?;
        self.images.remove(&id);
        if let Some(windows) = &mut self.windows {
            windows.close(id);
        }
        if let Some(states) = &mut self.states {
            states.close(id);
        }
        Ok(())
    }

    pub fn save(&mut self, id: SequenceId) -> Result<(), EngineError> {
        self.len(id)?;
        if let Some(windows) = &mut self.windows {
            windows.save(id);
        }
        if let Some(states) = &mut self.states {
            states.save(id);
        }
        Ok(())
    }

    /// Returns how many tokens remain: the most for which both a state and a window are at hand.
    pub fn truncate(&mut self, id: SequenceId, tokens: usize) -> Result<usize, EngineError> {
        let mut kept = tokens.min(self.len(id)?);
        loop {
            let saved = self.states.as_mut().map_or(kept, |states| states.rewind(id, kept));
            kept = self.windows.as_ref().map_or(saved, |windows| windows.longest_held(id, saved));
            if kept == saved {
                if let Some(windows) = &mut self.windows {
                    windows.truncate(id, kept);
                }
                self.sequences.truncate(id, kept)?;
                return Ok(kept);
            }
        }
    }

    /// How many rows of a step can each keep their state.
    pub fn rewindable_rows(&self) -> usize {
        self.states.as_ref().map_or(usize::MAX, RecurrentStates::slots_for_drafts)
    }

    /// Fails unless each sequence can grow by its number of tokens. The flag says that each token keeps its own state.
    pub fn check_room(&self, all: impl Iterator<Item = (SequenceId, usize, bool)> + Clone) -> Result<(), EngineError> {
        let growth = all.clone().map(|(id, tokens, _)| (id, tokens));
        let (needed, free) = (self.sequences.pages_needed(growth.clone()), self.sequences.free_pages());
        if needed > free {
            return Err(EngineError::CacheFull { needed, free });
        }
        if let Some(windows) = &self.windows {
            let tokens_of = |id| growth.clone().find(|&(other, _)| other == id).map_or(0, |(_, tokens)| tokens);
            let (needed, room) = windows.demand(tokens_of);
            if needed > room {
                return Err(EngineError::WindowsFull { needed, room });
            }
        }
        if let Some(states) = &self.states {
            let growing = all.clone().filter(|&(_, tokens, keeps_each)| tokens > 0 && !keeps_each).map(|(id, ..)| id);
            let kept_rows: usize = all.filter(|&(.., keeps_each)| keeps_each).map(|(_, tokens, _)| tokens).sum();
            let (needed, free) = (states.slots_needed(growing) + kept_rows, states.spare_slots());
            if needed > free {
                return Err(EngineError::StatesFull { needed, free });
            }
        }
        Ok(())
    }

    /// For each pool, one more than the highest page that will be held after this `growth`.
    pub fn pages_after(&self, growth: impl Iterator<Item = (SequenceId, usize)> + Clone) -> [usize; 2] {
        let context = self.sequences.end_after(self.sequences.pages_needed(growth.clone()));
        [context, self.windows.as_ref().map_or(0, |windows| windows.end_after(growth))]
    }

    /// Gives an empty sequence the pages and the state that it would hold after `tokens`, with any contents.
    pub fn adopt(&mut self, id: SequenceId, tokens: &[u32]) -> Result<(), EngineError> {
        self.check_room([(id, tokens.len(), false)].into_iter())?;
        let mut paging = BatchPages { table: Vec::new(), copies: Vec::new() };
        self.sequences.grow(id, tokens.len(), &mut paging);
        if let Some(pages) = &mut self.tokens {
            pages.fill(&paging.table, tokens);
        }
        if let Some(windows) = &mut self.windows {
            windows.adopt(id, tokens.len(), &mut paging);
        }
        if let Some(states) = &mut self.states {
            states.grow(id, tokens.len(), &mut Vec::new());
        }
        Ok(())
    }

    /// The pages or the slot that a part of a sequence has in a cache of this kind.
    pub fn indices_of(&self, id: SequenceId, cache: Cache, part: CachePart) -> Vec<u32> {
        let (pages, length) = (self.sequences.pages_of(id), self.len(id).expect("the sequence exists"));
        match (cache, part) {
            (Cache::Paged { window: None, .. }, CachePart::Page(page)) => vec![pages[page]],
            (_, CachePart::Page(_)) => Vec::new(),
            (Cache::Paged { window: None, .. }, CachePart::End) => pages[length / PAGE_TOKENS..].to_vec(),
            (Cache::Paged { .. }, CachePart::End) => self.windows.iter().flat_map(|it| it.needed_pages(id)).collect(),
            (Cache::State { .. }, CachePart::End) => self.states.iter().flat_map(|it| it.current_slot(id)).collect(),
        }
    }

    pub fn start_batch(&mut self) {
        self.last_grown = None;
        if let Some(windows) = &mut self.windows {
            windows.start_batch();
        }
    }

    /// Completes a batch that has all its rows.
    pub fn end_batch(&mut self, batch: &mut Batch) {
        if let Some(tokens) = &mut self.tokens {
            tokens.record(batch);
        }
    }

    /// Like [`SequenceMemory::grow`], for one row that only reads the caches. It takes the last position again.
    pub fn revisit(&self, id: SequenceId, batch: &mut Batch) -> Option<(Range<usize>, u32)> {
        let (length, table) = (self.len(id).expect("a step checks its sequences"), batch[KvPool::Context].table.len());
        if table + length.div_ceil(PAGE_TOKENS) > self.table_pages {
            return None;
        }
        let [context, window] = &mut batch.paging;
        self.sequences.list(id, context);
        if let Some(windows) = &self.windows {
            windows.list(id, window);
        }
        Some((length - 1..length, table as u32))
    }

    /// The `count` of rows from `first` on, changed so that an image that must stay whole does. It may grow to `most`.
    fn without_cutting_image(&self, id: SequenceId, first: usize, count: usize, most: usize) -> Option<usize> {
        let spans = self.images_of(id).filter(|_| self.keeps_images_whole).unwrap_or_default();
        match span_cut_at(spans, first + count) {
            None => Some(count),
            Some(span) if span.start > first => Some(span.start - first),
            Some(span) => Some(span.end - first).filter(|&rows| rows <= most),
        }
    }

    /// Grows a sequence by one to `most` rows of `batch`, unless they must wait for the next one.
    /// Returns their positions, and where the sequence starts in the page tables.
    pub fn grow(
        &mut self,
        id: SequenceId,
        most: usize,
        keeps_each_state: bool,
        batch: &mut Batch,
    ) -> Option<(Range<usize>, u32)> {
        let (first, table) = (self.len(id).expect("a step checks its sequences"), batch[KvPool::Context].table.len());
        let saves = batch.phase == Phase::Prefill && (self.states.is_some() || self.windows.is_some());
        let until_save = if saves { self.save_interval - first % self.save_interval } else { usize::MAX };
        let count = self.without_cutting_image(id, first, most.min(until_save), most)?;
        // A sequence has one run of rows in a batch, so a save ends its part in it.
        let has_rows = self.last_grown == Some(id);
        // Forks list the pages that they share again, so the table can fill up before the cache does.
        if has_rows || table + (first + count).div_ceil(PAGE_TOKENS) > self.table_pages {
            return None;
        }
        match &mut self.states {
            Some(states) if keeps_each_state => states.grow_keeping_each(id, count, &mut batch.runs)?,
            Some(states) => states.grow(id, count, &mut batch.runs)?,
            None => {}
        }
        let [context, window] = &mut batch.paging;
        self.sequences.grow(id, count, context);
        if let Some(windows) = &mut self.windows {
            windows.grow(id, count, window);
        }
        if let Some(spans) = self.images.get(&id) {
            batch.images.push((batch.rows.len()..batch.rows.len() + count, Arc::clone(spans)));
        }
        self.last_grown = Some(id);
        if count == until_save {
            self.save(id).expect("a step checks its sequences");
        }
        Some((first..first + count, table as u32))
    }
}
