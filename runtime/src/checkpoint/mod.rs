//! Reads model files in place: GGUF files, Hugging Face folders and llama2.c checkpoints.

mod config;
pub(crate) mod converted;
mod error;
mod file;
pub(crate) mod folder;
pub mod gguf;
pub mod limits;
pub(crate) mod llama2c;
mod tensors;

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    time::SystemTime,
};

pub use config::Config;
pub use converted::ConvertedTensors;
pub use error::{CheckpointError, Problem};
pub(crate) use file::{exists, read_bytes, read_text_up_to};
pub use file::{read_text, read_text_from};
use gguf::{Gguf, Metadata};
use offload_backends::WeightFiles;
pub use tensors::{StoredTensor, StoredTensors};

use crate::hub::PartialDownload;

/// A model's configuration, in the form that its file format stores.
#[derive(Clone, Debug)]
pub enum CheckpointConfig {
    /// A GGUF header.
    Gguf(Metadata),
    /// A Hugging Face `config.json`.
    Config(Config),
    /// A llama2.c header, translated to the keys of `config.json`.
    Llama2c(Config),
}

/// A model's memory-mapped files, of which only the headers have been read.
#[derive(Debug)]
pub struct Checkpoint {
    /// The file or folder that was opened.
    pub path: PathBuf,
    /// The model's configuration.
    pub settings: CheckpointConfig,
    /// Its tensors, or `None` for a `config.json` without weights.
    pub tensors: Option<StoredTensors>,
    /// The graph's own tensors, if `offload quantize` wrote it. `tensors` then has only the original's names and
    /// shapes.
    pub converted: Option<ConvertedTensors>,
    /// The `mtp-*.gguf` that lies beside a GGUF file, if one does.
    pub(crate) head: Option<Result<Box<Checkpoint>, CheckpointError>>,
    /// Set if it is a hub model that a rank of a cluster has opened. Its files may then lack their weights.
    pub(crate) parts: Option<PartialDownload>,
}

impl Checkpoint {
    /// Opens a Hugging Face folder, a GGUF file or its folder, a llama2.c checkpoint, or a `config.json` under any
    /// name.
    pub fn open(path: &Path) -> Result<Checkpoint, CheckpointError> {
        let (settings, tensors) = if path.is_dir() {
            if let Some(first) = folder::only_gguf(path)? {
                file::map_part(&first)?;
                return Checkpoint::open(&first);
            }
            (CheckpointConfig::Config(folder::config(path)?), folder::tensors(path)?)
        } else {
            let file = file::map(path)?;
            if file.bytes().starts_with(converted::MAGIC) {
                return converted::open(&file);
            } else if file.bytes().starts_with(gguf::MAGIC) {
                let head = folder::head_beside(path).map(|head| Checkpoint::of_gguf(&head).map(Box::new));
                return Ok(Checkpoint { head, ..Checkpoint::of_gguf(path)? });
            } else if Config::could_be(path, file.bytes()) {
                (CheckpointConfig::Config(Config::read(path)?), None)
            } else if let Some((config, tensors)) = llama2c::read(&file).map_err(|problem| problem.at(path))? {
                (CheckpointConfig::Llama2c(config), Some(tensors))
            } else {
                return Err(unrecognized(path, file.bytes()).at(path));
            }
        };
        Ok(Checkpoint::new(path, settings, tensors))
    }

    fn new(path: &Path, settings: CheckpointConfig, tensors: Option<StoredTensors>) -> Checkpoint {
        Checkpoint { path: path.to_owned(), settings, tensors, converted: None, head: None, parts: None }
    }

    /// The `mmproj` file that lies beside a GGUF model, if one does.
    pub(crate) fn tower_beside(&self) -> Result<Option<Checkpoint>, CheckpointError> {
        folder::tower_beside(&self.path).map(|path| Checkpoint::of_gguf(&path)).transpose()
    }

    fn of_gguf(path: &Path) -> Result<Checkpoint, CheckpointError> {
        let Gguf { metadata, tensors } = Gguf::open(path)?;
        Ok(Checkpoint::new(path, CheckpointConfig::Gguf(metadata), Some(tensors)))
    }

    /// GGUF keeps some of RoPE's settings as tensors, which are read when the graph is built.
    pub(crate) fn setting_tensors(&self) -> impl Iterator<Item = (&String, &StoredTensor)> {
        self.tensors.iter().flatten().filter(|(name, tensor)| tensor.is_setting(name))
    }

    /// The files that hold [`Checkpoint::setting_tensors`].
    pub(crate) fn setting_files(&self) -> BTreeSet<PathBuf> {
        self.setting_tensors().map(|(_, tensor)| tensor.start.file.path().to_owned()).collect()
    }

    /// The files that hold its tensors.
    pub(crate) fn weight_files(&self) -> BTreeSet<PathBuf> {
        self.tensors.iter().flat_map(StoredTensors::values).map(|tensor| tensor.start.file.path().to_owned()).collect()
    }

    /// The size and modification time of each weight file.
    pub(crate) fn weight_stamps(&self) -> Vec<Option<(u64, Option<SystemTime>)>> {
        let stamp = |path| fs::metadata(path).ok().map(|metadata| (metadata.len(), metadata.modified().ok()));
        self.weight_files().into_iter().map(stamp).collect()
    }

    /// Fails if a file of weights has changed since it was opened, so that what was read from it cannot be trusted.
    pub(crate) fn check_unchanged(&self) -> Result<(), CheckpointError> {
        let starts = self.tensors.iter().flat_map(StoredTensors::values).map(|tensor| &tensor.start);
        WeightFiles::of(starts).check().map_err(|change| Problem::Changed(change.what).at(change.path))
    }
}

/// Explains why a file is not a checkpoint.
fn unrecognized(path: &Path, bytes: &[u8]) -> Problem {
    if file::is_utf16(bytes) {
        return Problem::Utf16;
    }
    let what = if bytes.is_empty() {
        "the file is empty"
    } else if path.extension().is_some_and(|extension| extension == folder::EXTENSION) {
        "a safetensors file does not describe its model; name the folder that holds it and its config.json"
    } else {
        "this is not a GGUF file, a Hugging Face folder, a llama2.c checkpoint or a config.json"
    };
    Problem::Invalid(what.into())
}
