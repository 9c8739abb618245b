//! The tokenizer. Each file format's reader fills in a [`TokenizerParts`], so no vocabulary passes through JSON twice.

mod escape;
mod gguf;
mod json;
mod length;
mod llama2c;
mod pre_tokenizers;
mod special_tokens;
mod tekken;
mod tiktoken;
mod token_bytes;
mod vocabulary;

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokenizers::EncodeOptions;
use tokenizers::models::bpe::{BPE, BpeConfig};
use tokenizers::normalizers::Replace;
use tokenizers::pipeline::{Model, Normalizer, NormalizerChain, PieceNormalizer, PostProcessor, PreTokenizer};
use tokenizers::vocab::{AddedToken, AddedVocabulary};

use super::{TextError, TextStream};
use crate::checkpoint::gguf::Metadata;
use crate::checkpoint::limits::{MAX_TOKEN_BYTES, MAX_VOCABULARY, at_most};
use crate::checkpoint::{CheckpointError, Problem, exists};
use escape::Escaper;
pub(super) use escape::{BREAK, Escape};
pub(super) use tekken::TekkenChat;
use token_bytes::TokenBytes;

/// The files that may hold a folder's tokenizer. The first that it has is read.
pub(crate) const TOKENIZER_FILES: [&str; 3] = ["tokenizer.json", tiktoken::NAME, tekken::NAME];

/// SentencePiece's stand-in for a space.
const METASPACE: char = '▁';

/// Turns text into token ids and back. Clones share one vocabulary.
#[derive(Clone)]
pub struct Tokenizer(Arc<TokenizerInner>);

/// What the clones of a [`Tokenizer`] share.
struct TokenizerInner {
    encoder: tokenizers::Tokenizer,
    token_bytes: TokenBytes,
    escaper: Escaper,
    conventions: Conventions,
    /// The spelling of each token that is matched whole.
    added: BTreeMap<u32, String>,
}

/// The parts that a tokenizer is built from, whatever file they came from.
struct TokenizerParts {
    bpe: BpeConfig,
    /// Tokens that are matched whole before the rest is split.
    added: Vec<(u32, AddedToken)>,
    normalizers: Vec<Normalizer>,
    piece_normalizer: Option<PieceNormalizer>,
    pre_tokenizer: PreTokenizer,
    conventions: Conventions,
}

/// A model's special tokens, and its treatment of a leading space.
#[derive(Default)]
struct Conventions {
    /// The tokens added before and after a plain text.
    prefix: Vec<u32>,
    suffix: Vec<u32>,
    /// Whether encoding puts a space before the text, which decoding must drop.
    prefixes_space: bool,
    stop_tokens: Vec<u32>,
    suppressed_tokens: Vec<u32>,
    /// Spellings by the names that templates know: `bos_token`, `eos_token` and so on.
    named_tokens: BTreeMap<String, String>,
}

impl Tokenizer {
    /// Reads a Hugging Face folder's `tokenizer.json`, `tiktoken.model` or `tekken.json`, and its configuration files.
    pub fn from_folder(folder: &Path) -> Result<Self, TextError> {
        Self::from_file(&file_in(folder))
    }

    /// Reads a folder, a llama2.c tokenizer (`*.bin`), a `tiktoken.model`, a `tekken*.json`, or a `tokenizer.json`
    /// under any other name.
    pub fn from_file(path: &Path) -> Result<Self, TextError> {
        let read = match path {
            _ if path.is_dir() => return Self::from_folder(path),
            _ if path.extension().is_some_and(|extension| extension == "bin") => llama2c::read,
            _ if path.ends_with(tiktoken::NAME) => tiktoken::read,
            _ if tekken::is_named(path) => tekken::read,
            _ => json::read,
        };
        Ok(read(path)?.build().map_err(invalid_at(path))?)
    }

    /// Builds the tokenizer that a GGUF file's vocabulary describes.
    pub fn from_gguf(metadata: &Metadata) -> Result<Self, TextError> {
        Ok(gguf::read(metadata)?.build().map_err(invalid_at(metadata.path()))?)
    }

