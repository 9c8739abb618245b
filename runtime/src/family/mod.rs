//! Model families: from a checkpoint's settings to a graph, and from its tensors to that graph's weights.
//!
//! Each container's settings are read into one `Spec`. One builder turns that into a graph, and finds each
//! tensor through a table of the containers' names. Nothing here names a device.

mod binder;
mod from_config;
mod from_gguf;
mod names;
mod rope;
mod spec;
mod table;
mod transformer;

pub use binder::Rewrite;
use binder::{Binder, Source};
use offload_backends::Weights;
use offload_placement::Graph;

use crate::checkpoint::{Checkpoint, CheckpointError, Problem, Settings};

/// A model as the planner and the devices need it.
#[derive(Clone, Debug)]
pub struct Network {
    /// The family, as transformers names it.
    pub family: &'static str,
    /// The longest sequence that the model was made for.
    pub trained_context: usize,
    /// What it computes.
    pub graph: Graph,
    /// Where its tensors are, unless the checkpoint is a configuration alone.
    pub weights: Option<Weights>,
}

impl Network {
    /// As [`Network::build`], with the tensors that must be rewritten left for later. It reads no weight.
    pub fn outline(checkpoint: &Checkpoint) -> Result<(Network, Vec<Rewrite>), CheckpointError> {
        Ok((Network::build(checkpoint)?, Vec::new()))
    }

    /// Builds the graph of a checkpoint, or names what is unsupported or wrong in it.
    pub fn build(checkpoint: &Checkpoint) -> Result<Network, CheckpointError> {
        let (spec, mut binder) = match (&checkpoint.settings, &checkpoint.tensors) {
            (Settings::Gguf(metadata), Some(stored)) if !stored.is_empty() => {
                (from_gguf::spec(metadata, stored)?, Binder::new(&names::GGUF, Source::Files(stored)))
            }
            (Settings::Gguf(_), _) => {
                return Err(Problem::Invalid("the file has no tensors".into()).at(&checkpoint.path));
            }
            (Settings::Config(config), stored) => {
                let spec = from_config::spec(config)?;
                let source = match stored {
                    Some(stored) => Source::Files(stored),
                    None => Source::Shapes(from_config::format(config)?),
                };
                (spec, Binder::new(&names::SAFETENSORS, source))
            }
        };
        binder.converted = checkpoint.converted.as_ref();
        let built = spec.check().and_then(|()| transformer::build(&spec, binder));
        let (graph, weights) = built.map_err(|problem| problem.at(&checkpoint.path))?;
        Ok(Network { family: spec.family.model_type, trained_context: spec.context, graph, weights })
    }
}
