//! The JSON files that lie beside a model's weights.

use std::path::Path;

use serde::de::DeserializeOwned;

use crate::checkpoint::{CheckpointError, Problem, read_text};

pub(super) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, CheckpointError> {
    serde_json::from_str(&read_text(path)?).map_err(|error| Problem::Invalid(error.to_string()).at(path))
}

/// `None` if the folder has no such file.
pub(super) fn read_optional_json<T: DeserializeOwned>(folder: &Path, name: &str) -> Result<Option<T>, CheckpointError> {
    let path = folder.join(name);
    path.exists().then(|| read_json(&path)).transpose()
}
