//! Writes a quantized `.offload` file, with only a few rows in memory and a few shards on disk at a time.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    path::{Path, PathBuf},
};

use offload_backends::Weights;
use offload_placement::TensorId;
use rayon::prelude::*;

use super::{Quantization, QuantizationRecipe, QuantizeError};
use crate::{
    Draft, Error, FileError,
    checkpoint::{
        self, Checkpoint, CheckpointConfig, Problem, StoredTensor,
        converted::{self, ConvertedTensor, Documents, TensorIndex},
        llama2c,
    },
    hub::{Hub, Progress, Shards, small_files},
    locate::{CheckpointLocation, location_of},
    models::Network,
};

/// Every tensor starts on a cache line.
const ALIGNMENT: usize = 64;

/// A progress report from [`save`].
#[derive(Clone, Copy, Debug)]
pub enum Step<'a> {
    /// It fetches one file of a hub model.
    Downloading(Progress<'a>),
    /// It has written `done` of the `total` bytes of tensors. `file` is the tensor that it has come to.
    Converting(Progress<'a>),
}

/// A summary of the file that [`save`] wrote.
#[derive(Clone, Debug)]
pub struct Saved {
    /// The size of the file.
    pub bytes: u64,
    /// The weights in it.
    pub parameters: u64,
    /// Warnings for the user.
    pub notes: Vec<String>,
}

/// Converts the model `name` into the file `out`, which then holds all that it takes to run it.
///
/// A hub model that the cache lacks is fetched a shard at a time, and each is deleted once it has been converted.
pub fn save(
    name: &Path,
    out: &Path,
    quantization: Quantization,
    progress: &mut dyn FnMut(Step<'_>),
) -> Result<Saved, Error> {
    quantization.check_convertible()?;
    if out.exists() && !out.is_file() && !out.is_dir() {
        return Err(QuantizeError::NotAFile.into());
    }
    let is_input = |path: &Path| path.is_file() && same_file::is_same_file(name, path).unwrap_or(false);
    if is_input(out) || is_input(&Draft::path_for(out)) {
        return Err(QuantizeError::OntoItself.into());
    }
    crate::thread_pool::start()?;
    let draft = Draft::create(out, converted::MAGIC)?;
    let failed = |cause| Error::Download { name: name.to_owned(), cause };
    let mut shards = match location_of(name)? {
        CheckpointLocation::Hub(id) => Hub::from_env().and_then(|hub| hub.shards(&id)).map_err(failed)?,
        CheckpointLocation::Local(path) => Shards::at_hand(path),
    };
    let settings = Checkpoint::open(shards.path())?.setting_files();
    shards.hold(&settings, &mut |step| progress(Step::Downloading(step))).map_err(failed)?;

    let mut writer = ConvertedWriter::start(draft, &Checkpoint::open(shards.path())?, quantization)?;
    loop {
        let lacking = writer.write_available(&shards, progress)?;
        // First comes what lets a shard go: a matrix may have its scales in the next one.
        let (begun, others): (Vec<_>, _) = lacking
            .into_iter()
            .partition(|files| files.iter().any(|file| shards.has(file) && !settings.contains(file)));
        let Some(next) = begun.first().or(others.iter().min()) else { return Ok(writer.finish()?) };
        let kept = begun.iter().flatten().filter(|file| shards.has(file));
        let wanted = kept.chain(next).chain(&settings).cloned().collect();
        shards.hold(&wanted, &mut |step| progress(Step::Downloading(step))).map_err(failed)?;
    }
}

/// Writes a `.offload` file, a matrix at a time as its shards arrive.
struct ConvertedWriter {
    draft: Draft,
    recipe: QuantizationRecipe,
    /// Where each tensor starts.
    offsets: Vec<usize>,
    /// For each tensor, the matrices that are not written yet.
    unwritten: Vec<Vec<usize>>,
    written_bytes: u64,
    documents: Documents,
    /// The end of the space allocated so far.
    end: usize,
}

impl ConvertedWriter {
    /// Lays the file out, and writes all but the graph's tensors.
    fn start(draft: Draft, checkpoint: &Checkpoint, quantization: Quantization) -> Result<ConvertedWriter, Error> {
        let stored = checkpoint.tensors.as_ref().ok_or_else(|| Error::NoWeights(checkpoint.path.clone()))?;
        let program = Network::outline_with_head(checkpoint)?.0.program;
        let mut recipe = QuantizationRecipe::new(&program, quantization)?;
        if let (None, Some(Ok(head))) = (program.draft_kind(), &checkpoint.head) {
            let name = head.path.file_name().unwrap_or_default().display();
            recipe.notes.push(format!("the multi-token head {name} is not included; name it with --draft"));
        }
        let mut end = converted::HEADER_BYTES;
        let mut offsets = Vec::new();
        let mut tensors = BTreeMap::new();
        for tensor in &recipe.tensors {
            let offset = end.next_multiple_of(ALIGNMENT);
            let shape = [tensor.matrices, tensor.rows, tensor.columns];
            tensors.insert(tensor.name.clone(), ConvertedTensor { format: tensor.format.gguf_id(), shape, offset });
            offsets.push(offset);
            end = offset + tensor.bytes() as usize;
        }
        draft.check_room(end as u64)?;
        let unwritten = recipe.tensors.iter().map(|tensor| (0..tensor.matrices).collect()).collect();
        let mut writer =
            ConvertedWriter { draft, recipe, offsets, unwritten, written_bytes: 0, documents: Documents::new(), end };

        let mut settings = BTreeMap::new();
        for (name, StoredTensor { shape, format, start }) in checkpoint.setting_tensors() {
            let Ok(format) = format else { continue };
            let offset = writer.append(&start.file.bytes()[start.offset..][..format.row_bytes(shape[0])])?.start;
            settings
                .insert(name.clone(), ConvertedTensor { format: format.gguf_id(), shape: [1, 1, shape[0]], offset });
        }
        let original = stored.iter().map(|(name, tensor)| (name.clone(), tensor.shape.clone())).collect();
        writer.add_document(converted::CONTENTS, &to_json(&TensorIndex { tensors, original, settings }))?;
        match &checkpoint.settings {
            CheckpointConfig::Gguf(metadata) => {
                writer.add_document(converted::GGUF_METADATA, &metadata.to_embedded())?
            }
            CheckpointConfig::Config(config) => {
                let names = small_files(|name| checkpoint::exists(&config.path().with_file_name(name)));
                writer.add_files_beside(config.path(), &names)?;
            }
            CheckpointConfig::Llama2c(config) => {
                writer.add_document(converted::LLAMA2C, &to_json(config.fields()))?;
                writer.add_files_beside(config.path(), &[llama2c::TOKENIZER])?;
            }
        }
        Ok(writer)
    }

    fn append(&mut self, bytes: &[u8]) -> Result<Range<usize>, FileError> {
        self.draft.write_at(self.end, bytes)?;
        self.end += bytes.len();
        Ok(self.end - bytes.len()..self.end)
    }

    fn add_document(&mut self, name: &str, bytes: &[u8]) -> Result<(), FileError> {
        let range = self.append(bytes)?;
        self.documents.insert(name.to_owned(), range);
        Ok(())
    }

    fn add_files_beside(&mut self, settings: &Path, names: &[&str]) -> Result<(), Error> {
        for name in names {
            let path = settings.with_file_name(name);
            if checkpoint::exists(&path) {
                self.add_document(name, &checkpoint::read_bytes(&path)?)?;
            }
        }
        Ok(())
    }

    /// Writes every matrix whose files are there. Returns the sets of files that the others need.
    fn write_available(
        &mut self,
        shards: &Shards,
        progress: &mut dyn FnMut(Step<'_>),
    ) -> Result<BTreeSet<BTreeSet<PathBuf>>, Error> {
        let checkpoint = Checkpoint::open(shards.path())?;
        let (network, rewrites) = Network::outline_with_head(&checkpoint)?;
        let weights = network.weights.filter(|_| self.recipe.is_for(&network.program));
        let changed = || Problem::Invalid("the model changed while it was converted".into()).at(&checkpoint.path);
        let mut weights = weights.ok_or_else(changed)?;
        let mut lacking = BTreeSet::new();
        let total = self.recipe.tensors.iter().map(|tensor| tensor.bytes()).sum();
        for id in (0..self.offsets.len()).map(TensorId) {
            let rewrite = rewrites.iter().find(|rewrite| rewrite.tensor == id);
            let (mut ready, mut waiting) = (Vec::new(), Vec::new());
            for &matrix in &self.unwritten[id.0] {
                let files = match rewrite {
                    Some(rewrite) => rewrite.sources.iter().collect(),
                    None => {
                        let extent = &weights.0[id.0][matrix];
                        Vec::from_iter(extent.scales.iter().map(|(file, _)| file).chain([&extent.file]))
                    }
                };
                if files.iter().all(|file| shards.has(file.path())) {
                    ready.push(matrix);
                } else {
                    waiting.push(matrix);
                    lacking.insert(files.iter().map(|file| file.path().to_owned()).collect());
                }
            }
            if ready.is_empty() {
                continue;
            }
            let tensor = &self.recipe.tensors[id.0];
            progress(Step::Converting(Progress { file: &tensor.name, done: self.written_bytes, total }));
            if let Some(rewrite) = rewrite {
                weights.0[id.0] = (rewrite.make)().map_err(|problem| problem.at(&checkpoint.path))?;
            }
            ready.par_iter().try_for_each(|&matrix| self.write_matrix(&weights, id, matrix))?;
            // This frees what was rewritten.
            weights.0[id.0].clear();
            self.written_bytes += ready.len() as u64 * tensor.matrix_bytes();
            self.unwritten[id.0] = waiting;
        }
        checkpoint.check_unchanged()?;
        Ok(lacking)
    }

    fn write_matrix(&self, weights: &Weights, id: TensorId, matrix: usize) -> Result<(), Error> {
        let (recipe, row_bytes) = (&self.recipe, self.recipe.row_bytes(id));
        let start = self.offsets[id.0] + matrix * recipe.tensors[id.0].matrix_bytes() as usize;
        recipe.pieces(id).try_for_each(|rows| {
            let mut bytes = vec![0; rows.len() * row_bytes];
            recipe.convert(id, recipe.source(weights, id, matrix), rows.start, &mut bytes)?;
            Ok::<_, Error>(self.draft.write_at(start + rows.start * row_bytes, &bytes)?)
        })?;
        recipe.release(weights, id, matrix);
        Ok(())
    }

    /// The header comes last, so that an unfinished file is never taken for a model.
    fn finish(mut self) -> Result<Saved, FileError> {
        let documents = self.append(&to_json(&self.documents))?;
        self.draft.write_at(0, &converted::header(documents))?;
        self.draft.finish()?;
        let parameters = self.recipe.tensors.iter().map(|tensor| tensor.matrices as u64 * tensor.matrix_parameters());
        Ok(Saved { bytes: self.end as u64, parameters: parameters.sum(), notes: self.recipe.notes })
    }
}

fn to_json(value: &impl serde::Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("maps with strings for keys are JSON")
}
