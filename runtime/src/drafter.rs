//! A model's drafter for speculative decoding: its own multi-token head, or a checkpoint that the user names.

use offload_placement::{DraftKind, GraphId, Port, Program};

use crate::{
    Checkpoint, CheckpointError, Error, Model, TextOptions, TextSource, checkpoint::Problem, models::DraftNetwork,
    quantize::QuantizeError, text::Tokenizer,
};

/// The most tokens in which a draft model's vocabulary may differ, as special tokens or as padding.
const MOST_ODD_TOKENS: usize = 256;

/// Whether a plan includes the model's drafter for speculative decoding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DrafterChoice {
    /// Never.
    #[default]
    Off,
    /// If the cost model expects it to pay.
    Auto,
    /// If the model has one.
    On,
}

/// A model's program with a draft graph added, and the checkpoint that the graph comes from.
#[derive(Debug)]
pub(crate) struct DraftProgram {
    /// The model's program, with the draft graph behind it.
    pub program: Program,
    /// Its files, if the user has named them.
    pub named: Option<Checkpoint>,
}

/// The head in a model's files, or else in the file beside them.
pub(crate) fn own_head(checkpoint: &Checkpoint, program: &Program) -> Result<Option<DraftNetwork>, CheckpointError> {
    match (DraftNetwork::by_head(checkpoint, program)?, &checkpoint.head) {
        (None, Some(Ok(beside))) => DraftNetwork::by_head(beside, program),
        (None, Some(Err(error))) => Err(Problem::Invalid(error.to_string()).at(&checkpoint.path)),
        (embedded, _) => Ok(embedded),
    }
}

impl Model {
    /// Has `draft` guess this model's tokens, in place of its own head. That may be a smaller model with the same
    /// vocabulary, a multi-token head in a file of its own, or Gemma 4's assistant.
    pub fn set_drafter(&mut self, draft: Checkpoint) -> Result<(), Error> {
        if self.is_changed() {
            return Err(QuantizeError::AlreadyChanged.into());
        }
        let drafted = DraftNetwork::by_checkpoint(&draft, &self.network().program)?;
        let logits = drafted.program.output(GraphId::DRAFT, Port::Logits);
        let [ours, theirs] = [drafted.program.logits(), logits.expect("a draft graph has logits")];
        let [ours, theirs] = [ours, theirs].map(|logits| drafted.program[logits].width);
        if ours.abs_diff(theirs) > MOST_ODD_TOKENS {
            return Err(other_vocabulary(&draft, format!("it has {theirs} tokens, and the model {ours}")));
        }
        self.attach(drafted, Some(draft));
        Ok(())
    }

    /// The kind of its drafter, if it has one.
    #[doc(hidden)]
    pub fn draft_kind(&self) -> Option<DraftKind> {
        self.drafter()?.program.draft_kind()
    }

    /// Fails if a draft model spells its tokens otherwise than `tokenizer`. It needs no tokenizer to run, though.
    pub(crate) fn check_draft_tokenizer(&self, tokenizer: &Tokenizer) -> Result<(), Error> {
        let draft = self.drafter().and_then(|drafter| drafter.named.as_ref());
        let Some(draft) = draft.filter(|_| self.draft_kind() == Some(DraftKind::Model)) else { return Ok(()) };
        let Ok(theirs) = TextSource::new(draft, &TextOptions::default()).tokenizer() else { return Ok(()) };
        let common = tokenizer.vocabulary().min(theirs.vocabulary());
        let odd = (0..common as u32).filter(|&token| tokenizer.bytes_of(token) != theirs.bytes_of(token)).count();
        if odd > MOST_ODD_TOKENS.min(common / 2) {
            return Err(other_vocabulary(draft, format!("{odd} of its tokens stand for other text")));
        }
        Ok(())
    }
}

fn other_vocabulary(draft: &Checkpoint, how: String) -> Error {
    Problem::Invalid(format!("a draft model needs the model's vocabulary, but {how}")).at(&draft.path).into()
}
