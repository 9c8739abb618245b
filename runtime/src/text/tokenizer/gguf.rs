//! Reads the `tokenizer.ggml.*` keys of a GGUF file.

use tokenizers::models::bpe::Merges;
use tokenizers::normalizers::NFC;
use tokenizers::pipeline::Normalizer;

use super::pre_tokenizers::PreTokenizerSpec;
use super::vocabulary::{NORMAL, Vocabulary};
use super::{Conventions, TokenizerParts, invalid_at};
use crate::checkpoint::gguf::{FromValue, Metadata};
use crate::checkpoint::{CheckpointError, Problem};
use crate::text::stop_tokens;

/// A GGUF file keeps only one id of a model's list of EOS tokens, so the usual others are known by their spelling.
const END_OF_TURN: [&str; 17] = [
    "<|im_end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    END_OF_MESSAGE,
    "<end_of_turn>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
    "<｜end▁of▁sentence｜>",
    END_OF_ANSWER,
    "<|call|>",
    "[EOS]",
    "[EOT]",
    "[e~[",
    START_OF_RESULT,
];
/// gpt-oss answers in several messages. In a vocabulary with both tokens, only the second ends the turn.
const END_OF_MESSAGE: &str = "<|end|>";
const END_OF_ANSWER: &str = "<|return|>";

/// GLM ends its turn by starting the next. Only in a vocabulary with the first token does the second end an answer.
const START_OF_RESULT: &str = "<|observation|>";
const START_OF_QUESTION: &str = "<|user|>";

const MERGES: &str = "tokenizer.ggml.merges";

pub(super) fn read(metadata: &Metadata) -> Result<TokenizerParts, CheckpointError> {
    let read_model = match metadata.require("tokenizer.ggml.model")? {
        "gpt2" => byte_level,
        "llama" => sentencepiece,
        "gemma4" => gemma4,
        other => return Err(unsupported(metadata, &format!("the tokenizer model `{other}`"))),
    };
    for key in ["tokenizer.ggml.normalizer.lowercase", "tokenizer.ggml.normalizer.strip_accents"] {
        if metadata.get(key)? == Some(true) {
            return Err(unsupported(metadata, &format!("`{key}`")));
        }
    }
    let spellings: Vec<&str> = metadata.require("tokenizer.ggml.tokens")?;
    let types = per_token(metadata, "tokenizer.ggml.token_type", spellings.len(), NORMAL)?;
    let mut parts = read_model(metadata, &Vocabulary { spellings, types })?;
    if let Some(composes) = metadata.get::<bool>("tokenizer.ggml.normalizer.nfc")? {
        // The file knows better than the name of its pre-tokenizer.
        parts.normalizers.retain(|normalizer| !matches!(normalizer, Normalizer::NFC(_)));
        parts.normalizers.splice(..0, composes.then_some(Normalizer::NFC(NFC)));
    }
    Ok(parts)
}

/// Refuses the file's vocabulary, and names the way around that.
fn unsupported(metadata: &Metadata, what: &str) -> CheckpointError {
    let advice = "pass --tokenizer with the tokenizer.json of the model that this file was made from";
    Problem::Invalid(format!("{what} is not supported; {advice}")).at(metadata.path())
}

fn per_token<'a, T: FromValue<'a> + Clone>(
    metadata: &'a Metadata,
    key: &str,
    tokens: usize,
    default: T,
) -> Result<Vec<T>, CheckpointError> {
    match metadata.get::<Vec<T>>(key)? {
        None => Ok(vec![default; tokens]),
        Some(values) if values.len() >= tokens => Ok(values),
        Some(values) => {
            Err(Problem::Invalid(format!("`{key}` has {} items for {tokens} tokens", values.len())).at(metadata.path()))
        }
    }
}

fn split_merges(metadata: &Metadata, merges: Vec<&str>) -> Result<Merges, CheckpointError> {
    let split = |merge: &str| match merge.split_once(' ') {
        Some((left, right)) => Ok((left.to_owned(), right.to_owned())),
        None => Err(Problem::Invalid(format!("the merge {merge:?} is not two tokens")).at(metadata.path())),
    };
    merges.into_iter().map(split).collect()
}

