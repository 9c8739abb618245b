//! Finds a model's vision tower, and builds its program.

use std::{collections::BTreeSet, num::NonZeroUsize, path::PathBuf};

use offload_backends::Weights;
use offload_placement::{Program, TensorId};

use super::{ImageMarkup, Preprocessing};
use crate::{Checkpoint, Error, Observer, checkpoint::Problem, models::TowerNetwork, weight_sources::WeightSources};

/// How [`Model::with_vision`](crate::Model::with_vision) finds and sizes a vision tower.
#[derive(Debug, Default)]
pub struct VisionOptions {
    /// An `mmproj` file, or a whole model, whose tower is taken. By default it is the model's own, or the one beside
    /// it.
    pub tower: Option<Checkpoint>,
    /// The most tokens of an image, in place of the model's own limit.
    pub most_tokens: Option<NonZeroUsize>,
    /// Whether images are sure to come. The model must then have a tower, and it gets its RAM whatever that costs.
    pub is_required: bool,
}

/// A vision tower's program and files. No weight has been read yet.
#[derive(Debug)]
pub struct VisionTower {
    pub program: Program,
    pub preprocessing: Preprocessing,
    pub markup: ImageMarkup,
    /// Differs between towers that could give other rows for the same image.
    pub identity: String,
    pub(crate) image_rows: usize,
    pub(super) is_required: bool,
    path: PathBuf,
    sources: WeightSources,
}

impl VisionTower {
    /// The tower for the model of `text`, or why it has none.
    pub(crate) fn open(text: &Checkpoint, options: &VisionOptions) -> Result<VisionTower, Error> {
        let beside = if options.tower.is_none() { text.tower_beside()? } else { None };
        let checkpoint = options.tower.as_ref().or(beside.as_ref()).unwrap_or(text);
        let Some(TowerNetwork { program, weights, rewrites, mut preprocessing, markup, image_rows }) =
            TowerNetwork::outline(checkpoint, text)?
        else {
            let absent = || Problem::Invalid("it has no vision tower".into()).at(&checkpoint.path).into();
            return Err(if options.tower.is_some() { absent() } else { Error::NoTower });
        };
        if let Some(tokens) = options.most_tokens {
            preprocessing.sizing = preprocessing.sizing.within(tokens.get(), preprocessing.cell());
            preprocessing.check().map_err(|problem| problem.at(&checkpoint.path))?;
        }
        Ok(VisionTower {
            identity: format!("{:?} {:?} {preprocessing:?}", checkpoint.weight_files(), checkpoint.weight_stamps()),
            is_required: options.is_required,
            path: checkpoint.path.clone(),
            sources: WeightSources::new(weights, rewrites),
            program,
            preprocessing,
            markup,
            image_rows,
        })
    }

    pub(super) fn weights(&self, observer: &Observer) -> Result<Weights, Error> {
        let all = BTreeSet::from_iter((0..self.program.tensors().len()).map(TensorId));
        self.sources.make(&self.program, &all, &self.path, observer)
    }
}