    /// The ids of a plain text, with the tokens that the model expects around one, such as BOS.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, TextError> {
        let Conventions { prefix, suffix, .. } = &self.0.conventions;
        Ok([&prefix[..], &self.encode_bare(text)?, suffix].concat())
    }

    /// The ids of `text` alone. As in [`Tokenizer::encode`], a control token's spelling gives that token.
    pub fn encode_bare(&self, text: &str) -> Result<Vec<u32>, TextError> {
        self.encode_escaped(&self.escape(text, Escape::Nothing))
    }

    /// The ids of a text whose parts have each been through [`Tokenizer::escape`] once.
    pub(crate) fn encode_escaped(&self, text: &str) -> Result<Vec<u32>, TextError> {
        let mut tokens = Vec::new();
        let encoded = self.0.encoder.encode_into(text, &EncodeOptions::no_specials(), &mut tokens);
        encoded.map_err(|error| TextError::Encode(error.to_string()))?;
        Ok(tokens.into_iter().map(u32::from).collect())
    }

    /// The text of `tokens`, as a [`TextStream`] gives it.
    pub fn decode(&self, tokens: &[u32]) -> String {
        let mut stream = TextStream::without_stops(self);
        tokens.iter().fold(String::new(), |text, &token| text + stream.push(token))
    }

    /// The tokens that end an answer, in ascending order.
    pub fn stop_tokens(&self) -> &[u32] {
        &self.0.conventions.stop_tokens
    }

    /// The tokens that the model's files say must never be generated.
    pub(crate) fn suppressed_tokens(&self) -> &[u32] {
        &self.0.conventions.suppressed_tokens
    }

    /// One more than the highest id. A model's logits may be padded beyond it.
    pub fn vocabulary(&self) -> usize {
        self.0.token_bytes.len()
    }

    /// A token's bytes, or the spelling of a control token, which has none in a text.
    pub fn spelling(&self, token: u32) -> &[u8] {
        let bytes = self.bytes_of(token);
        match self.0.added.get(&token) {
            Some(spelling) if bytes.is_empty() => spelling.as_bytes(),
            _ => bytes,
        }
    }

    /// The token that is matched whole with this spelling.
    pub(super) fn added_token(&self, spelling: &str) -> Option<u32> {
        self.0.added.iter().find(|(_, each)| *each == spelling).map(|(&token, _)| token)
    }

    /// The tokens that [`Tokenizer::encode`] puts before a text.
    pub(super) fn opening_tokens(&self) -> &[u32] {
        &self.0.conventions.prefix
    }

    pub(crate) fn bytes_of(&self, token: u32) -> &[u8] {
        self.0.token_bytes.get(token)
    }

    pub(super) fn prefixes_space(&self) -> bool {
        self.0.conventions.prefixes_space
    }

    pub(super) fn named_tokens(&self) -> &BTreeMap<String, String> {
        &self.0.conventions.named_tokens
    }

    /// Rewrites `text` so that tokens spelled in it encode as ordinary characters.
    pub(super) fn escape<'a>(&self, text: &'a str, escape: Escape) -> Cow<'a, str> {
        self.0.escaper.escape(text, escape)
    }
}

impl TokenizerParts {
    fn build(mut self) -> tokenizers::Result<Tokenizer> {
        let ids = self.bpe.vocab.values().chain(self.added.iter().map(|(id, _)| id));
        let highest = ids.copied().max().ok_or("its vocabulary is empty")?;
        at_most("vocabulary size", u64::from(highest) + 1, MAX_VOCABULARY)?;
        let mut spellings = self.bpe.vocab.keys().chain(self.added.iter().map(|(_, token)| &token.content));
        spellings.try_for_each(|spelling| at_most("token length", spelling.len(), MAX_TOKEN_BYTES))?;
        self.added.retain(|(_, token)| !token.content.is_empty());
        for (_, token) in &mut self.added {
            token.special |= is_fenced(&token.content);
            // Matching a token after normalizing would see through `BREAK`.
            token.normalized &= Escape::of(token).is_none();
        }
        let escaper = Escaper::new(&self.added)?;
        let token_bytes = TokenBytes::new(highest as usize + 1, &self.bpe, &self.added);
        self.conventions.stop_tokens.sort_unstable();
        self.conventions.stop_tokens.dedup();

        self.normalizers.insert(0, Normalizer::Replace(Replace::new(BREAK, "")?));
        let added_ids: HashMap<&str, u32> = self.added.iter().map(|(id, token)| (&*token.content, *id)).collect();
        let mut added = AddedVocabulary::new();
        added.add_tokens(
            self.added.iter().map(|(_, token)| token.clone()),
            self.bpe.vocab.len(),
            |content| added_ids.get(content).copied(),
            Some(&NormalizerChain(&self.normalizers)),
        )?;
        let encoder = tokenizers::Tokenizer::from_parts(
            added,
            self.normalizers,
            self.piece_normalizer,
            self.pre_tokenizer,
            Model::BPE(BPE::from_config(self.bpe)?),
            PostProcessor::default(),
            None,
            BTreeMap::new(),
            None,
            None,
        );
        let added = self.added.into_iter().map(|(id, token)| (id, token.content)).collect();
        Ok(Tokenizer(Arc::new(TokenizerInner { encoder, token_bytes, escaper, conventions: self.conventions, added })))
    }
}

/// The file that holds a folder's tokenizer, or else the usual one.
fn file_in(folder: &Path) -> PathBuf {
    let name = TOKENIZER_FILES.into_iter().find(|name| exists(&folder.join(name)));
    folder.join(name.unwrap_or(TOKENIZER_FILES[0]))
}

/// Some files do not mark their `<|role|>` tokens as special: DeepSeek's, and the GGUF files of Gemma 4, whose tokens
/// have a bar on one side, as in `<|channel>` and `<channel|>`.
fn is_fenced(spelling: &str) -> bool {
    [("<|", ">"), ("<", "|>"), ("<｜", "｜>")]
        .iter()
        .any(|(open, close)| spelling.starts_with(open) && spelling.ends_with(close))
}

/// For `map_err`, on what the tokenizers crate says of the file at `path`.
fn invalid_at(path: &Path) -> impl Fn(tokenizers::Error) -> CheckpointError {
    move |error| Problem::Invalid(format!("the tokenizer cannot be built: {error}")).at(path)
}
