//! Where a model's weights come from: its files as they are, or memory that they are converted into at load.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    path::{Path, PathBuf},
};

use offload_backends::Weights;
use offload_placement::{DeviceId, Plan, Program, TensorId};

use crate::{
    Error, Observer, Task,
    models::TensorRewrite,
    quantize::{QuantizationRecipe, QuantizeError, in_memory},
};

/// The model's own tensors that the machine of `plan` reads, whole or in part.
pub(crate) fn needed_by(plan: &Plan) -> BTreeSet<TensorId> {
    plan.local_nodes().flat_map(|node| node.op.tensors()).map(|tensor| plan.program().source_of(tensor)).collect()
}

/// The source of each of a model's tensors: a file, a rewrite, a quantization or the caller's own bytes.
pub(crate) struct WeightSources {
    /// None for a configuration alone.
    stored: Option<Weights>,
    /// What the family must lay out differently.
    rewrites: BTreeMap<TensorId, TensorRewrite>,
    /// What is quantized after that.
    pub recipe: Option<QuantizationRecipe>,
    /// What the caller has replaced.
    pub given: BTreeMap<TensorId, Vec<u8>>,
}

impl fmt::Debug for WeightSources {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("WeightSources").finish_non_exhaustive()
    }
}

impl WeightSources {
    pub fn new(stored: Option<Weights>, rewrites: Vec<TensorRewrite>) -> Self {
        let rewrites = rewrites.into_iter().map(|rewrite| (rewrite.tensor, rewrite)).collect();
        WeightSources { stored, rewrites, recipe: None, given: BTreeMap::new() }
    }

    /// Puts a drafter's weights after the model's `own_tensors`, in place of any earlier drafter's.
    pub fn set_drafter(&mut self, own_tensors: usize, weights: Option<Weights>, rewrites: Vec<TensorRewrite>) {
        if let Some(stored) = &mut self.stored {
            stored.0.truncate(own_tensors);
            stored.0.extend(weights.unwrap_or_default().0);
        }
        self.rewrites.retain(|tensor, _| tensor.0 < own_tensors);
        self.rewrites.extend(rewrites.into_iter().map(|rewrite| (rewrite.tensor, rewrite)));
    }

    fn recipe_for(&self, tensor: TensorId) -> Option<&QuantizationRecipe> {
        self.recipe.as_ref().filter(|recipe| recipe.converts(tensor))
    }

    pub fn is_made(&self, tensor: TensorId) -> bool {
        let is_copied = self.rewrites.get(&tensor).is_some_and(|rewrite| rewrite.is_copy);
        self.given.contains_key(&tensor) || is_copied || self.recipe_for(tensor).is_some()
    }

    /// Whether `plan` would read from disk what is in no file.
    pub fn has_made_on_disk(&self, plan: &Plan) -> bool {
        plan.disk().tensors().any(|tensor| self.is_made(plan.program().source_of(tensor)))
    }

    /// The files that these tensors are read or made from.
    pub fn files_of(&self, tensors: &BTreeSet<TensorId>) -> BTreeSet<PathBuf> {
        let stored = self.stored.iter().flat_map(|weights| tensors.iter().flat_map(|tensor| &weights.0[tensor.0]));
        let in_place = stored.flat_map(|extent| extent.scales.iter().map(|(file, _)| file).chain([&extent.file]));
        let rewritten = tensors.iter().filter_map(|tensor| self.rewrites.get(tensor)).flat_map(|it| &it.sources);
        in_place.chain(rewritten).map(|file| file.path().to_owned()).collect()
    }

    /// Fails unless RAM can hold all that is made, wherever it goes afterwards, and the disk tier needs none of it.
    pub fn check_room(&self, plan: &Plan) -> Result<(), QuantizeError> {
        let made = needed_by(plan).into_iter().filter(|&tensor| self.is_made(tensor));
        let bytes = made.map(|tensor| plan.program()[tensor].bytes()).sum();
        let budget_bytes = plan.hardware().memory(DeviceId::HOST).budget_bytes;
        if bytes > budget_bytes || self.has_made_on_disk(plan) {
            Err(QuantizeError::TooLargeForRam { bytes, budget_bytes })
        } else {
            Ok(())
        }
    }

    /// The weights of `program`, which is that of the model at `path`. Only those that are `needed` may be read.
    pub fn make(
        &self,
        program: &Program,
        needed: &BTreeSet<TensorId>,
        path: &Path,
        observer: &Observer,
    ) -> Result<Weights, Error> {
        let mut weights = self.stored.clone().ok_or_else(|| Error::NoWeights(path.to_owned()))?;
        if self.recipe.is_some() || !self.rewrites.is_empty() {
            crate::thread_pool::start()?;
        }
        // One after the other, so that only one tensor is ever in memory both rewritten and quantized.
        let bytes_to_make = |id: TensorId| if self.is_made(id) { program[id].bytes() } else { 0 };
        let total = needed.iter().copied().map(bytes_to_make).sum();
        let reporter = observer.begin(Task::Converting);
        let mut done = 0;
        for &id in needed {
            reporter.report(done, total);
            done += bytes_to_make(id);
            if let Some(bytes) = self.given.get(&id) {
                weights.0[id.0] = in_memory(&program[id], |out| out.copy_from_slice(bytes))?;
                continue;
            }
            if let Some(rewrite) = self.rewrites.get(&id) {
                weights.0[id.0] = (rewrite.make)().map_err(|problem| problem.at(path))?;
            }
            if let Some(recipe) = self.recipe_for(id) {
                weights.0[id.0] = recipe.convert_in_memory(&weights, id)?;
            }
        }
        Ok(weights)
    }
}
