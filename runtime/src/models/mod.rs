//! Builds a model's program (its compute graph) from a checkpoint, and finds its weights.
//!
//! Each of the `families` is a forward pass over shared `blocks`. It reads its `settings` through one view of either
//! container, and its `tensors` are found through tables of the containers' names. Nothing here names a device.

mod blocks;
mod families;
mod settings;
mod tensors;

use blocks::{Builder, checks::within};
use offload_backends::Weights;
use offload_placement::Program;
use settings::ModelSettings;
pub(crate) use settings::PROCESSOR_FILES;
pub use tensors::TensorRewrite;

use crate::{
    checkpoint::{Checkpoint, CheckpointError, Problem, limits::MAX_WIDTH},
    vision::{ImageMarkup, Preprocessing},
};

type Result<T, E = Problem> = std::result::Result<T, E>;

/// A text model's program and the location of its weights, as the planner and the devices need them.
#[derive(Clone, Debug)]
pub struct Network {
    /// The family, as transformers names it.
    pub family: &'static str,
    /// The longest sequence that the model was made for.
    pub trained_context: usize,
    /// What it computes.
    pub program: Program,
    /// Where its tensors are, or `None` for a `config.json` without weights.
    pub weights: Option<Weights>,
}

impl Network {
    /// Builds the program of a checkpoint and readies its weights, or names what is unsupported or wrong in it.
    pub fn build(checkpoint: &Checkpoint) -> Result<Network, CheckpointError> {
        let (mut network, rewrites) = Network::outline(checkpoint)?;
        if let Some(weights) = &mut network.weights {
            for TensorRewrite { tensor, make, .. } in rewrites {
                weights.0[tensor.0] = make().map_err(|problem| problem.at(&checkpoint.path))?;
            }
        }
        checkpoint.check_unchanged()?;
        Ok(network)
    }

    /// Like [`Network::outline`], with any multi-token head in the same files that can be run.
    pub fn outline_with_head(checkpoint: &Checkpoint) -> Result<(Network, Vec<TensorRewrite>), CheckpointError> {
        let (mut network, mut rewrites) = Network::outline(checkpoint)?;
        if let Ok(Some(head)) = DraftNetwork::by_head(checkpoint, &network.program) {
            network.program = head.program;
            if let (Some(weights), Some(head_weights)) = (&mut network.weights, head.weights) {
                weights.0.extend(head_weights.0);
            }
            rewrites.extend(head.rewrites);
        }
        Ok((network, rewrites))
    }

    /// Like [`Network::build`], from the files' headers alone. Also returns the tensors that must still be rewritten.
    pub fn outline(checkpoint: &Checkpoint) -> Result<(Network, Vec<TensorRewrite>), CheckpointError> {
        Network::outline_for_images(checkpoint, 0)
    }

    /// Like [`Network::outline`], for use with a vision tower that has these [`TowerNetwork::image_rows`].
    pub(crate) fn outline_for_images(
        checkpoint: &Checkpoint,
        image_rows: usize,
    ) -> Result<(Network, Vec<TensorRewrite>), CheckpointError> {
        let outlined =
            ModelSettings::open(checkpoint).and_then(|settings| Builder::run(&settings, checkpoint, image_rows));
        outlined.map_err(|problem| problem.at(&checkpoint.path))
    }
}

/// A vision tower's program and weights, with its image preprocessing and its prompt tokens.
pub(crate) struct TowerNetwork {
    pub program: Program,
    pub weights: Option<Weights>,
    pub rewrites: Vec<TensorRewrite>,
    pub preprocessing: Preprocessing,
    pub markup: ImageMarkup,
    /// Output rows per image token: an embedding, plus any DeepStack features for later layers.
    pub image_rows: usize,
}

impl TowerNetwork {
    /// The tower that `checkpoint` holds for the model of `text`, if it holds one.
    pub fn outline(checkpoint: &Checkpoint, text: &Checkpoint) -> Result<Option<TowerNetwork>, CheckpointError> {
        let text_settings = ModelSettings::open(text).map_err(|problem| problem.at(&text.path))?;
        let build = || {
            let Some((settings, tower)) = ModelSettings::open_tower(checkpoint)? else { return Ok(None) };
            if checkpoint.converted.is_some() {
                return Err(Problem::Invalid(
                    "`offload quantize` leaves the tower out; name the original with --mmproj".into(),
                ));
            }
            tower.check_text_model(text_settings.family)?;
            let width: usize = text_settings.require("hidden_size")?;
            within("hidden size", width, MAX_WIDTH)?;
            Builder::run_tower(&settings, tower, checkpoint, width).map(Some)
        };
        build().map_err(|problem: Problem| problem.at(&checkpoint.path))
    }
}

/// A model's program extended by a draft graph for speculative decoding, and the drafter's weights.
pub struct DraftNetwork {
    /// The model's tensors come first, under the same ids.
    pub program: Program,
    /// Where the drafter's tensors are, or `None` for a `config.json` without weights.
    pub weights: Option<Weights>,
    /// As for [`Network::outline`].
    pub rewrites: Vec<TensorRewrite>,
}

/// Whether `checkpoint` holds only a draft head, which cannot run without its model.
pub(crate) fn is_only_a_head(checkpoint: &Checkpoint) -> bool {
    ModelSettings::open(checkpoint).is_ok_and(|settings| settings.is_only_a_head())
}

/// Whether `checkpoint` is an `mmproj` file.
pub(crate) fn is_only_a_tower(checkpoint: &Checkpoint) -> bool {
    ModelSettings::open_tower(checkpoint).is_ok_and(|found| found.is_some_and(|(settings, _)| settings.is_gguf()))
}

impl DraftNetwork {
    /// Extends `program` by the multi-token prediction head in `checkpoint`, if there is one.
    pub fn by_head(checkpoint: &Checkpoint, program: &Program) -> Result<Option<DraftNetwork>, CheckpointError> {
        let built =
            ModelSettings::open(checkpoint).and_then(|settings| Builder::run_head(&settings, checkpoint, program));
        built.map_err(|problem| problem.at(&checkpoint.path))
    }

    /// Extends `program` by a separate checkpoint: a draft head, or a whole draft model.
    pub fn by_checkpoint(checkpoint: &Checkpoint, program: &Program) -> Result<DraftNetwork, CheckpointError> {
        let build = |settings: ModelSettings| {
            if !settings.is_only_a_head() {
                return Builder::run_draft_model(&settings, checkpoint, program);
            }
            let head = Builder::run_head(&settings, checkpoint, program)?;
            head.ok_or_else(|| Problem::Invalid("it is neither a model nor a head that offload runs".into()))
        };
        ModelSettings::open(checkpoint).and_then(build).map_err(|problem| problem.at(&checkpoint.path))
    }
}
