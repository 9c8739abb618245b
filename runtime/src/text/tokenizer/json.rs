//! Reads `tokenizer.json` as transformers does.

use std::fmt;
use std::path::Path;

use serde::de::{self, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value, json};
use tokenizers::models::bpe::{BpeConfig, Vocab};
use tokenizers::piece_normalizers::{Metaspace, PrependScheme, WhitespaceMatch};
use tokenizers::pipeline::{Model, Normalizer, PieceNormalizer, Token};
use tokenizers::vocab::AddedToken;

use super::{Conventions, METASPACE, TokenizerParts, invalid_at, special_tokens};
use crate::checkpoint::limits::{MAX_STAGES_BYTES, MAX_TEXT_GROWTH, at_most};
use crate::checkpoint::{CheckpointError, Config, Problem, read_text};
use crate::text::configs;

type Object = Map<String, Value>;

/// The contents of a `tokenizer.json`.
#[derive(Deserialize)]
struct TokenizerFile<M> {
    model: M,
    #[serde(default)]
    added_tokens: Vec<AddedTokenEntry>,
    #[serde(flatten)]
    stages: Object,
}

/// The `model` section, if it is BPE.
#[derive(Deserialize)]
struct BpeModel {
    vocab: Vocab,
    merges: Vec<Merge>,
    unk_token: Option<String>,
    #[serde(flatten)]
    options: Object,
}

/// The `model` section's type alone, for the error about a model that is not BPE.
#[derive(Deserialize)]
struct ModelKind {
    r#type: String,
}

/// An item of `added_tokens`.
#[derive(Default, Deserialize)]
#[serde(default)]
struct AddedTokenEntry {
    id: u32,
    content: String,
    single_word: bool,
    lstrip: bool,
    rstrip: bool,
    normalized: bool,
    special: bool,
}

/// A BPE merge: `["a", "b"]`, or `"a b"` in older files.
struct Merge(String, String);

impl<'de> Deserialize<'de> for Merge {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(MergeVisitor)
    }
}

struct MergeVisitor;

