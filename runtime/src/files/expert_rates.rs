//! How often a model's experts were chosen, kept so that the next run's GPU caches start warm.
//!
//! The file holds one number for each expert, and nothing of any text.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use offload_backends::{Weights, gpu::ExpertRates};
use offload_placement::{Op, Program, TensorId};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{Draft, stored};

const KIND: &str = "experts";
/// A process that is killed loses no more than this.
const SAVE_INTERVAL: Duration = Duration::from_secs(60);
/// Rates are stored as whole numbers of this many tokens.
const TOKENS: f32 = 10_000.0;

#[derive(Serialize, Deserialize)]
struct StoredRates {
    model: String,
    /// For the gate tensor of each block, how many of [`TOKENS`] chose each expert.
    blocks: BTreeMap<String, Vec<u16>>,
}

/// The file of one model.
pub(crate) struct ExpertRatesFile {
    path: PathBuf,
    model: String,
    /// With the blocks that this run does not cache.
    pub rates: ExpertRates,
    saved: Instant,
}

/// Models of one shape may route differently, so the start of each router counts too.
fn fingerprint(program: &Program, weights: &Weights) -> String {
    let mut hash = Sha256::new();
    for node in program.nodes() {
        if let Op::Route { router, .. } = node.op {
            hash.update(&program[router].name);
            hash.update(weights.matrix(program, router, 0).slice(0..1).bytes());
        }
    }
    hash.finalize()[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}

impl ExpertRatesFile {
    /// One that is missing, damaged, of a later version or another model's has no rates.
    pub fn open(folder: &Path, program: &Program, weights: &Weights) -> ExpertRatesFile {
        let model = fingerprint(program, weights);
        let path = folder.join(format!("experts-{model}.json"));
        let kept = stored::read::<StoredRates>(&path, KIND).ok().filter(|kept| kept.model == model);
        let (blocks, mut rates) = (kept.map(|kept| kept.blocks).unwrap_or_default(), ExpertRates::new());
        for (index, tensor) in program.tensors().iter().enumerate() {
            if let Some(counts) = blocks.get(&tensor.name).filter(|counts| counts.len() == tensor.matrices) {
                rates.insert(
                    TensorId(index),
                    counts.iter().map(|&count| (f32::from(count) / TOKENS).min(1.0)).collect(),
                );
            }
        }
        ExpertRatesFile { path, model, rates, saved: Instant::now() }
    }

    pub fn is_due(&self) -> bool {
        self.saved.elapsed() >= SAVE_INTERVAL
    }

    /// A failure costs only a cold start, so it is not reported.
    pub fn save(&mut self, program: &Program, newer: ExpertRates) {
        self.saved = Instant::now();
        if newer.is_empty() {
            return;
        }
        self.rates.extend(newer);
        let counts = |rates: &[f32]| rates.iter().map(|rate| (rate * TOKENS).round() as u16).collect();
        let blocks = self.rates.iter().map(|(&gate, rates)| (program[gate].name.clone(), counts(rates))).collect();
        let _ = self.path.parent().map(fs::create_dir_all);
        // The name is our own, so even a damaged file is replaced.
        if let Ok(draft) = Draft::create(&self.path, &[]) {
            let _ = stored::write(draft, KIND, 1, &StoredRates { model: self.model.clone(), blocks });
        }
    }
}
