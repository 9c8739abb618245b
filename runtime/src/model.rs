//! An opened model, from which weights are converted and an engine is loaded.

use std::{collections::BTreeSet, path::Path, sync::Arc};

use offload_backends::Weights;
use offload_placement::{Plan, Program, TensorId};

use crate::{
    Error, Machine, Observer, PlanOptions,
    checkpoint::{Checkpoint, Problem},
    drafter::{DraftProgram, own_head},
    engine::Engine,
    hub::Want,
    locate,
    models::{DraftNetwork, Network},
    quantize::{FileType, Planes, Quantization, QuantizationRecipe, QuantizeError, matrices, predict_formats},
    vision::{VisionOptions, VisionTower},
    weight_sources::{WeightSources, needed_by},
};

/// A model's checkpoint and its program. No weight has been read yet.
#[derive(Debug)]
pub struct Model {
    checkpoint: Checkpoint,
    /// With the formats that the weights will have.
    network: Network,
    drafter: Option<DraftProgram>,
    /// Why the head that its files have is not used.
    head_problem: Option<String>,
    /// Its vision tower, or else why the one that it has is not used.
    tower: Result<Arc<VisionTower>, Option<String>>,
    /// Those of the drafter too.
    sources: WeightSources,
    /// Whether it has been quantized, or had a matrix replaced.
    is_changed: bool,
    /// Set if its formats are only predicted. It then has no weights.
    planned_as: Option<FileType>,
}

impl Model {
    /// Opens a model's file or folder, or a hub id. To follow a download, use [`locate`] and [`Model::new`].
    pub fn open(name: impl AsRef<Path>) -> Result<Model, Error> {
        Model::new(locate(name.as_ref(), Want::Weights, &mut |_| {})?)
    }

    /// Builds the graph of a checkpoint, for text alone.
    pub fn new(checkpoint: Checkpoint) -> Result<Model, Error> {
        Model::build(checkpoint, Err(None))
    }

    /// The same, for images too if the model has a vision tower that offload runs.
    pub fn with_vision(checkpoint: Checkpoint, options: &VisionOptions) -> Result<Model, Error> {
        let tower = match VisionTower::open(&checkpoint, options) {
            Ok(tower) => Ok(Arc::new(tower)),
            Err(Error::NoTower) if options.is_required => {
                return Err(Problem::Invalid(Error::NoTower.to_string()).at(&checkpoint.path).into());
            }
            Err(error) if options.is_required || options.tower.is_some() => return Err(error),
            Err(Error::NoTower) => Err(None),
            Err(error) => Err(Some(error.to_string())),
        };
        Model::build(checkpoint, tower)
    }

    /// Its vision tower, or why it sees no images.
    #[doc(hidden)]
    pub fn tower(&self) -> Result<&Arc<VisionTower>, Error> {
        self.tower.as_ref().map_err(|problem| problem.clone().map_or(Error::NoTower, Error::UnusedTower))
    }

    fn build(checkpoint: Checkpoint, tower: Result<Arc<VisionTower>, Option<String>>) -> Result<Model, Error> {
        let image_rows = tower.as_ref().map_or(0, |tower| tower.image_rows);
        let (mut network, rewrites) = Network::outline_for_images(&checkpoint, image_rows)?;
        let sources = WeightSources::new(network.weights.take(), rewrites);
        let head = own_head(&checkpoint, &network.program);
        let mut model = Model {
            checkpoint,
            network,
            drafter: None,
            head_problem: None,
            tower,
            sources,
            is_changed: false,
            planned_as: None,
        };
        match head {
            Ok(Some(head)) => model.attach(head, None),
            Ok(None) => {}
            Err(error) => model.head_problem = Some(error.to_string()),
        }
        Ok(model)
    }

    pub(crate) fn attach(
        &mut self,
        DraftNetwork { program, weights, rewrites }: DraftNetwork,
        named: Option<Checkpoint>,
    ) {
        self.sources.set_drafter(self.network.program.tensors().len(), weights, rewrites);
        self.drafter = Some(DraftProgram { program, named });
        self.head_problem = None;
    }

    pub(crate) fn drafter(&self) -> Option<&DraftProgram> {
        self.drafter.as_ref()
    }

    /// Why the multi-token head in its files or beside them cannot be used. The model runs all the same.
    pub fn head_problem(&self) -> Option<&str> {
        self.head_problem.as_deref()
    }

    pub(crate) fn is_changed(&self) -> bool {
        self.is_changed
    }

    /// Its program, with any draft graph.
    #[doc(hidden)]
    pub fn whole_program(&self) -> &Program {
        self.drafter.as_ref().map_or(&self.network.program, |drafter| &drafter.program)
    }

    /// The program that one of its plans was made from.
    pub(crate) fn program_of(&self, plan: &Plan) -> &Program {
        if plan.program().whole().draft_kind().is_some() { self.whole_program() } else { &self.network.program }
    }

    /// Its program, and the same with a draft graph.
    fn programs(&mut self) -> impl Iterator<Item = &mut Program> {
        [&mut self.network.program].into_iter().chain(self.drafter.as_mut().map(|drafter| &mut drafter.program))
    }