fn byte_level(metadata: &Metadata, vocabulary: &Vocabulary<'_>) -> Result<TokenizerParts, CheckpointError> {
    let path = metadata.path();
    let name: Option<&str> = metadata.get("tokenizer.ggml.pre")?;
    let name = name.ok_or_else(|| unsupported(metadata, "an older vocabulary without `tokenizer.ggml.pre`"))?;
    let spec =
        PreTokenizerSpec::named(name).ok_or_else(|| unsupported(metadata, &format!("the pre-tokenizer `{name}`")))?;
    let prepend_key = "tokenizer.ggml.metaspace.prepend_scheme";
    if metadata.get::<&str>(prepend_key)?.is_some_and(|prepend| prepend != "never") {
        return Err(unsupported(metadata, &format!("`{prepend_key}` in a byte-level vocabulary")));
    }
    let merges = if spec.ranked { metadata.get(MERGES)? } else { Some(metadata.require(MERGES)?) };
    let merges = merges.map(|merges| split_merges(metadata, merges)).transpose()?;
    let conventions = conventions(metadata, vocabulary, spec.adds_bos, [None; 2])?;
    vocabulary.byte_level(&spec, merges, conventions).map_err(invalid_at(path))
}

fn sentencepiece(metadata: &Metadata, vocabulary: &Vocabulary<'_>) -> Result<TokenizerParts, CheckpointError> {
    let scores = per_token(metadata, "tokenizer.ggml.scores", vocabulary.spellings.len(), 0.0)?;
    let conventions = Conventions {
        prefixes_space: metadata.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(true),
        ..conventions(metadata, vocabulary, true, [Some(1), Some(2)])?
    };
    vocabulary.sentencepiece(&scores, conventions).map_err(invalid_at(metadata.path()))
}

/// SentencePiece's pieces, with a list of merges in place of their scores.
fn gemma4(metadata: &Metadata, vocabulary: &Vocabulary<'_>) -> Result<TokenizerParts, CheckpointError> {
    let merges = split_merges(metadata, metadata.require(MERGES)?)?;
    let mut conventions = conventions(metadata, vocabulary, true, [None; 2])?;
    // The model needs BOS, which early files deny.
    conventions.prefix = Vec::from_iter(token_id(metadata, vocabulary, "bos", None)?);
    conventions.prefixes_space = metadata.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(false);
    vocabulary.merged_pieces(merges, conventions).map_err(invalid_at(metadata.path()))
}

fn token_id(
    metadata: &Metadata,
    vocabulary: &Vocabulary<'_>,
    role: &str,
    default: Option<u32>,
) -> Result<Option<u32>, CheckpointError> {
    let id = metadata.get(&format!("tokenizer.ggml.{role}_token_id"))?;
    Ok(id.or(default).filter(|&id| (id as usize) < vocabulary.spellings.len()))
}

/// The last arguments are what holds when the file does not say.
fn conventions(
    metadata: &Metadata,
    vocabulary: &Vocabulary<'_>,
    adds_bos: bool,
    [bos, eos]: [Option<u32>; 2],
) -> Result<Conventions, CheckpointError> {
    let spellings = &vocabulary.spellings;
    let id = |role, default| token_id(metadata, vocabulary, role, default);
    let bos = id("bos", bos)?;
    let eos = id("eos", eos)?;
    let adds_bos = metadata.get("tokenizer.ggml.add_bos_token")?.unwrap_or(adds_bos);
    let adds_eos = metadata.get("tokenizer.ggml.add_eos_token")?.unwrap_or(false);

    let goes_on = spellings.contains(&END_OF_ANSWER).then_some(END_OF_MESSAGE);
    let mut endings: Vec<&str> = END_OF_TURN.into_iter().filter(|&ending| Some(ending) != goes_on).collect();
    if spellings.contains(&START_OF_RESULT) {
        endings.push(START_OF_QUESTION);
    }
    let ends_turn = vocabulary.tokens().filter(|(_, spelling, kind)| *kind != NORMAL && endings.contains(spelling));
    let declared_stops = stop_tokens::in_gguf(metadata)?;
    let suppressed: Vec<i32> = metadata.get("tokenizer.ggml.suppress_tokens")?.unwrap_or_default();
    let named = [("bos", bos), ("eos", eos), ("unk", id("unknown", None)?), ("pad", id("padding", None)?)];
    let spell = |(name, id): (&str, Option<u32>)| Some((format!("{name}_token"), spellings[id? as usize].into()));
    Ok(Conventions {
        prefix: bos.filter(|_| adds_bos).into_iter().collect(),
        suffix: eos.filter(|_| adds_eos).into_iter().collect(),
        prefixes_space: false,
        stop_tokens: ends_turn.map(|(id, ..)| id).chain(declared_stops).chain(eos).collect(),
        suppressed_tokens: suppressed.into_iter().filter_map(|id| id.try_into().ok()).collect(),
        named_tokens: named.into_iter().filter_map(spell).collect(),
    })
}
