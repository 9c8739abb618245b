//! Saves how often each expert is chosen, so that the next run's expert caches start warm.
//!
//! The file holds one number for each expert, and nothing of any text.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use offload_backends::{Weights, gpu::ExpertRates};
use offload_placement::{Op, Plan, Program, TensorId};
use serde::{Deserialize, Serialize};

use crate::{Draft, stored};

const KIND: &str = "experts";
/// A process that is killed loses no more than this.
const SAVE_INTERVAL: Duration = Duration::from_secs(60);
/// A rate is stored as the number of tokens, out of this many, that chose the expert.
const TOKENS: f32 = 10_000.0;

/// The file's JSON.
#[derive(Serialize, Deserialize)]
struct StoredExpertRates {
    model: String,
    /// For the gate tensor of each block, how many of [`TOKENS`] chose each expert.
    blocks: BTreeMap<String, Vec<u16>>,
}

/// One model's file of expert rates, which is saved in the background from time to time.
pub(crate) struct ExpertRatesFile {
    path: PathBuf,
    model: String,
    /// This includes the blocks that this run does not cache.
    pub rates: ExpertRates,
    saved: Instant,
    /// The last save, which may still be waiting for the disk.
    writing: Option<JoinHandle<()>>,
}

impl Drop for ExpertRatesFile {
    fn drop(&mut self) {
        self.finish_writing();
    }
}

/// Models of one shape may route differently, so the start of each router counts too.
fn fingerprint(plan: &Plan, weights: &Weights) -> String {
    let (program, mut bytes) = (plan.program(), Vec::new());
    for node in plan.local_nodes() {
        if let Op::Route { router, .. } = node.op {
            bytes.extend(program[router].name.bytes());
            bytes.extend(weights.matrix(program, router, 0).slice(0..1).bytes());
        }
    }
    stored::checksum(bytes)
}

impl ExpertRatesFile {
    /// One that is missing, damaged, of a later version or another model's has no rates.
    pub fn open(folder: &Path, plan: &Plan, weights: &Weights) -> ExpertRatesFile {
        let (program, model) = (plan.program(), fingerprint(plan, weights));
        let path = folder.join(format!("experts-{model}.json"));
        let kept = stored::read::<StoredExpertRates>(&path, KIND).ok().filter(|kept| kept.model == model);
        let (blocks, mut rates) = (kept.map(|kept| kept.blocks).unwrap_or_default(), ExpertRates::new());
        for (index, tensor) in program.tensors().iter().enumerate() {
            if let Some(counts) = blocks.get(&tensor.name).filter(|counts| counts.len() == tensor.matrices) {
                rates.insert(
                    TensorId(index),
                    counts.iter().map(|&count| (f32::from(count) / TOKENS).min(1.0)).collect(),
                );
            }
        }
        ExpertRatesFile { path, model, rates, saved: Instant::now(), writing: None }
    }

    pub fn is_due(&self) -> bool {
        self.saved.elapsed() >= SAVE_INTERVAL
    }

    fn finish_writing(&mut self) {
        if let Some(thread) = self.writing.take() {
            let _ = thread.join();
        }
    }

    /// Another thread writes, so that no token waits for the disk. A failure costs only a cold start, and is ignored.
    pub fn save(&mut self, program: &Program, newer: ExpertRates) {
        self.saved = Instant::now();
        if newer.is_empty() {
            return;
        }
        self.rates.extend(newer);
        let counts = |rates: &[f32]| rates.iter().map(|rate| (rate * TOKENS).round() as u16).collect();
        let blocks = self.rates.iter().map(|(&gate, rates)| (program[gate].name.clone(), counts(rates))).collect();
        let (path, content) = (self.path.clone(), StoredExpertRates { model: self.model.clone(), blocks });
        self.finish_writing();
        self.writing = thread::Builder::new().name("offload-save".into()).spawn(move || write(&path, &content)).ok();
    }
}

fn write(path: &Path, content: &StoredExpertRates) {
    if let Some(folder) = path.parent() {
        let _ = fs::create_dir_all(folder);
    }
    // The name is our own, so even a damaged file is replaced.
    if let Ok(draft) = Draft::create(path, &[]) {
        let _ = stored::write(draft, KIND, 1, content);
    }
}
