//! A fingerprint of a model, which tells two models apart without reading much of either.

use offload_placement::Program;
use serde::{Deserialize, Serialize};

use crate::{Checkpoint, Model, stored::checksum};

/// So many tensors are sampled, which takes a seek for each.
const SAMPLED_TENSORS: usize = 64;
const SAMPLE_BYTES: usize = 256;

/// Checksums of a model's program and of samples of its weights.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ModelFingerprint {
    /// Of every shape, format, operation and setting.
    program: String,
    /// Of the start of some tensors, which tells a fine-tune from its base. `None` if not all files are at hand.
    samples: Option<String>,
    /// The commit on the hub that it comes from.
    commit: Option<String>,
}

impl ModelFingerprint {
    /// `program` is the model's, with or without its drafter.
    pub fn of(model: &Model, program: &Program) -> ModelFingerprint {
        let (checkpoint, parts) = (model.checkpoint(), model.checkpoint().parts.as_ref());
        ModelFingerprint {
            program: checksum(format!("{program:?}")),
            samples: parts.is_none_or(|parts| parts.is_whole()).then(|| checksum(samples(checkpoint))),
            commit: parts.and_then(|parts| parts.commit()),
        }
    }

    pub fn matches(&self, other: &ModelFingerprint) -> bool {
        let has_same_weights = match self.samples.as_ref().zip(other.samples.as_ref()) {
            Some((ours, theirs)) => ours == theirs,
            None => self.commit == other.commit,
        };
        self.program == other.program && has_same_weights
    }
}

fn samples(checkpoint: &Checkpoint) -> Vec<u8> {
    let stored = checkpoint.tensors.iter().flatten().map(|(name, tensor)| (name, tensor.start.clone()));
    let converted = checkpoint.converted.iter().flat_map(|converted| converted.starts());
    let mut tensors: Vec<_> = if checkpoint.converted.is_some() { converted.collect() } else { stored.collect() };
    // In any regular order, the samples might all be of one kind.
    tensors.sort_by_cached_key(|(name, _)| checksum(name));
    let mut samples = Vec::new();
    for (_, start) in tensors.into_iter().take(SAMPLED_TENSORS) {
        samples.extend(start.file.bytes().iter().skip(start.offset).take(SAMPLE_BYTES));
    }
    samples
}
