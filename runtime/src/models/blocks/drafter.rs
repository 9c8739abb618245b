//! Appends a draft graph, for speculative decoding, to a model's program.

use super::*;
use crate::models::{DraftNetwork, families::DraftHead};

impl<'a> Builder<'a> {
    /// Builds the draft head that `checkpoint` holds for the model of `program`, if it holds one.
    pub fn run_head(
        settings: &'a ModelSettings<'a>,
        checkpoint: &'a Checkpoint,
        program: &Program,
    ) -> Result<Option<DraftNetwork>> {
        let Some(head) = &settings.family.head else { return Ok(None) };
        let (layers, draft_layers) = settings.layer_counts()?;
        let is_assistant = head.kind == DraftKind::Assistant;
        let binder = TensorBinder::for_drafter(settings, checkpoint, (!is_assistant).then_some(head))?;
        let vocabulary = program[program.logits()].width;
        let model = Builder::new(settings, binder, Program::default(), [vocabulary, layers])?;
        let builder = if is_assistant {
            Builder { layer_count: layers + draft_layers, ..model }
        } else {
            model.into_layer(layers)
        };
        let mark = builder.vector(HEAD_EMBEDDING_NORM, Role::Norm, builder.width);
        // Without tensors, only the settings can tell whether there is a head.
        let is_there = if checkpoint.tensors.is_some() { builder.can_bind(&mark) } else { draft_layers > 0 };
        if !is_assistant && !is_there {
            return Ok(None);
        }
        within("layer count", builder.layer_count, MAX_LAYERS)?;
        builder.draft(program, head).map(Some)
    }

    fn into_layer(self, index: usize) -> Self {
        Builder { layer: Some(index), ..self }
    }

    fn draft(self, model: &Program, head: &DraftHead) -> Result<DraftNetwork> {
        self.state.borrow_mut().program = model.with_draft_graph(head.kind);
        let first_layer = layers_of(model).saturating_sub(self.layer.unwrap_or(0));
        let builder = Builder { first_layer, ..self };
        let logits = (head.forward)(&builder)?;
        let (program, binder) = builder.end(logits);
        let (weights, rewrites) = binder.into_weights();
        Ok(DraftNetwork { program, weights, rewrites })
    }

    /// Builds the whole model of `checkpoint` as a drafter for the model of `program`.
    pub fn run_draft_model(
        settings: &'a ModelSettings<'a>,
        checkpoint: &'a Checkpoint,
        program: &Program,
    ) -> Result<DraftNetwork> {
        let binder = TensorBinder::for_drafter(settings, checkpoint, None)?;
        let begun = program.with_draft_graph(DraftKind::Model);
        let (Network { program, weights, .. }, rewrites) = Builder::run_on(settings, binder, begun, 0)?;
        Ok(DraftNetwork { program, weights, rewrites })
    }
}

/// How many layers a program has so far.
pub(super) fn layers_of(program: &Program) -> usize {
    program.nodes().iter().filter_map(|node| node.unit.layer).max().map_or(0, |last| last + 1)
}
