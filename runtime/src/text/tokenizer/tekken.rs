//! Reads Mistral's `tekken.json`: ranked tokens as in tiktoken, whose ids come after a block of control tokens.

use std::path::Path;

use serde::{Deserialize, de::DeserializeOwned};

use super::pre_tokenizers::{PreTokenizerSpec, splitting_by};
use super::token_bytes::spell_base64;
use super::vocabulary::{CONTROL, NORMAL, Vocabulary};
use super::{Conventions, TokenizerParts, file_in, invalid_at, special_tokens};
use crate::checkpoint::limits::{MAX_STAGES_BYTES, MAX_VOCABULARY, at_most};
use crate::checkpoint::{CheckpointError, Problem, read_text};
use crate::text::configs;

pub(super) const NAME: &str = "tekken.json";

const BOS: &str = "<s>";
const EOS: &str = "</s>";
const NAMED_TOKENS: [(&str, &str); 4] =
    [("bos_token", BOS), ("eos_token", EOS), ("unk_token", "<unk>"), ("pad_token", "<pad>")];

/// Files up to this version may leave out their control tokens, which are then [`EARLY_CONTROLS`].
const LAST_EARLY_VERSION: u32 = 7;
const EARLY_CONTROLS: &str = "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] \
    [/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] \
    [/SYSTEM_PROMPT] [TOOL_CONTENT]";

/// The contents of a `tekken.json`.
#[derive(Deserialize)]
struct TekkenFile {
    config: TekkenConfig,
    vocab: Vec<RankedToken>,
    special_tokens: Option<Vec<ControlToken>>,
}

/// Its `config` section.
#[derive(Deserialize)]
struct TekkenConfig {
    pattern: String,
    /// With the control tokens. The file lists more tokens than the model has.
    default_vocab_size: usize,
    default_num_special_tokens: usize,
    version: String,
}

impl TekkenConfig {
    fn version(&self) -> Option<u32> {
        self.version.trim_start_matches('v').parse().ok()
    }
}

/// The parts of a `tekken.json` that select the built-in chat template.
#[derive(Deserialize)]
pub(in crate::text) struct TekkenChat {
    config: TekkenConfig,
    model_settings_builder: Option<TekkenSettings>,
}

#[derive(Deserialize)]
struct TekkenSettings {
    reasoning_effort: Option<TekkenEfforts>,
}

/// The reasoning efforts that a model takes.
#[derive(Default, Deserialize)]
pub(in crate::text) struct TekkenEfforts {
    pub values: Vec<String>,
    pub default: Option<String>,
}

impl TekkenChat {
    /// `None` unless the tokenizer at `path`, a file or a folder, is a `tekken.json`.
    pub fn read(path: &Path) -> Result<Option<Self>, CheckpointError> {
        // The file of a converted model reads like a folder, though it is none.
        let path = if is_named(path) && !path.is_dir() { path.to_owned() } else { file_in(path) };
        is_named(&path).then(|| parse(&path)).transpose()
    }

    pub fn version(&self) -> Option<u32> {
        self.config.version()
    }

    pub fn efforts(self) -> TekkenEfforts {
        self.model_settings_builder.and_then(|settings| settings.reasoning_effort).unwrap_or_default()
    }
}

#[derive(Deserialize)]
struct RankedToken {
    rank: usize,
    token_bytes: String,
}

#[derive(Deserialize)]
struct ControlToken {
    rank: usize,
    token_str: String,
}

/// Mistral's own package adds a date, as in `tekken_240911.json`.
pub(super) fn is_named(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with("tekken") && name.ends_with(".json")
}

fn parse<T: DeserializeOwned>(path: &Path) -> Result<T, CheckpointError> {
    serde_json::from_str(&read_text(path)?)
        .map_err(|error| Problem::Invalid(format!("this is not a {NAME}: {error}")).at(path))
}

pub(super) fn read(path: &Path) -> Result<TokenizerParts, CheckpointError> {
    let file: TekkenFile = parse(path)?;
    let mut parts = parts_of(&file).map_err(invalid_at(path))?;
    let config = configs::read(path.parent().unwrap_or(path), configs::TOKENIZER)?;
    special_tokens::add(&mut parts, path, config)?;
    Ok(parts)
}

fn parts_of(file: &TekkenFile) -> tokenizers::Result<TokenizerParts> {
    at_most("vocabulary size", file.config.default_vocab_size, MAX_VOCABULARY)?;
    at_most("pattern's size", file.config.pattern.len(), MAX_STAGES_BYTES)?;
    let words = words(file)?;
    let controls = controls(file)?;
    let vocabulary = Vocabulary {
        spellings: controls.iter().chain(&words).map(String::as_str).collect(),
        types: [vec![CONTROL; controls.len()], vec![NORMAL; words.len()]].concat(),
    };
    let mut parts = vocabulary.byte_level(&PreTokenizerSpec::TEKKEN, None, conventions(&controls))?;
    parts.pre_tokenizer = splitting_by(&file.config.pattern)?;
    Ok(parts)
}

/// The spellings of the ordinary tokens that the model has.
fn words(file: &TekkenFile) -> Result<Vec<String>, String> {
    let TekkenConfig { default_vocab_size: size, default_num_special_tokens: reserved, .. } = file.config;
    let Some(tokens) = size.checked_sub(reserved).and_then(|count| file.vocab.get(..count)) else {
        let listed = file.vocab.len();
        return Err(format!(
            "`default_vocab_size` is {size}, but it has {reserved} control tokens and {listed} others"
        ));
    };
    let spell = |(rank, token): (usize, &RankedToken)| {
        let spelling = spell_base64(&token.token_bytes).filter(|_| token.rank == rank);
        spelling.ok_or_else(|| format!("item {rank} of `vocab` is not a token in base64 with the rank {rank}"))
    };
    tokens.iter().enumerate().map(spell).collect()
}

/// A spelling for each id that is reserved for control tokens.
fn controls(file: &TekkenFile) -> Result<Vec<String>, String> {
    let reserved = &file.config.default_num_special_tokens;
    let is_early = file.config.version().is_some_and(|version| version <= LAST_EARLY_VERSION);
    let listed: Vec<(usize, &str)> = match &file.special_tokens {
        Some(tokens) => tokens.iter().map(|token| (token.rank, &*token.token_str)).collect(),
        None if is_early => EARLY_CONTROLS.split(' ').enumerate().collect(),
        None => return Err(format!("it has no `special_tokens`, which files after v{LAST_EARLY_VERSION} must list")),
    };
    let mut controls: Vec<String> = (0..*reserved).map(|id| format!("<SPECIAL_{id}>")).collect();
    for (rank, spelling) in listed {
        let Some(control) = controls.get_mut(rank) else {
            return Err(format!("a control token has the rank {rank}, but `default_num_special_tokens` is {reserved}"));
        };
        spelling.clone_into(control);
    }
    Ok(controls)
}

fn conventions(controls: &[String]) -> Conventions {
    let id = |spelling: &str| controls.iter().position(|control| control == spelling).map(|id| id as u32);
    let named = NAMED_TOKENS.into_iter().filter(|(_, spelling)| id(spelling).is_some());
    Conventions {
        prefix: Vec::from_iter(id(BOS)),
        stop_tokens: Vec::from_iter(id(EOS)),
        named_tokens: named.map(|(name, spelling)| (name.into(), spelling.into())).collect(),
        ..Conventions::default()
    }
}
