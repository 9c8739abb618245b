//! Reads Kimi's `tiktoken.model`: a line for each token, with its bytes in base64 and its id.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use tokenizers::vocab::AddedToken;

use super::pre_tokenizers::PreTokenizerSpec;
use super::token_bytes::spell_base64;
use super::vocabulary::{NORMAL, Vocabulary};
use super::{Conventions, TokenizerParts, invalid_at, special_tokens};
use crate::checkpoint::{CheckpointError, Config, Problem, read_text};
use crate::text::configs;

pub(super) const NAME: &str = "tiktoken.model";
/// The file does not say how text is split, so only the class whose pattern is known is taken.
const KIMI_CLASS: &str = "TikTokenTokenizer";

/// An item of `added_tokens_decoder` in `tokenizer_config.json`.
#[derive(Deserialize)]
struct ConfiguredToken {
    content: String,
    #[serde(default)]
    special: bool,
}

pub(super) fn read(path: &Path) -> Result<TokenizerParts, CheckpointError> {
    let config = Config::read(&path.with_file_name(configs::TOKENIZER))?;
    let class: String = config.require("tokenizer_class")?;
    if class != KIMI_CLASS {
        return Err(Problem::Unsupported(format!("the tokenizer class `{class}`")).at(config.path()));
    }
    let spell = |(id, line): (usize, &str)| {
        let entry = line.split_once(' ').filter(|(_, stated)| stated.parse() == Ok(id));
        let wrong = || Problem::Invalid(format!("line {} is not a token in base64 and the id {id}", id + 1)).at(path);
        entry.and_then(|(token, _)| spell_base64(token)).ok_or_else(wrong)
    };
    let text = read_text(path)?;
    let spellings = text.trim_end().lines().enumerate().map(spell).collect::<Result<Vec<String>, _>>()?;
    let vocabulary =
        Vocabulary { types: vec![NORMAL; spellings.len()], spellings: spellings.iter().map(String::as_str).collect() };
    let mut parts =
        vocabulary.byte_level(&PreTokenizerSpec::KIMI, None, Conventions::default()).map_err(invalid_at(path))?;

    let added: BTreeMap<u32, ConfiguredToken> = config.get("added_tokens_decoder")?.unwrap_or_default();
    let added = added.into_iter().map(|(id, entry)| (id, AddedToken::from(entry.content, entry.special)));
    parts.added.extend(added.map(|(id, token)| (id, token.normalized(false))));
    special_tokens::add(&mut parts, path, Some(config))?;
    Ok(parts)
}