impl<'de> Visitor<'de> for MergeVisitor {
    type Value = Merge;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a merge of two tokens")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Merge, E> {
        let (left, right) = text.split_once(' ').ok_or_else(|| E::invalid_length(1, &self))?;
        Ok(Merge(left.to_owned(), right.to_owned()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut pair: A) -> Result<Merge, A::Error> {
        let mut next = |index| pair.next_element()?.ok_or_else(|| de::Error::invalid_length(index, &self));
        Ok(Merge(next(0)?, next(1)?))
    }
}

pub(super) fn read(path: &Path) -> Result<TokenizerParts, CheckpointError> {
    if path.extension().is_some_and(|extension| extension == "gguf" || extension == "model") {
        return Err(Problem::Invalid("this is not a tokenizer.json".into()).at(path));
    }
    let text = read_text(path)?;
    let file = serde_json::from_str(&text).map_err(|error| match serde_json::from_str(&text) {
        Ok(TokenizerFile::<ModelKind> { model, .. }) if model.r#type != "BPE" => {
            Problem::Unsupported(format!("the tokenizer model `{}`", model.r#type)).at(path)
        }
        _ => Problem::Invalid(format!("this is not a tokenizer.json: {error}")).at(path),
    })?;
    let mut parts = parts_of(file).map_err(invalid_at(path))?;

    let config = configs::read(path.parent().unwrap_or(path), configs::TOKENIZER)?;
    if let Some(config) = &config {
        modernize_llama(&mut parts, config);
    }
    parts.conventions.prefixes_space = prefixes_space(&parts);
    special_tokens::add(&mut parts, path, config)?;
    Ok(parts)
}

/// The tokenizers crate reads an older file by rewriting it as JSON and parsing that again. So it is given the file
/// without its vocabulary, which is nearly all of it, and the stages that it builds are taken over.
fn parts_of(file: TokenizerFile<BpeModel>) -> tokenizers::Result<TokenizerParts> {
    let BpeModel { vocab, merges, unk_token, options } = file.model;
    let mut outline = Value::Object(file.stages);
    outline["model"] = Value::Object(options);
    outline["model"]["merges"] = json!([]);
    at_most("stage list's size", outline.to_string().len(), MAX_STAGES_BYTES)?;
    // The upgrade looks at these tokens to see whether it may split digits before bytes are respelled.
    let with_numerals = vocab.iter().filter(|(spelling, _)| spelling.contains(['²', '³', '¹', '¼', '½', '¾']));
    outline["model"]["vocab"] = with_numerals.map(|(spelling, &id)| (spelling.clone(), id)).collect();
    tokenizers::canonicalize_value(&mut outline)?;
    outline["model"]["vocab"] = json!({});
    at_most("normalizers' growth factor", growth(&outline["normalizer"]), MAX_TEXT_GROWTH)?;
    let stages = tokenizers::from_json(&outline.to_string())?;

    let Model::BPE(empty_model) = stages.get_model() else { return Err("its model is not BPE".into()) };
    let flag = |name: &str| outline["model"][name] == true;
    let mut bpe = BpeConfig::default();
    bpe.vocab = vocab;
    bpe.merges = merges.into_iter().map(|Merge(left, right)| (left, right)).collect();
    bpe.unk_token = unk_token;
    bpe.byte_level = empty_model.is_byte_level();
    (bpe.fuse_unk, bpe.byte_fallback) = (flag("fuse_unk"), flag("byte_fallback"));
    bpe.ignore_merges = flag("ignore_merges");
    for affix in ["continuing_subword_prefix", "end_of_word_suffix"] {
        if outline["model"][affix].as_str().is_some_and(|text| !text.is_empty()) {
            return Err(format!("`{affix}` is not supported").into());
        }
    }

    let piece_normalizer = match stages.get_piece_normalizer() {
        None => None,
        Some(PieceNormalizer::Metaspace(metaspace)) => Some(PieceNormalizer::Metaspace(metaspace.clone())),
        Some(PieceNormalizer::PrefixSpace(space)) => Some(PieceNormalizer::PrefixSpace(space.clone())),
        Some(other) => return Err(format!("{other:?} is not supported").into()),
    };
    let frame = stages.get_post_processor().single();
    let ids = |tokens: &[(Token, u8)]| tokens.iter().map(|(token, _)| token.id()).collect();
    let added = file.added_tokens.into_iter().map(|entry| {
        let token = AddedToken::from(entry.content, entry.special).normalized(entry.normalized);
        (entry.id, token.single_word(entry.single_word).lstrip(entry.lstrip).rstrip(entry.rstrip))
    });
    Ok(TokenizerParts {
        bpe,
        added: added.collect(),
        normalizers: stages.get_normalizers().iter().map(copy_normalizer).collect::<Result<_, _>>()?,
        piece_normalizer,
        pre_tokenizer: stages.get_pre_tokenizer().clone(),
        conventions: Conventions { prefix: ids(&frame.prefix), suffix: ids(&frame.suffix), ..Conventions::default() },
    })
}

/// At most how many times longer a normalizer makes a text. In a sequence, each works on what the last one made.
fn growth(normalizer: &Value) -> usize {
    /// Unicode states this for its compatibility forms in UTF-8.
    const OF_NFKC: usize = 11;
    match normalizer {
        Value::Array(stages) => stages.iter().map(growth).fold(1, usize::saturating_mul),
        Value::Object(fields) => {
            let inserted = ["content", "prepend"].iter().filter_map(|&key| fields.get(key)?.as_str());
            let own = if normalizer["type"] == "NFKC" { OF_NFKC } else { 1 + inserted.map(str::len).sum::<usize>() };
            fields.values().map(growth).fold(own, usize::saturating_mul)
        }
        _ => 1,
    }
}

fn copy_normalizer(normalizer: &Normalizer) -> tokenizers::Result<Normalizer> {
    Ok(match normalizer {
        Normalizer::Replace(stage) => Normalizer::Replace(stage.clone()),
        Normalizer::Prepend(stage) => Normalizer::Prepend(stage.clone()),
        Normalizer::Strip(stage) => Normalizer::Strip(*stage),
        Normalizer::Lowercase(stage) => Normalizer::Lowercase(*stage),
        Normalizer::NFC(stage) => Normalizer::NFC(*stage),
        Normalizer::NFKC(stage) => Normalizer::NFKC(*stage),
        other => return Err(format!("the normalizer {:.40} is not supported", format!("{other:?}")).into()),
    })
}

/// Llama 2's file puts a space after every control token. transformers replaces that stage as the configuration says.
fn modernize_llama(parts: &mut TokenizerParts, config: &Config) {
    let class = config.value("tokenizer_class").and_then(Value::as_str).unwrap_or_default();
    if !class.starts_with("LlamaTokenizer") || !matches!(parts.normalizers[..], [Normalizer::Prepend(_), ..]) {
        return;
    }
    let flag = |name: &str| config.value(name).and_then(Value::as_bool);
    let scheme = match (flag("add_prefix_space"), flag("legacy")) {
        (Some(false), _) => PrependScheme::Never,
        (_, Some(true)) => PrependScheme::Always,
        _ => PrependScheme::First,
    };
    parts.normalizers.clear();
    let metaspace = Metaspace::new(METASPACE, scheme, WhitespaceMatch::OnlySpace);
    parts.piece_normalizer = Some(PieceNormalizer::Metaspace(metaspace));
}

fn prefixes_space(parts: &TokenizerParts) -> bool {
    match &parts.piece_normalizer {
        Some(PieceNormalizer::Metaspace(metaspace)) => metaspace.prepend() != PrependScheme::Never,
        _ => parts.normalizers.iter().any(|normalizer| matches!(normalizer, Normalizer::Prepend(_))),
    }
}
