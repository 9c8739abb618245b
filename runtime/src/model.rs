//! A model that has been opened, and the way from there to a plan and an engine.

use std::path::Path;

use offload_backends::Weights;
use offload_kernels::{KvFormat, PAGE_TOKENS};
use offload_placement::{Hardware, Limits, Pin, Plan, PlanError};

use crate::{Error, Machine, checkpoint::Checkpoint, engine::Engine, family::Network, hub::Want, locate};

/// The longest context that a model gets unasked.
const DEFAULT_CONTEXT: usize = 32_768;
/// Beyond this, an `f32` no longer tells positions apart.
pub(crate) const MAX_CONTEXT: usize = 1 << 24;

/// What a plan must provide for. The defaults suit generating one answer at a time.
#[derive(Clone, Debug, Default)]
pub struct PlanOptions {
    /// Positions in a sequence. By default [`Model::default_context`], or the most below it that fits.
    pub context: Option<usize>,
    /// How the KV cache is stored.
    pub kv_format: KvFormat,
    /// Tensors whose tier is not left to the planner.
    pub pins: Vec<Pin>,
    /// Overrides [`Limits::batch_rows`].
    pub batch_rows: Option<usize>,
    /// Overrides [`Limits::logit_rows`].
    pub logit_rows: Option<usize>,
}

impl PlanOptions {
    fn limits(&self, context: usize) -> Limits {
        let usual = Limits::new(context);
        Limits {
            kv_format: self.kv_format,
            pins: self.pins.clone(),
            batch_rows: self.batch_rows.unwrap_or(usual.batch_rows).clamp(1, context),
            logit_rows: self.logit_rows.unwrap_or(usual.logit_rows).max(1),
            ..usual
        }
    }
}

/// A model's files and its graph. No weight has been read yet.
#[derive(Debug)]
pub struct Model {
    checkpoint: Checkpoint,
    network: Network,
}

impl Model {
    /// Opens a GGUF file, a Hugging Face folder or a hub id. To follow a download, use [`locate`] and [`Model::new`].
    pub fn open(name: impl AsRef<Path>) -> Result<Model, Error> {
        Model::new(locate(name.as_ref(), Want::Everything, &mut |_| {})?)
    }

    /// Builds the graph of a checkpoint.
    pub fn new(checkpoint: Checkpoint) -> Result<Model, Error> {
        Ok(Model { network: Network::build(&checkpoint)?, checkpoint })
    }

    /// Its files.
    pub fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    /// Its family, graph and weights.
    pub fn network(&self) -> &Network {
        &self.network
    }

    /// Its weights, which a model opened from a configuration alone does not have.
    pub fn weights(&self) -> Result<&Weights, Error> {
        self.network.weights.as_ref().ok_or_else(|| Error::NoWeights(self.checkpoint.path.clone()))
    }

    /// The context that it was trained for, up to 32,768.
    pub fn default_context(&self) -> usize {
        self.network.trained_context.min(DEFAULT_CONTEXT)
    }

    /// Places it on `hardware`.
    pub fn plan(&self, hardware: &Hardware, options: &PlanOptions) -> Result<Plan, Error> {
        let context = options.context.unwrap_or(self.default_context());
        if !(1..=MAX_CONTEXT).contains(&context) {
            return Err(Error::ContextRange(context));
        }
        let plan_for = |context| offload_placement::plan(&self.network.graph, hardware, &options.limits(context));
        match plan_for(context) {
            Err(PlanError::OverBudget { .. }) if options.context.is_none() => {
                let shorter: Vec<usize> = (PAGE_TOKENS..context).step_by(PAGE_TOKENS).collect();
                let fitting = shorter.partition_point(|&context| plan_for(context).is_ok());
                // If none fits, the error is that of the shortest.
                Ok(plan_for(shorter.get(fitting.saturating_sub(1)).copied().unwrap_or(context))?)
            }
            outcome => Ok(outcome?),
        }
    }

    /// Plans it for `machine` and loads it there. The engine deals in token ids and needs no tokenizer.
    pub fn load(&self, machine: &Machine, options: &PlanOptions) -> Result<Engine, Error> {
        let weights = self.weights()?;
        Ok(machine.load(self.plan(machine.hardware(), options)?, weights)?)
    }
}
