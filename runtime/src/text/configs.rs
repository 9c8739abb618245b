//! Reads the optional JSON configuration files beside a model's weights.

use std::path::Path;

use crate::checkpoint::{CheckpointError, Config, exists};

pub(super) const GENERATION: &str = "generation_config.json";
pub(super) const TOKENIZER: &str = "tokenizer_config.json";

/// `None` if the folder has no such file.
pub(super) fn read(folder: &Path, name: &str) -> Result<Option<Config>, CheckpointError> {
    let path = folder.join(name);
    exists(&path).then(|| Config::read(&path)).transpose()
}
