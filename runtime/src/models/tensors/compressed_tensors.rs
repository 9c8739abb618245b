//! Reads a `quantization_config` of the `compressed-tensors` method. Only FP8 weights are supported.

use std::{
    collections::{BTreeMap, HashSet},
    num::NonZeroU16,
};

use serde::Deserialize;
use serde_json::Value;
use tokenizers::{
    RegexPattern,
    normalizers::{Replace, ReplacePattern},
    pipeline::Normalize,
};

use super::{Problem, Result, storage::WHOLE_ROW};
use crate::checkpoint::Config;

/// A pattern is compiled once, and tried on every matrix.
const MAX_PATTERN_BYTES: usize = 64 << 10;

/// An entry of `config_groups`: some modules, and how their weights are quantized.
#[derive(Deserialize)]
struct ConfigGroup {
    targets: Vec<String>,
    weights: Option<WeightScheme>,
    format: Option<String>,
}

/// The `weights` section of a group: the number type, and the granularity of the scales.
#[derive(Deserialize)]
struct WeightScheme {
    r#type: String,
    num_bits: u32,
    symmetric: Option<bool>,
    strategy: String,
    block_structure: Option<[NonZeroU16; 2]>,
    group_size: Option<i64>,
}

/// Which matrices a `compressed-tensors` checkpoint has in FP8, and how they are scaled.
pub struct CompressedTensors {
    /// The rows and columns that share a scale, or `None` for one scale per matrix.
    pub tile: Option<[usize; 2]>,
    targets: ModuleMatcher,
    ignored: ModuleMatcher,
}

fn unsupported(what: &str) -> Problem {
    Problem::Unsupported(format!("`quantization_config` (method compressed-tensors) with {what}"))
}

impl CompressedTensors {
    pub fn read(section: &Config) -> Result<Self> {
        for key in ["kv_cache_scheme", "transform_config"] {
            if section.section(key)?.is_some() {
                return Err(unsupported(&format!("a `{key}`")));
            }
        }
        if section.value("sparsity_config").and_then(|config| config.get("format")).is_some_and(|name| name != "dense")
        {
            return Err(unsupported("a `sparsity_config`"));
        }
        let format = section.value("format").and_then(Value::as_str).unwrap_or("unnamed");
        let groups: BTreeMap<String, ConfigGroup> = section.require("config_groups")?;
        let tiles = groups.values().map(|group| group.tile(format)).collect::<Result<HashSet<_>>>()?;
        let [tile] = Vec::from_iter(tiles)[..] else {
            return Err(unsupported("other than one kind of scales in `config_groups`"));
        };
        let ignored: Vec<String> = section.get("ignore")?.unwrap_or_default();
        let targets = ModuleMatcher::new(groups.into_values().flat_map(|group| group.targets))?;
        Ok(CompressedTensors { tile, targets, ignored: ModuleMatcher::new(ignored.into_iter())? })
    }

    /// Whether a matrix of a layer is in FP8.
    pub fn covers(&self, tensor: &str) -> bool {
        let module = tensor.strip_suffix(".weight").unwrap_or(tensor);
        (self.targets.has("Linear") || self.targets.has(module)) && !self.ignored.has(module)
    }
}

impl ConfigGroup {
    /// The group's scale tile. `format` is the default for a group that has none.
    fn tile(&self, format: &str) -> Result<Option<[usize; 2]>> {
        let format = self.format.as_deref().unwrap_or(format);
        let scheme = self.weights.as_ref().ok_or_else(|| unsupported("a group without `weights`"))?;
        let is_fp8 = scheme.r#type == "float" && scheme.num_bits == 8 && scheme.symmetric != Some(false);
        if !is_fp8 || !matches!(format, "float-quantized" | "naive-quantized") {
            return Err(unsupported(&format!(
                "{}-bit {} weights in the format {format}",
                scheme.num_bits, scheme.r#type
            )));
        }
        let group_size = scheme.group_size.and_then(|size| u16::try_from(size).ok()).and_then(NonZeroU16::new);
        match (&*scheme.strategy, scheme.block_structure, group_size) {
            ("tensor", ..) => Ok(None),
            ("channel", ..) => Ok(Some([1, WHOLE_ROW])),
            ("group", _, Some(size)) => Ok(Some([1, size.get().into()])),
            ("block", Some(tile), _) => Ok(Some(tile.map(|size| size.get().into()))),
            ("group" | "block", ..) => Err(unsupported("no `group_size` or `block_structure` for its strategy")),
            (other, ..) => Err(unsupported(&format!("the strategy {other}"))),
        }
    }
}

/// Matches module names against whole names, and against `re:` patterns that are anchored at the start.
struct ModuleMatcher {
    names: HashSet<String>,
    /// Erases a name that a pattern matches. The tokenizers' engine has the lookarounds of Python's.
    eraser: Option<Replace>,
}

impl ModuleMatcher {
    fn new(entries: impl Iterator<Item = String>) -> Result<Self> {
        let names: HashSet<String> = entries.collect();
        let patterns = names.iter().filter_map(|entry| entry.strip_prefix("re:"));
        let pattern = Vec::from_iter(patterns.map(|pattern| format!("^(?:{pattern}).*"))).join("|");
        if pattern.len() > MAX_PATTERN_BYTES {
            return Err(unsupported(&format!("more than {} KiB of patterns", MAX_PATTERN_BYTES >> 10)));
        }
        let erasing = || Replace::new(ReplacePattern::Regex(RegexPattern::from(&*pattern)), "");
        let eraser = (!pattern.is_empty()).then(erasing).transpose();
        let eraser = eraser
            .map_err(|error| Problem::Invalid(format!("a pattern in `quantization_config` is not valid: {error}")))?;
        Ok(ModuleMatcher { names, eraser })
    }

    fn has(&self, module: &str) -> bool {
        let erases = |eraser: &Replace| eraser.normalize(module).is_ok_and(|rest| rest.is_empty());
        self.names.contains(module) || self.eraser.as_ref().is_some_and(erases)
    }
}
