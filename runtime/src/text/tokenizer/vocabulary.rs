//! Builds a BPE tokenizer's parts from a plain list of tokens, as every format but `tokenizer.json` stores it.

use std::cmp::Reverse;

use tokenizers::models::bpe::{BpeConfig, Merges, Vocab};
use tokenizers::normalizers::{NFC, Prepend, Replace};
use tokenizers::pipeline::{Normalizer, PreTokenizer};
use tokenizers::vocab::AddedToken;

use super::pre_tokenizers::PreTokenizerSpec;
use super::{Conventions, METASPACE, TokenizerParts};
use crate::checkpoint::Problem;
use crate::checkpoint::limits::{MAX_TOKEN_SQUARES, at_most};

// The types of tokens, as SentencePiece and GGUF number them.
pub(super) const NORMAL: i32 = 1;
pub(super) const UNKNOWN: i32 = 2;
pub(super) const CONTROL: i32 = 3;
pub(super) const USER_DEFINED: i32 = 4;
const UNUSED: i32 = 5;
pub(super) const BYTE: i32 = 6;

/// Each token's spelling and type, by id.
pub(super) struct Vocabulary<'a> {
    pub spellings: Vec<&'a str>,
    pub types: Vec<i32>,
}

impl<'a> Vocabulary<'a> {
    /// Each token's id, spelling and type.
    pub fn tokens(&self) -> impl Iterator<Item = (u32, &'a str, i32)> {
        (0..).zip(&self.spellings).zip(&self.types).map(|((id, &spelling), &kind)| (id, spelling, kind))
    }

    /// A tokenizer's parts, without the merges and the pre-tokenizer.
    fn parts(&self, conventions: Conventions) -> TokenizerParts {
        let added = self
            .tokens()
            .filter(|(_, _, kind)| matches!(*kind, UNKNOWN | CONTROL | USER_DEFINED))
            .map(|(id, spelling, kind)| (id, AddedToken::from(spelling, kind != USER_DEFINED).normalized(false)));
        // Unused tokens pad the vocabulary to the embedding's size, and have no text.
        let in_use = self.tokens().filter(|&(_, spelling, kind)| kind != UNUSED && !spelling.is_empty());
        let mut bpe = BpeConfig::default();
        bpe.vocab.reserve(self.spellings.len());
        bpe.vocab.extend(in_use.map(|(id, spelling, _)| (spelling.to_owned(), id)));
        TokenizerParts {
            bpe,
            added: added.collect(),
            normalizers: Vec::new(),
            piece_normalizer: None,
            pre_tokenizer: PreTokenizer::None,
            conventions,
        }
    }

    pub fn sentencepiece(&self, scores: &[f32], conventions: Conventions) -> tokenizers::Result<TokenizerParts> {
        let mut parts = self.merged_pieces(Merges::new(), conventions)?;
        parts.bpe.merges = self.merges_by_score(&parts.bpe.vocab, |id| scores[id as usize])?;
        Ok(parts)
    }

    /// SentencePiece's spellings and byte fallback, with these merges.
    pub fn merged_pieces(&self, merges: Merges, conventions: Conventions) -> tokenizers::Result<TokenizerParts> {
        let mut parts = self.parts(conventions);
        parts.bpe.merges = merges;
        parts.bpe.byte_fallback = true;
        parts.bpe.fuse_unk = true;
        parts.bpe.unk_token = self.tokens().find(|token| token.2 == UNKNOWN).map(|token| token.1.to_owned());
        if parts.conventions.prefixes_space {
            parts.normalizers.push(Normalizer::Prepend(Prepend::new(METASPACE.into())));
        }
        parts.normalizers.push(Normalizer::Replace(Replace::new(" ", METASPACE)?));
        Ok(parts)
    }

    /// Without `merges`, neighbours are joined in the order of their union's id, as tiktoken does.
    pub fn byte_level(
        &self,
        spec: &PreTokenizerSpec,
        merges: Option<Merges>,
        conventions: Conventions,
    ) -> tokenizers::Result<TokenizerParts> {
        let mut parts = self.parts(conventions);
        parts.bpe.merges = merges.map_or_else(|| self.merges_by_score(&parts.bpe.vocab, |id| -(id as f32)), Ok)?;
        parts.bpe.byte_level = true;
        parts.bpe.ignore_merges = spec.whole_words;
        if spec.composes {
            parts.normalizers.push(Normalizer::NFC(NFC));
        }
        parts.pre_tokenizer = spec.pre_tokenizer()?;
        Ok(parts)
    }

    /// SentencePiece joins the neighbours whose union scores highest, which is BPE with every way to halve a token as a
    /// merge. On a tie it goes on with the leftmost, whose left half has grown longest.
    fn merges_by_score(&self, vocab: &Vocab, score: impl Fn(u32) -> f32) -> Result<Merges, Problem> {
        let squares = self.spellings.iter().map(|spelling| spelling.len().pow(2));
        at_most("sum of squared token lengths", squares.sum::<usize>(), MAX_TOKEN_SQUARES)?;
        let mut merges = Vec::new();
        for (id, spelling, _) in self.tokens().filter(|token| token.2 == NORMAL) {
            let halves = spelling.char_indices().skip(1).map(|(cut, _)| spelling.split_at(cut));
            let known = halves.filter(|(left, right)| vocab.contains_key(*left) && vocab.contains_key(*right));
            merges.extend(known.map(|(left, right)| (score(id), Reverse(left.len()), left, right)));
        }
        merges.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1)));
        Ok(merges.into_iter().map(|(_, _, left, right)| (left.to_owned(), right.to_owned())).collect())
    }
}
