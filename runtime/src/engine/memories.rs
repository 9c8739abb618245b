//! Each graph's memory of every sequence.
//!
//! A graph numbers the pages and slots of the caches that it fills, so a sequence has a length in each graph. A drafter
//! can therefore lag behind the text graph or run ahead of it, and still follows every fork and rewind.

use std::ops::{Index, IndexMut};

use offload_placement::{GraphId, Plan};

use super::{EngineError, SequenceId, memory::SequenceMemory};

/// By graph. They open and close sequences together, and so give them the same ids.
pub(super) struct Memories(Vec<SequenceMemory>);

impl Index<GraphId> for Memories {
    type Output = SequenceMemory;

    fn index(&self, graph: GraphId) -> &SequenceMemory {
        &self.0[graph.0]
    }
}

impl IndexMut<GraphId> for Memories {
    fn index_mut(&mut self, graph: GraphId) -> &mut SequenceMemory {
        &mut self.0[graph.0]
    }
}

impl Memories {
    pub fn new(plan: &Plan) -> Self {
        Memories((0..plan.program().graphs().len()).map(|graph| SequenceMemory::new(plan, GraphId(graph))).collect())
    }

    fn others(&mut self) -> impl Iterator<Item = &mut SequenceMemory> {
        self.0.iter_mut().skip(1)
    }

    pub fn create(&mut self) -> SequenceId {
        self.others().for_each(|memory| _ = memory.create());
        self[GraphId::TEXT].create()
    }

    pub fn fork(&mut self, parent: SequenceId) -> Result<SequenceId, EngineError> {
        self.others().try_for_each(|memory| memory.fork(parent).map(drop))?;
        self[GraphId::TEXT].fork(parent)
    }

    pub fn release(&mut self, id: SequenceId) -> Result<(), EngineError> {
        self.0.iter_mut().try_for_each(|memory| memory.release(id))
    }

    pub fn save(&mut self, id: SequenceId) -> Result<(), EngineError> {
        self.0.iter_mut().try_for_each(|memory| memory.save(id))
    }

    /// Returns how many tokens the text graph keeps. No other keeps more.
    pub fn truncate(&mut self, id: SequenceId, tokens: usize) -> Result<usize, EngineError> {
        let kept = self[GraphId::TEXT].truncate(id, tokens)?;
        self.others().try_for_each(|memory| memory.truncate(id, kept).map(drop))?;
        Ok(kept)
    }

    /// For each pool, the number from which on no graph holds a page, even after that growth in one of them.
    pub fn pages_after(&self, graph: GraphId, growth: impl Iterator<Item = (SequenceId, usize)> + Clone) -> [usize; 2] {
        let held = self.0.iter().map(|memory| memory.pages_after(std::iter::empty()));
        held.fold(self[graph].pages_after(growth), |most, held| [0, 1].map(|pool| most[pool].max(held[pool])))
    }
}
