//! Reads the named, stop and suppressed tokens from the configuration files beside a tokenizer.

use std::collections::BTreeMap;
use std::path::Path;

use super::TokenizerParts;
use crate::checkpoint::{CheckpointError, Config};
use crate::text::{configs, stop_tokens};

/// Takes them from `config` and the other files beside `path`.
pub(super) fn add(parts: &mut TokenizerParts, path: &Path, config: Option<Config>) -> Result<(), CheckpointError> {
    let folder = path.parent().unwrap_or(path);
    parts.conventions.named_tokens.extend(named_tokens([config, configs::read(folder, "special_tokens_map.json")?]));

    let eos = parts.conventions.named_tokens.get("eos_token").and_then(|spelling| {
        let added = parts.added.iter().find(|(_, token)| token.content == *spelling);
        added.map(|(id, _)| id).or(parts.bpe.vocab.get(spelling))
    });
    parts.conventions.stop_tokens.extend(eos);
    parts.conventions.stop_tokens.extend(stop_tokens::beside(path)?);
    if let Some(generation) = configs::read(folder, configs::GENERATION)? {
        parts.conventions.suppressed_tokens = generation.get("suppress_tokens")?.unwrap_or_default();
    }
    Ok(())
}

/// A token is given as its spelling, or as an object with that as its `content`. The first file to name one wins.
fn named_tokens(files: [Option<Config>; 2]) -> BTreeMap<String, String> {
    let named = |role: &str| {
        let name = format!("{role}_token");
        let token = files.iter().flatten().find_map(|file| file.value(&name))?;
        Some((name, token.get("content").unwrap_or(token).as_str()?.to_owned()))
    };
    ["bos", "eos", "unk", "sep", "pad", "cls", "mask"].into_iter().filter_map(named).collect()
}
