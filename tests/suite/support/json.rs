//! Reads and merges JSON, and opens models from a `config.json` that a test supplies.

use std::{fs, path::Path};

use offload::{Model, PlanOptions, placement::Hardware};
use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};

use super::fixtures::{copy, edit_json};

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// The object `base`, with the keys of `changes` set.
pub fn merged(mut base: Value, changes: Value) -> Value {
    base.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    base
}

/// A temporary file that holds `config`.
pub fn config_file(config: &Value) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, config.to_string()).unwrap();
    file
}

/// A model without weights, from its `config.json` alone.
pub fn open_config(config: &Value) -> Model {
    Model::open(config_file(config).path()).unwrap()
}

/// Plans the model of `config` for two RTX 3090s, and returns its parameter count.
pub fn planned_parameters(config: &Value) -> u64 {
    let hardware = Hardware::preset("rtx3090x2-64g").unwrap();
    open_config(config).plan(&hardware, &PlanOptions::default()).unwrap().program().parameters()
}

/// A copy of a fixture folder, with the keys of `changes` set in its `config.json`.
pub fn copy_with_config(fixture: &str, changes: &Value) -> TempDir {
    let folder = copy(fixture);
    edit_json(&folder.path().join("config.json"), changes);
    folder
}
