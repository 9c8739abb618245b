//! Keeps the sequences' KV pages and states for each graph of a program.
//!
//! A graph numbers the pages and slots of the caches that it fills, so a sequence has a length in each graph. A drafter
//! can therefore lag behind the text graph or run ahead of it, and still follows every fork and rewind.

use std::ops::{Index, IndexMut};

use offload_placement::{GraphId, Plan};

use super::{EngineError, SequenceId, memory::SequenceMemory};

/// A [`SequenceMemory`] for each graph. They open and close sequences together, and so give them the same ids.
pub(super) struct GraphMemories(Vec<SequenceMemory>);

impl Index<GraphId> for GraphMemories {
    type Output = SequenceMemory;

    fn index(&self, graph: GraphId) -> &SequenceMemory {
        &self.0[graph.0]
    }
}

impl IndexMut<GraphId> for GraphMemories {
    fn index_mut(&mut self, graph: GraphId) -> &mut SequenceMemory {
        &mut self.0[graph.0]
    }
}

impl GraphMemories {
    pub fn new(plan: &Plan) -> Self {
        GraphMemories(
            (0..plan.program().graphs().len()).map(|graph| SequenceMemory::new(plan, GraphId(graph))).collect(),
        )
    }

    fn others(&mut self) -> impl Iterator<Item = &mut SequenceMemory> {
        self.0.iter_mut().skip(1)
    }

    pub fn create(&mut self) -> SequenceId {
        for memory in self.others() {
            memory.create();
        }
        self[GraphId::TEXT].create()
    }

    pub fn fork(&mut self, parent: SequenceId) -> Result<SequenceId, EngineError> {
        for memory in self.others() {
            memory.fork(parent)?;
        }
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
        for memory in self.others() {
            memory.truncate(id, kept)?;
        }
        Ok(kept)
    }

    /// For each pool, one more than the highest page that any graph will hold after this `growth` in one of them.
    pub fn pages_after(&self, graph: GraphId, growth: impl Iterator<Item = (SequenceId, usize)> + Clone) -> [usize; 2] {
        let held = self.0.iter().map(|memory| memory.pages_after(std::iter::empty()));
        held.fold(self[graph].pages_after(growth), |most, held| [0, 1].map(|pool| most[pool].max(held[pool])))
    }
}
