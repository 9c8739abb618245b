//! Reads a model's hyperparameters ("settings") from either `config.json` or GGUF keys.
//!
//! A setting is asked for by transformers' name, and `aliases` lists its other keys. One that only GGUF has is asked
//! for as `{arch}.KEY`.

mod aliases;
mod tower;
mod unread;

use std::{cell::RefCell, collections::BTreeSet, rc::Rc};

pub use aliases::Aliases;
use offload_placement::DraftKind;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
pub(crate) use tower::PROCESSOR_FILES;

use super::{Result, families::Family};
use crate::checkpoint::{self, Checkpoint, Config, Problem, StoredTensor, StoredTensors, gguf::Metadata};

/// A model's hyperparameters, by transformers' names. It records which keys were read, to refuse those that were not.
#[derive(Clone)]
pub struct ModelSettings<'a> {
    pub family: &'static Family,
    /// The file's own keys and values.
    pub stated: Rc<Config>,
    defaults: Rc<Config>,
    /// A GGUF file's architecture and tensors.
    gguf: Option<(&'a str, &'a StoredTensors)>,
    /// The keys that have been read, here or in a section.
    read: Rc<RefCell<BTreeSet<String>>>,
}

impl<'a> ModelSettings<'a> {
    /// Finds a checkpoint's family, and the settings of its text model.
    pub fn open(checkpoint: &'a Checkpoint) -> Result<Self> {
        match &checkpoint.settings {
            checkpoint::CheckpointConfig::Gguf(metadata) => {
                ModelSettings::of_gguf(metadata, checkpoint.tensors.as_ref())
            }
            checkpoint::CheckpointConfig::Config(config) | checkpoint::CheckpointConfig::Llama2c(config) => {
                ModelSettings::of_config(config)
            }
        }
    }

    fn of_config(outer: &Config) -> Result<Self> {
        let family = Family::of_config(outer)?;
        let mut text = outer.overlaid_by("text_config")?;
        // The head belongs to the outer model.
        if let Some(is_tied) = outer.get::<bool>("tie_word_embeddings")? {
            text = text.with(json!({ "tie_word_embeddings": is_tied }));
        }
        Ok(ModelSettings::new(family, text, json!({ "rms_norm_eps": 1e-6 })))
    }

    fn of_gguf(metadata: &'a Metadata, tensors: Option<&'a StoredTensors>) -> Result<Self> {
        let tensors =
            tensors.filter(|all| !all.is_empty()).ok_or(Problem::Invalid("the file has no tensors".into()))?;
        if let Some(kind @ ("adapter" | "imatrix" | "mmproj")) = metadata.get("general.type")? {
            return Err(Problem::Invalid(format!("this is not a model: its `general.type` is `{kind}`")));
        }
        let architecture = metadata.require("general.architecture")?;
        let family = Family::with_architecture(architecture, tensors)?;
        // Bonsai 2's weights are rotated in a way that these keys describe.
        if let Some(key) = metadata.keys().find(|key| key.starts_with("prism.hadamard.")) {
            return Err(Problem::Unsupported(format!("a model with rotated weights (`{key}`)")));
        }
        let stated = metadata.settings(architecture)?;
        let defaults = json!({ "{arch}.rope.scaling.type": "linear" });
        Ok(ModelSettings { gguf: Some((architecture, tensors)), ..ModelSettings::new(family, stated, defaults) })
    }

    fn new(family: &'static Family, stated: Config, usual_defaults: Value) -> Self {
        let defaults = Config::empty(stated.path()).with(usual_defaults).with((family.defaults)());
        ModelSettings { family, stated: stated.into(), defaults: defaults.into(), gguf: None, read: Rc::default() }
    }

    pub fn is_gguf(&self) -> bool {
        self.gguf.is_some()
    }

