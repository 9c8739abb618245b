//! A JSON configuration file, such as `config.json`.

use std::path::{Path, PathBuf};

use jiter::JsonValue;
use serde::Deserialize;
use serde_json::{Map, Number, Value};

use super::{
    CheckpointError, Problem,
    file::{BYTE_ORDER_MARK, read_text_up_to},
    limits::{MAX_LIST_ITEMS, MAX_SETTINGS_BYTES, at_most},
};

/// A JSON configuration file, or a section of one. Its errors name the file and the key.
#[derive(Clone, Debug)]
pub struct Config {
    path: PathBuf,
    fields: Map<String, Value>,
}

impl Config {
    /// The file that describes the model in a Hugging Face folder.
    pub(crate) const NAME: &str = "config.json";

    /// A configuration with these `fields`, whose errors name `path`.
    pub(super) fn new(path: &Path, fields: Map<String, Value>) -> Config {
        Config { path: path.to_owned(), fields }
    }

    pub(crate) fn empty(path: &Path) -> Config {
        Config::new(path, Map::new())
    }

    /// This configuration, overridden by the fields of `object`.
    pub(crate) fn with(mut self, object: Value) -> Config {
        if let Value::Object(fields) = object {
            self.fields.extend(fields);
        }
        self
    }

    /// Reads a file that holds one object, as Python writes it: with `Infinity` and `NaN` among the numbers.
    pub fn read(path: &Path) -> Result<Config, CheckpointError> {
        let text = read_text_up_to(path, MAX_SETTINGS_BYTES)?;
        let cause = match JsonValue::parse(text.as_bytes(), true).as_ref().map(to_value) {
            Ok(Value::Object(fields)) => return Ok(Config::new(path, fields)),
            Ok(_) => "it holds another kind of value".to_owned(),
            Err(error) => error.description(text.as_bytes()),
        };
        Err(Problem::Invalid(format!("this is not a JSON object: {cause}")).at(path))
    }

    /// Whether a file has the `.json` extension, or starts like a JSON object.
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
        self.get(key)?.ok_or_else(|| self.missing(key))
    }

    pub(crate) fn missing(&self, key: &str) -> CheckpointError {
        Problem::Invalid(format!("`{key}` is missing")).at(&self.path)
    }

    /// The object under `key`, unless it is absent, null or empty.
    pub fn section(&self, key: &str) -> Result<Option<Config>, CheckpointError> {
        let fields = self.get::<Map<String, Value>>(key)?.filter(|fields| !fields.is_empty());
        Ok(fields.map(|fields| Config { path: self.path.clone(), fields }))
    }

    /// This configuration, overridden by the fields of the section under `key`.
    pub(crate) fn overlaid_by(&self, key: &str) -> Result<Config, CheckpointError> {
        let mut overlaid = self.clone();
        overlaid.fields.extend(self.section(key)?.into_iter().flat_map(|section| section.fields));
        Ok(overlaid)
    }
}

/// `Infinity` and `NaN` become strings, so that they are an error only if their key is read.
fn to_value(value: &JsonValue<'_>) -> Value {
    match value {
        JsonValue::Null => Value::Null,
        JsonValue::Bool(flag) => Value::from(*flag),
        JsonValue::Int(number) => Value::from(*number),
        JsonValue::BigInt(number) => {
            let digits = number.to_string();
            digits.parse().map_or(Value::String(digits), Value::Number)
        }
        // Python takes `4096.0` for most sizes.
        JsonValue::Float(number) if f64::from(*number as u32) == *number => Value::from(*number as u32),
        JsonValue::Float(number) => Number::from_f64(*number).map_or_else(|| number.to_string().into(), Value::Number),
        JsonValue::Str(text) => Value::from(text.as_ref()),
        JsonValue::Array(items) => items.iter().map(to_value).collect(),
        JsonValue::Object(fields) => fields.iter().map(|(key, value)| (key.as_ref(), to_value(value))).collect(),
    }
}
