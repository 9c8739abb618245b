//! Reads the `tokenizer.ggml.*` keys of a GGUF file.

use std::cmp::Reverse;

use tokenizers::models::bpe::{BpeConfig, Merges, Vocab};
use tokenizers::normalizers::{NFC, Prepend, Replace};
use tokenizers::pipeline::{Normalizer, PreTokenizer};
use tokenizers::vocab::AddedToken;

use super::pre_tokenizers::Scheme;
use super::{Conventions, METASPACE, Recipe, invalid_at};
use crate::checkpoint::gguf::{FromValue, Metadata};
use crate::checkpoint::{CheckpointError, Problem};
use crate::text::stop_tokens;

// The values of `token_type`.
const NORMAL: i32 = 1;
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
const UNUSED: i32 = 5;

/// A GGUF file keeps only one id of a model's list of EOS tokens, so the usual others are known by their spelling.
const END_OF_TURN: [&str; 8] = [
    "<|im_end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<end_of_turn>",
    "<｜end▁of▁sentence｜>",
];

pub(super) fn read(metadata: &Metadata) -> Result<Recipe, CheckpointError> {
    let model: &str = metadata.require("tokenizer.ggml.model")?;
    if !matches!(model, "gpt2" | "llama") {
        return Err(Problem::Unsupported(format!("the tokenizer model `{model}`")).at(metadata.path()));
    }
    let spellings: Vec<&str> = metadata.require("tokenizer.ggml.tokens")?;
    let types = per_token(metadata, "tokenizer.ggml.token_type", spellings.len(), NORMAL)?;
    let vocabulary = Vocabulary { metadata, spellings, types };

    let mut recipe = Recipe {
        bpe: BpeConfig::default(),
        added: vocabulary.added_tokens(),
        normalizers: Vec::new(),
        piece_normalizer: None,
        pre_tokenizer: PreTokenizer::None,
        conventions: Conventions::default(),
    };
    // Unused tokens pad the vocabulary to the embedding's size, and have no text.
    let in_use = vocabulary.tokens().filter(|&(_, spelling, kind)| kind != UNUSED && !spelling.is_empty());
    recipe.bpe.vocab.reserve(vocabulary.spellings.len());
    recipe.bpe.vocab.extend(in_use.map(|(id, spelling, _)| (spelling.to_owned(), id)));
    match model {
        "gpt2" => vocabulary.byte_level(&mut recipe)?,
        _ => vocabulary.sentencepiece(&mut recipe)?,
    }
    Ok(recipe)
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

struct Vocabulary<'a> {
    metadata: &'a Metadata,
    spellings: Vec<&'a str>,
    types: Vec<i32>,
}

impl<'a> Vocabulary<'a> {
    /// Each token's id, spelling and type.
    fn tokens(&self) -> impl Iterator<Item = (u32, &'a str, i32)> {
        (0..).zip(&self.spellings).zip(&self.types).map(|((id, &spelling), &kind)| (id, spelling, kind))
    }

    fn added_tokens(&self) -> Vec<(u32, AddedToken)> {
        self.tokens()
            .filter(|(_, _, kind)| matches!(*kind, UNKNOWN | CONTROL | USER_DEFINED))
            .map(|(id, spelling, kind)| (id, AddedToken::from(spelling, kind != USER_DEFINED).normalized(false)))
            .collect()
    }

    fn byte_level(&self, recipe: &mut Recipe) -> Result<(), CheckpointError> {
        let path = self.metadata.path();
        let name: &str = self.metadata.require("tokenizer.ggml.pre")?;
        let scheme =
            Scheme::named(name).ok_or_else(|| Problem::Unsupported(format!("the pre-tokenizer `{name}`")).at(path))?;
        let split = |merge: &str| match merge.split_once(' ') {
            Some((left, right)) => Ok((left.to_owned(), right.to_owned())),
            None => Err(Problem::Invalid(format!("the merge {merge:?} is not two tokens")).at(path)),
        };
        let merges: Vec<&str> = self.metadata.require("tokenizer.ggml.merges")?;
        recipe.bpe.merges = merges.into_iter().map(split).collect::<Result<_, _>>()?;
        recipe.bpe.byte_level = true;
        recipe.bpe.ignore_merges = scheme.whole_words;
        recipe.normalizers.extend(scheme.composes.then_some(Normalizer::NFC(NFC)));
        recipe.pre_tokenizer = scheme.pre_tokenizer().map_err(invalid_at(path))?;
        recipe.conventions = self.conventions(scheme.adds_bos, [None; 2])?;
        Ok(())
    }