    /// A tensor of a GGUF file. GGUF has no keys for some settings, which its tensors show instead.
    pub fn gguf_tensor(&self, name: &str) -> Option<&'a StoredTensor> {
        self.gguf?.1.get(name)
    }

    /// How many layers the model has, and how many multi-token layers follow them.
    pub fn layer_counts(&self) -> Result<(usize, usize)> {
        // transformers 5 lists Nemotron's layers without counting them.
        let listed = self.get::<Vec<String>>("layers_block_type")?.map(|blocks| blocks.len());
        let counted = self.get("num_hidden_layers")?.or(listed).ok_or_else(|| self.missing("num_hidden_layers"))?;
        let draft_layers = self.draft_layers(counted)?;
        // GGUF counts them among the others.
        Ok((if self.is_gguf() { counted.saturating_sub(draft_layers) } else { counted }, draft_layers))
    }

    /// Whether the files hold only a draft head, and no model.
    pub fn is_only_a_head(&self) -> bool {
        let has_tensor = |mark: &str| self.gguf.is_some_and(|(_, all)| all.keys().any(|name| name.contains(mark)));
        let is_assistant = self.family.head.as_ref().is_some_and(|head| head.kind == DraftKind::Assistant);
        is_assistant || has_tensor(".nextn.") && !has_tensor("blk.0.")
    }

    /// How many multi-token layers there are, where `counted` is the file's layer count.
    fn draft_layers(&self, counted: usize) -> Result<usize> {
        let stated = self.get("num_nextn_predict_layers")?.unwrap_or(0);
        // Some GGUF files of DeepSeek V4 state one that they neither hold nor count. The layer in its place is an
        // ordinary one.
        let has = |name: &str| self.gguf_tensor(&format!("blk.{}.{name}", counted.saturating_sub(stated))).is_some();
        Ok(if has("hc_attn_fn.weight") && !has("nextn.eh_proj.weight") { 0 } else { stated })
    }

    /// The keys that a setting may have in this file format, in the order in which they are tried.
    fn aliases<'n>(&self, name: &'n str) -> Vec<&'n str> {
        let is_native = |alias: &&str| alias.starts_with("{arch}.") == self.is_gguf();
        let listed =
            |table: Aliases| table.iter().filter(move |row| row.0 == name).flat_map(|row| row.1.iter().copied());
        let own: Vec<&str> = listed(self.family.aliases).filter(is_native).collect();
        let usual = [name].into_iter().chain(listed(aliases::USUAL)).filter(is_native);
        if own.is_empty() { usual.collect() } else { own }
    }

    fn key(&self, alias: &str) -> String {
        alias.replace("{arch}", self.gguf.map_or("", |(architecture, _)| architecture))
    }

    /// The key under which the file states a setting, and its value. The key then counts as read.
    fn find<T: DeserializeOwned>(&self, name: &str) -> Result<Option<(String, T)>> {
        for key in self.aliases(name).into_iter().map(|alias| self.key(alias)) {
            if let Some(value) = self.stated.get(&key)? {
                self.read.borrow_mut().insert(key.clone());
                return Ok(Some((key, value)));
            }
        }
        Ok(None)
    }

    /// A setting's value, or else its default if it has one.
    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        match (self.find(name)?, self.aliases(name).first()) {
            (None, Some(alias)) => Ok(self.defaults.get(alias)?),
            (stated, _) => Ok(stated.map(|(_, value)| value)),
        }
    }

    pub fn require<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        self.get(name)?.ok_or_else(|| self.missing(name))
    }

    pub fn missing(&self, name: &str) -> Problem {
        let key = self.key(self.aliases(name).first().unwrap_or(&name));
        if self.is_gguf() {
            Problem::Invalid(format!("the GGUF header lacks `{key}`"))
        } else {
            self.stated.missing(&key).into()
        }
    }

    /// A flag that is off unless it is set.
    pub fn flag(&self, name: &str) -> Result<bool> {
        Ok(self.get(name)?.unwrap_or(false))
    }

    /// A number that counts as not set when it is zero.
    pub fn nonzero<T: DeserializeOwned + Default + PartialEq>(&self, name: &str) -> Result<Option<T>> {
        Ok(self.get(name)?.filter(|number| *number != T::default()))
    }

    /// A setting that a null turns off, where otherwise a null stands for the default.
    pub fn nullable<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        if self.stated.value(name) == Some(&Value::Null) { Ok(None) } else { self.get(name) }
    }

    /// Item `index` of a setting that is a list, or its value if it is not.
    pub fn item<T: DeserializeOwned>(&self, name: &str, index: usize) -> Result<Option<T>> {
        if !self.get::<Value>(name)?.is_some_and(|value| value.is_array()) {
            return self.get(name);
        }
        Ok(self.require::<Vec<Option<T>>>(name)?.into_iter().nth(index).flatten())
    }

    /// Refuses the setting if the file gives it any value but `only`.
    pub fn allow_only(&self, name: &str, only: impl Into<Value>) -> Result<()> {
        match self.find::<Value>(name)? {
            Some((key, value)) if !unread::same(&value, &only.into()) => Err(unread::refusal(&key, &value)),
            _ => Ok(()),
        }
    }

    /// Marks settings as read, because the family's reference implementation ignores them too.
    pub fn ignore(&self, names: &[&str]) {
        self.read.borrow_mut().extend(names.iter().map(|name| self.key(name)));
    }

    /// The object under the first of `keys` that has one, or else an empty one. GGUF has no objects, and stays whole.
    pub fn section(&self, keys: &[&str]) -> Result<Self> {
        if self.is_gguf() {
            return Ok(self.clone());
        }
        self.ignore(keys);
        let empty = Rc::new(Config::empty(self.stated.path()));
        let stated = self.first_section(keys)?.map_or(Rc::clone(&empty), Rc::new);
        Ok(ModelSettings { stated, defaults: empty, ..self.clone() })
    }

    fn first_section(&self, keys: &[&str]) -> Result<Option<Config>> {
        for config in [&self.stated, &self.defaults] {
            for key in keys {
                if let Some(section) = config.section(key)? {
                    return Ok(Some(section));
                }
            }
        }
        Ok(None)
    }

    /// RoPE's section, as transformers 4 or 5 calls it.
    pub fn rope_section(&self) -> Result<Self> {
        self.section(&["rope_scaling", "rope_parameters"])
    }

    /// Whether it is a folder that sentence-transformers has saved, which leaves the output matrix out.
    pub fn is_for_embeddings(&self) -> bool {
        crate::checkpoint::exists(&self.stated.path().with_file_name(crate::text::POOLING_FILES[1]))
    }
}