    /// Gives its matrices new formats, into which they are converted as it loads. Returns what a user would not expect.
    ///
    /// After [`Quantization::Planned`], the model can be planned but not loaded.
    pub fn quantize(&mut self, quantization: Quantization) -> Result<Vec<String>, Error> {
        if self.is_changed {
            return Err(QuantizeError::AlreadyChanged.into());
        }
        if let Quantization::Planned(file_type) = quantization {
            self.programs().for_each(|program| predict_formats(program, file_type));
            self.sources = WeightSources::new(None, Vec::new());
            self.planned_as = Some(file_type);
            self.is_changed = true;
            return Ok(Vec::new());
        }
        let recipe = QuantizationRecipe::new(self.whole_program(), quantization)?;
        self.is_changed = true;
        let notes = recipe.notes.clone();
        self.programs().for_each(|program| recipe.apply_to(program));
        self.sources.recipe = Some(recipe);
        Ok(notes)
    }

    /// Replaces the matrix, or the stack of matrices, that `plan --tensors` calls `name`.
    pub fn set_planes(&mut self, name: &str, planes: Planes<'_>) -> Result<(), Error> {
        self.check_loadable()?;
        let program = &self.network.program;
        let refused = |problem| QuantizeError::Planes { tensor: name.to_owned(), problem };
        let id = matrices(program).into_iter().find(|&id| program[id].name == name);
        let id = id.ok_or_else(|| refused("the model has no matrix of that name"))?;
        let tensor = &program[id];
        if [planes.scales.len(), planes.columns] != [tensor.matrices * tensor.rows, tensor.columns] {
            return Err(refused("they have another shape").into());
        }
        let (format, bytes) = planes.repack().map_err(refused)?;
        self.programs().for_each(|program| program.set_format(id, format, None));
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

    /// Whether a tensor is converted into memory at load, and so is in no file.
    pub(crate) fn is_made(&self, tensor: TensorId) -> bool {
        self.sources.is_made(tensor)
    }

    pub(crate) fn has_made_on_disk(&self, plan: &Plan) -> bool {
        self.sources.has_made_on_disk(plan)
    }

    fn check_loadable(&self) -> Result<(), Error> {
        if let Some(file_type) = self.planned_as {
            return Err(QuantizeError::OnlyPlanned(file_type).into());
        }
        let bare = self.checkpoints().find(|checkpoint| checkpoint.tensors.is_none());
        bare.map_or(Ok(()), |bare| Err(Error::NoWeights(bare.path.clone())))
    }

    fn checkpoints(&self) -> impl Iterator<Item = &Checkpoint> {
        [&self.checkpoint].into_iter().chain(self.drafter.as_ref().and_then(|drafter| drafter.named.as_ref()))
    }

    /// Its weights, which a model opened from a configuration alone does not have.
    ///
    /// Those that are not read in place are made anew for each call, so a device may use them up.
    pub fn weights(&self) -> Result<Weights, Error> {
        let program = self.whole_program();
        self.weights_of(program, &(0..program.tensors().len()).map(TensorId).collect(), &Observer::default())
    }

    fn weights_of(
        &self,
        program: &Program,
        needed: &BTreeSet<TensorId>,
        observer: &Observer,
    ) -> Result<Weights, Error> {
        self.check_loadable()?;
        let made = self.sources.make(program, needed, &self.checkpoint.path, observer);
        // A change comes first, since it would be the cause of any other error.
        self.checkpoints().try_for_each(Checkpoint::check_unchanged)?;
        made
    }

    /// Fails if `plan` leaves no room in RAM for the weights that are made at load, or would read them from disk.
    pub fn check_room(&self, plan: &Plan) -> Result<(), Error> {
        Ok(plan.machines().into_iter().try_for_each(|plan| self.sources.check_room(plan))?)
    }

    /// Plans it for `machine` and loads it there. The engine deals in token ids and needs no tokenizer.
    pub fn load(&self, machine: &Machine, options: &PlanOptions) -> Result<Engine, Error> {
        self.check_loadable()?;
        let plan = self.plan(machine.hardware(), options)?;
        self.check_room(&plan)?;
        if let Some(cluster) = &machine.cluster {
            cluster.assign(self, &plan);
        }
        let engine = self.load_plan(machine, plan)?;
        if let Some(cluster) = &machine.cluster {
            cluster.wait_until_loaded(engine.plan())?;
        }
        Ok(engine)
    }

    /// Loads what `plan` gives this machine, after downloading any of its files that were left on the hub.
    pub(crate) fn load_plan(&self, machine: &Machine, plan: Plan) -> Result<Engine, Error> {
        let (program, needed) = (self.program_of(&plan), needed_by(&plan));
        let partial: Vec<_> = self.checkpoints().flat_map(|it| &it.parts).filter(|parts| !parts.is_whole()).collect();
        let weights = if partial.is_empty() {
            self.weights_of(program, &needed, &machine.observer)?
        } else {
            partial.iter().try_for_each(|parts| parts.fetch(&self.sources.files_of(&needed)))?;
            self.reopened()?.weights_of(program, &needed, &machine.observer)?
        };
        Ok(machine.load_owned(plan, weights)?)
    }

    /// The same model, with the files that are now at its paths.
    fn reopened(&self) -> Result<Model, Error> {
        let mut model = Model::new(Checkpoint::open(&self.checkpoint.path)?)?;
        if let Some(named) = self.drafter.as_ref().and_then(|drafter| drafter.named.as_ref()) {
            model.set_drafter(Checkpoint::open(&named.path)?)?;
        }
        model.sources.recipe.clone_from(&self.sources.recipe);
        Ok(model)
    }
}