    fn sentencepiece(&self, recipe: &mut Recipe) -> Result<(), CheckpointError> {
        let scores = per_token(self.metadata, "tokenizer.ggml.scores", self.spellings.len(), 0.0)?;
        recipe.bpe.merges = self.merges_by_score(&recipe.bpe.vocab, &scores);
        recipe.bpe.byte_fallback = true;
        recipe.bpe.fuse_unk = true;
        recipe.bpe.unk_token = self.tokens().find(|token| token.2 == UNKNOWN).map(|token| token.1.to_owned());

        recipe.conventions = self.conventions(true, [Some(1), Some(2)])?;
        recipe.conventions.prefixes_space = self.metadata.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(true);
        if recipe.conventions.prefixes_space {
            recipe.normalizers.push(Normalizer::Prepend(Prepend::new(METASPACE.into())));
        }
        let respell = Replace::new(" ", METASPACE).map_err(invalid_at(self.metadata.path()))?;
        recipe.normalizers.push(Normalizer::Replace(respell));
        Ok(())
    }

    /// SentencePiece joins the neighbours whose union scores highest, which is BPE with every way to halve a token as a
    /// merge. On a tie it goes on with the leftmost, whose left half has grown longest.
    fn merges_by_score(&self, vocab: &Vocab, scores: &[f32]) -> Merges {
        let mut merges = Vec::new();
        for (id, spelling, _) in self.tokens().filter(|token| token.2 == NORMAL) {
            let halves = spelling.char_indices().skip(1).map(|(cut, _)| spelling.split_at(cut));
            let known = halves.filter(|(left, right)| vocab.contains_key(*left) && vocab.contains_key(*right));
            merges.extend(known.map(|(left, right)| (scores[id as usize], Reverse(left.len()), left, right)));
        }
        merges.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1)));
        merges.into_iter().map(|(_, _, left, right)| (left.to_owned(), right.to_owned())).collect()
    }

    /// The arguments are what holds when the file does not say.
    fn conventions(&self, adds_bos: bool, [bos, eos]: [Option<u32>; 2]) -> Result<Conventions, CheckpointError> {
        let is_token = |id: &u32| (*id as usize) < self.spellings.len();
        let id = |role: &str, default: Option<u32>| {
            let id = self.metadata.get(&format!("tokenizer.ggml.{role}_token_id"))?;
            Ok::<_, CheckpointError>(id.or(default).filter(is_token))
        };
        let (bos, eos) = (id("bos", bos)?, id("eos", eos)?);
        let adds_bos = self.metadata.get("tokenizer.ggml.add_bos_token")?.unwrap_or(adds_bos);
        let adds_eos = self.metadata.get("tokenizer.ggml.add_eos_token")?.unwrap_or(false);

        let ends_turn = self.tokens().filter(|(_, spelling, kind)| *kind != NORMAL && END_OF_TURN.contains(spelling));
        let declared_stops = stop_tokens::in_gguf(self.metadata)?;
        let named = [("bos", bos), ("eos", eos), ("unk", id("unknown", None)?), ("pad", id("padding", None)?)];
        let spell =
            |(name, id): (&str, Option<u32>)| Some((format!("{name}_token"), self.spellings[id? as usize].into()));
        Ok(Conventions {
            prefix: bos.filter(|_| adds_bos).into_iter().collect(),
            suffix: eos.filter(|_| adds_eos).into_iter().collect(),
            prefixes_space: false,
            stop_tokens: ends_turn.map(|(id, ..)| id).chain(declared_stops).chain(eos).collect(),
            named_tokens: named.into_iter().filter_map(spell).collect(),
        })
    }
}
