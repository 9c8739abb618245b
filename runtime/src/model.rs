//! A model that has been opened, and the way from there to its weights and an engine.

use std::path::Path;

use offload_backends::Weights;
use offload_placement::{Plan, TensorId};

use crate::{
    Error, Machine, PlanOptions,
    checkpoint::Checkpoint,
    engine::Engine,
    hub::Want,
    locate,
    models::Network,
    quantize::{FileType, Planes, Quantization, QuantizeError, Recipe, matrices, predict_formats},
    weight_sources::WeightSources,
};

/// A model's files and its graph. No weight has been read yet.
#[derive(Debug)]
pub struct Model {
    checkpoint: Checkpoint,
    /// With the formats that the weights will have.
    network: Network,
    sources: WeightSources,
    is_changed: bool,
    /// Set if its formats are only predicted. It then has no weights.
    planned_as: Option<FileType>,
}

impl Model {
    /// Opens a model's file or folder, or a hub id. To follow a download, use [`locate`] and [`Model::new`].
    pub fn open(name: impl AsRef<Path>) -> Result<Model, Error> {
        Model::new(locate(name.as_ref(), Want::Weights, &mut |_| {})?)
    }

    /// Builds the graph of a checkpoint.
    pub fn new(checkpoint: Checkpoint) -> Result<Model, Error> {
        let (mut network, rewrites) = Network::outline(&checkpoint)?;
        let sources = WeightSources::new(network.weights.take(), rewrites);
        Ok(Model { checkpoint, network, sources, is_changed: false, planned_as: None })
    }

    /// Gives its matrices new formats, into which they are converted as it loads. Returns what a user would not expect.
    ///
    /// After [`Quantization::Planned`], the model can be planned but not loaded.
    pub fn quantize(&mut self, quantization: Quantization) -> Result<Vec<String>, Error> {
        if self.is_changed {
            return Err(QuantizeError::AlreadyChanged.into());
        }
        if let Quantization::Planned(file_type) = quantization {
            predict_formats(&mut self.network.program, file_type);
            self.sources = WeightSources::new(None, Vec::new());
            self.planned_as = Some(file_type);
            self.is_changed = true;
            return Ok(Vec::new());
        }
        let recipe = Recipe::new(&self.network.program, quantization)?;
        self.is_changed = true;
        let notes = recipe.notes.clone();
        recipe.apply_to(&mut self.network.program);
        self.sources.recipe = Some(recipe);
        Ok(notes)
    }

    /// Replaces the matrix, or the stack of matrices, that `plan --tensors` calls `name`.
    pub fn set_planes(&mut self, name: &str, planes: Planes<'_>) -> Result<(), Error> {
        self.check_loadable()?;
        let (program, refused) =
            (&mut self.network.program, |problem| QuantizeError::Planes { tensor: name.to_owned(), problem });
        let id = matrices(program).into_iter().find(|&id| program[id].name == name);
        let id = id.ok_or_else(|| refused("the model has no matrix of that name"))?;
        let tensor = &program[id];
        if [planes.scales.len(), planes.columns] != [tensor.matrices * tensor.rows, tensor.columns] {
            return Err(refused("they have another shape").into());
        }
        let (format, bytes) = planes.repack().map_err(refused)?;
        program.set_format(id, format, None);
        self.is_changed = true;
        self.sources.given.insert(id, bytes);
        Ok(())
    }

    /// Its files.
    pub fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    /// Its family and graph. [`Model::weights`] gives its weights.
    #[doc(hidden)]
    pub fn network(&self) -> &Network {
        &self.network
    }

    /// Whether a tensor is written into memory at load, and so is in no file.
    pub(crate) fn is_made(&self, tensor: TensorId) -> bool {
        self.sources.is_made(tensor)
    }

    fn check_loadable(&self) -> Result<(), Error> {
        match self.planned_as {
            Some(file_type) => Err(QuantizeError::OnlyPlanned(file_type).into()),
            None if self.sources.has_files() => Ok(()),
            None => Err(Error::NoWeights(self.checkpoint.path.clone())),
        }
    }

    /// Its weights, which a model opened from a configuration alone does not have.
    ///
    /// Those that are not read in place are made anew for each call, so a device may use them up.
    pub fn weights(&self) -> Result<Weights, Error> {
        self.check_loadable()?;
        let made = self.sources.make(&self.network.program, &self.checkpoint.path);
        // A change comes first, since it would be the cause of any other error.
        self.checkpoint.check_unchanged()?;
        made
    }

    /// Fails if `plan` leaves no room in RAM for the weights that are made at load, or would read them from disk.
    pub fn check_room(&self, plan: &Plan) -> Result<(), Error> {
        Ok(self.sources.check_room(plan)?)
    }

    /// Plans it for `machine` and loads it there. The engine deals in token ids and needs no tokenizer.
    pub fn load(&self, machine: &Machine, options: &PlanOptions) -> Result<Engine, Error> {
        self.check_loadable()?;
        let plan = self.plan(machine.hardware(), options)?;
        self.check_room(&plan)?;
        Ok(machine.load_owned(plan, self.weights()?)?)
    }
}
