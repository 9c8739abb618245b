//! Reads llama2.c's `tokenizer.bin`: the longest piece's length, then each token's score, length and bytes.

use std::path::Path;

use super::token_bytes::fallback_byte;
use super::vocabulary::{BYTE, CONTROL, NORMAL, UNKNOWN, Vocabulary};
use super::{Conventions, METASPACE, TokenizerParts, invalid_at};
use crate::checkpoint::limits::{MAX_VOCABULARY, at_most};
use crate::checkpoint::{CheckpointError, Problem, read_bytes};

/// The file spells these with newlines around them.
const FIRST_TOKENS: [(&str, i32); 3] = [("<unk>", UNKNOWN), ("<s>", CONTROL), ("</s>", CONTROL)];
const BOS: u32 = 1;
const EOS: u32 = 2;

pub(super) fn read(path: &Path) -> Result<TokenizerParts, CheckpointError> {
    let bytes = read_bytes(path)?;
    let foreign = || Problem::Invalid("this is not a llama2.c tokenizer, or it is cut short".into()).at(path);
    let (scores, pieces) = parse(&bytes).ok_or_else(foreign)?;
    at_most("vocabulary size", pieces.len(), MAX_VOCABULARY).map_err(|problem| problem.at(path))?;
    let ordinary = pieces.get(FIRST_TOKENS.len()..).ok_or_else(foreign)?.iter();
    let ordinary = ordinary.map(|piece| (&**piece, if fallback_byte(piece).is_some() { BYTE } else { NORMAL }));
    let (spellings, types) = FIRST_TOKENS.into_iter().chain(ordinary).unzip();
    // These models are trained on texts that BOS separates, so it ends one too.
    let conventions =
        Conventions { prefix: vec![BOS], prefixes_space: true, stop_tokens: vec![BOS, EOS], ..Conventions::default() };
    Vocabulary { spellings, types }.sentencepiece(&scores, conventions).map_err(invalid_at(path))
}

fn parse(bytes: &[u8]) -> Option<(Vec<f32>, Vec<String>)> {
    let mut rest = bytes.get(size_of::<u32>()..)?;
    let mut scores = Vec::new();
    let mut pieces = Vec::new();
    while !rest.is_empty() && pieces.len() <= MAX_VOCABULARY {
        let (score, after_score) = rest.split_first_chunk()?;
        let (length, after_length) = after_score.split_first_chunk()?;
        let piece;
        (piece, rest) = after_length.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        scores.push(f32::from_le_bytes(*score));
        pieces.push(str::from_utf8(piece).ok()?.replace(' ', METASPACE.encode_utf8(&mut [0; 4])));
    }
    Some((scores, pieces))
}
