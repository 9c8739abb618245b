//! A JSON file of settings, such as `config.json`.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Map, Value};

use super::{
    CheckpointError, Problem,
    file::{BYTE_ORDER_MARK, read_text_up_to},
    limits::{MAX_LIST_ITEMS, MAX_SETTINGS_BYTES, at_most},
};

/// A JSON object whose errors name its file and the key.
#[derive(Clone, Debug)]
pub struct Config {
    path: PathBuf,
    fields: Map<String, Value>,
}

impl Config {
    /// The file that describes the model in a Hugging Face folder.
    pub(crate) const NAME: &str = "config.json";

    /// Settings that stand for those of the file at `path`.
    pub(super) fn new(path: &Path, fields: Map<String, Value>) -> Config {
        Config { path: path.to_owned(), fields }
    }

    /// Reads a file that holds one object.
    pub fn read(path: &Path) -> Result<Config, CheckpointError> {
        match serde_json::from_str(&read_text_up_to(path, MAX_SETTINGS_BYTES)?) {
            Ok(fields) => Ok(Config { path: path.to_owned(), fields }),
            Err(error) => Err(Problem::Invalid(format!("this is not a JSON object: {error}")).at(path)),
        }
    }

    /// Whether a file is named as JSON is, or starts as an object does.
    pub(super) fn could_be(path: &Path, bytes: &[u8]) -> bool {
        let start = bytes.strip_prefix(BYTE_ORDER_MARK.as_bytes()).unwrap_or(bytes).trim_ascii_start();
        // A llama2.c checkpoint may start with this byte too.
        let starts_object = start.starts_with(b"{") && !start.iter().take(64).any(|&byte| byte == 0);
        starts_object || (!bytes.is_empty() && path.extension().is_some_and(|extension| extension == "json"))
    }

    pub(crate) fn fields(&self) -> &Map<String, Value> {
        &self.fields
    }

    /// The file that it is in.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The value of `key`, even if that is null.
    pub fn value(&self, key: &str) -> Option<&Value> {
        self.fields.get(key)
    }

    /// The value of `key` unless it is absent or null, or an error if it is not a `T`.
    pub fn get<'a, T: Deserialize<'a>>(&'a self, key: &str) -> Result<Option<T>, CheckpointError> {
        let Some(value) = self.value(key).filter(|value| !value.is_null()) else { return Ok(None) };
        if let Value::Array(items) = value {
            at_most(&format!("`{key}` list's length"), items.len(), MAX_LIST_ITEMS).map_err(|it| it.at(&self.path))?;
        }
        T::deserialize(value).map(Some).map_err(|error| Problem::Invalid(format!("`{key}`: {error}")).at(&self.path))
    }

    /// The value of `key`, which must be there.
    pub fn require<'a, T: Deserialize<'a>>(&'a self, key: &str) -> Result<T, CheckpointError> {
        self.get(key)?.ok_or_else(|| Problem::Invalid(format!("`{key}` is missing")).at(&self.path))
    }

    /// The object under `key`, unless it is absent, null or empty.
    pub fn section(&self, key: &str) -> Result<Option<Config>, CheckpointError> {
        let fields = self.get::<Map<String, Value>>(key)?.filter(|fields| !fields.is_empty());
        Ok(fields.map(|fields| Config { path: self.path.clone(), fields }))
    }

    /// These settings, with those of the object under `key` in their place where it has any.
    pub(crate) fn overlaid_by(&self, key: &str) -> Result<Config, CheckpointError> {
        let mut overlaid = self.clone();
        overlaid.fields.extend(self.section(key)?.into_iter().flat_map(|section| section.fields));
        Ok(overlaid)
    }
}
