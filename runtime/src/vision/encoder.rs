//! Encodes images with a vision tower, which it loads on first use, and caches the latest embeddings.

use std::{collections::VecDeque, sync::Arc};

use offload_backends::Weights;
use offload_placement::{DeviceId, Placement, Plan, lower};

use super::{Image, Pixels, VisionTower, bf16};
use crate::{
    Error, Machine,
    engine::{Engine, TierTotals},
};

/// The size of the embedding cache, which helps when a prompt changes before its images.
const CACHE_BYTES: usize = 64 << 20;

/// An image's digest, and the number of one of its parts.
type PartName = ([u8; 32], usize);

/// Turns images into embeddings for the text model, by running a planned vision tower.
pub struct ImageEncoder {
    tower: Arc<VisionTower>,
    plan: Plan,
    loaded: Option<(Engine, Weights)>,
    /// The parts of the image that is being encoded.
    cut: Option<([u8; 32], Vec<Pixels>)>,
    /// The cached embeddings, the oldest first.
    cache: VecDeque<(PartName, Arc<[f32]>)>,
}

impl ImageEncoder {
    /// Loads nothing yet.
    pub fn new(tower: Arc<VisionTower>, plan: Plan) -> ImageEncoder {
        ImageEncoder { tower, plan, loaded: None, cut: None, cache: VecDeque::new() }
    }

    /// Where the tower runs.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Where its time has gone, if it has been loaded.
    pub fn tiers(&self) -> &[TierTotals] {
        self.loaded.as_ref().map_or(&[], |(engine, _)| engine.timings().tiers())
    }

    /// Sets those totals to zero.
    pub fn reset_timings(&mut self) {
        if let Some((engine, _)) = &mut self.loaded {
            engine.reset_timings();
        }
    }

    /// An image, resized and cut as the tower takes it.
    pub fn parts_of(&self, image: &Image) -> Result<Vec<Pixels>, Error> {
        let layout = self.tower.preprocessing.layout(image.size()).map_err(|problem| image.error(problem))?;
        Ok(self.tower.preprocessing.sizing.cut(image.decode()?, layout))
    }

    /// The text model's rows for one part of an image.
    pub fn encode(&mut self, machine: &Machine, image: &Image, part: usize) -> Result<Arc<[f32]>, Error> {
        let name = (image.digest(), part);
        if let Some((_, rows)) = self.cache.iter().find(|(other, _)| *other == name) {
            return Ok(Arc::clone(rows));
        }
        let parts = match self.cut.take() {
            Some((digest, parts)) if digest == image.digest() => parts,
            _ => self.parts_of(image)?,
        };
        let rows = self.encode_pixels(machine, &parts[part])?;
        self.cut = (part + 1 < parts.len()).then_some((image.digest(), parts));
        self.cache.push_back((name, Arc::clone(&rows)));
        while self.cache.iter().map(|(_, rows)| size_of_val(&**rows)).sum::<usize>() > CACHE_BYTES {
            self.cache.pop_front();
        }
        Ok(rows)
    }

    /// Like [`ImageEncoder::encode`], for pixels that are already resized to whole tokens within the tower's limit.
    pub fn encode_pixels(&mut self, machine: &Machine, part: &Pixels) -> Result<Arc<[f32]>, Error> {
        // After a failure, the next image loads it anew.
        let (mut engine, weights) = self.loaded.take().map_or_else(|| self.load(machine), Ok)?;
        let VisionTower { program, preprocessing, .. } = &*self.tower;
        let rows = engine
            .encode_image(preprocessing.patches(part.size), preprocessing.values(part, program, &weights).into())?;
        self.loaded = Some((engine, weights));
        Ok(rows)
    }

    fn load(&self, machine: &Machine) -> Result<(Engine, Weights), Error> {
        crate::thread_pool::start()?;
        let mut plan = self.plan.clone();
        let mut weights = self.tower.weights(&machine.observer)?;
        let is_in_ram = plan.homes().iter().all(|&home| home == DeviceId::HOST) && !plan.disk().is_used();
        if is_in_ram && machine.isa().has_bf16() {
            let program = bf16::restore(&self.tower.program, &mut weights)?;
            plan = lower(&program, plan.hardware(), plan.limits(), &Placement::new(plan.homes().to_vec()))?;
        }
        Ok((machine.load(plan, &weights)?, weights))
    }
}
