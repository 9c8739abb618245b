//! The pre-tokenizers, by their names in a GGUF file's `tokenizer.ggml.pre`.
//!
//! The patterns are spelled as in the models' own `tokenizer.json`, which the tokenizers crate recognises and runs
//! without a regex engine.

use tokenizers::pipeline::PreTokenizer;
use tokenizers::pre_tokenizers::{Sequence, Split, SplitPattern};
use tokenizers::{RegexPattern, SplitDelimiterBehavior};

const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const LLAMA3: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const QWEN2: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const QWEN35: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}",
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const TEKKEN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
/// The same, with digits in threes from the right.
const TEKKEN_THOUSANDS: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const O200K: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const KIMI: &str = concat!(
    r"[\p{Han}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const DEEPSEEK3: [&str; 3] = [
    r"\p{N}{1,3}",
    "[\u{4e00}-\u{9fa5}\u{3040}-\u{309f}\u{30a0}-\u{30ff}]+",
    concat!(
        r##"[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"##,
        r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ),
];
const DIGIT: &str = r"\p{N}";
const LINE_END: &str = r"[\r\n]";
const LINE_ENDS: &str = r"(?:\r?\n)+";
const DEEPSEEK_CJK: &str = "[\u{4e00}-\u{9fa5}\u{800}-\u{4e00}\u{ac00}-\u{d7ff}]+";
const DEEPSEEK_PUNCTUATION: &str = "\\s?[!-/:-~！-／：-～‘-‟\u{3000}-。]+";
/// The letters that have a case, as of the Unicode version that DeepSeek's list was drawn from.
const DEEPSEEK_WORD: &str = concat!(
    "\\s?[A-Za-z\u{b5}\u{c0}-\u{d6}\u{d8}-\u{f6}\u{f8}-\u{1ba}\u{1bc}-\u{1bf}\u{1c4}-\u{293}\u{295}-\u{2af}",
    "\u{370}-\u{373}\u{376}\u{377}\u{37b}-\u{37d}\u{37f}\u{386}\u{388}-\u{38a}\u{38c}\u{38e}-\u{3a1}\u{3a3}-\u{3f5}",
    "\u{3f7}-\u{481}\u{48a}-\u{52f}\u{531}-\u{556}\u{10a0}-\u{10c5}\u{13a0}-\u{13f5}\u{13f8}-\u{13fd}",
    "\u{1c90}-\u{1cba}\u{1cbd}-\u{1cbf}\u{1d00}-\u{1d2b}\u{1d6b}-\u{1d77}\u{1d79}-\u{1d9a}\u{1e00}-\u{1f15}",
    "\u{1f18}-\u{1f1d}\u{1f20}-\u{1f45}\u{1f48}-\u{1f4d}\u{1f50}-\u{1f57}\u{1f59}\u{1f5b}\u{1f5d}\u{1f5f}-\u{1f7d}",
    "\u{1f80}-\u{1fb4}\u{1fb6}-\u{1fbc}\u{1fbe}\u{1fc2}-\u{1fc4}\u{1fc6}-\u{1fcc}\u{1fd0}-\u{1fd3}\u{1fd6}-\u{1fdb}",
    "\u{1fe0}-\u{1fec}\u{1ff2}-\u{1ff4}\u{1ff6}-\u{1ffc}\u{2102}\u{2107}\u{210a}-\u{2113}\u{2115}\u{2119}-\u{211d}",
    "\u{2124}\u{2126}\u{2128}\u{212a}-\u{212d}\u{212f}-\u{2134}\u{2139}\u{213c}-\u{213f}\u{2145}-\u{2149}\u{214e}",
    "\u{2183}\u{2184}\u{2c00}-\u{2c7b}\u{2c7e}-\u{2ce4}\u{2ceb}-\u{2cee}\u{2cf2}\u{2cf3}\u{a640}-\u{a66d}",
    "\u{a680}-\u{a69b}\u{a722}-\u{a76f}\u{a771}-\u{a787}\u{a78b}-\u{a78e}\u{ab70}-\u{abbf}\u{fb00}-\u{fb06}",
    "\u{fb13}-\u{fb17}\u{ff21}-\u{ff3a}\u{ff41}-\u{ff5a}\u{10400}-\u{1044f}\u{104b0}-\u{104d3}\u{104d8}-\u{104fb}",
    "\u{10c80}-\u{10cb2}\u{10cc0}-\u{10cf2}\u{118a0}-\u{118df}\u{1e900}-\u{1e943}]+",
);

/// A byte-level pre-tokenizer: the patterns that split text into words, and the options that go with them.
#[derive(Default)]
pub(super) struct PreTokenizerSpec {
    /// First of all, the text is cut before each match of this.
    piece_start: Option<&'static str>,
    /// Each cuts the pieces that the one before it left.
    patterns: &'static [&'static str],
    /// Whether a word that is a token is taken whole, even if no merges lead to it.
    pub whole_words: bool,
    /// Whether the text is brought into Unicode's composed form (NFC) first.
    pub composes: bool,
    /// Whether a text starts with BOS, where the file does not say.
    pub adds_bos: bool,
    /// Whether the ids give the order of merging, so that a file may leave the merges out.
    pub ranked: bool,
}

impl PreTokenizerSpec {
    pub const KIMI: Self = Self {
        piece_start: None,
        patterns: &[KIMI],
        whole_words: true,
        composes: false,
        adds_bos: false,
        ranked: true,
    };

    pub const TEKKEN: Self = Self {
        piece_start: None,
        patterns: &[TEKKEN],
        whole_words: true,
        composes: false,
        adds_bos: true,
        ranked: false,
    };

    pub fn named(name: &str) -> Option<Self> {
        let plain = |patterns| Self { patterns, ..Self::default() };
        Some(match name {
            "llama-bpe" | "llama3" | "llama-v3" | "falcon3" => {
                Self { whole_words: true, adds_bos: true, ..plain(&[LLAMA3]) }
            }
            "tekken" | "pixtral" => Self::TEKKEN,
            "tekken-num3" => Self { patterns: &[TEKKEN_THOUSANDS], ..Self::TEKKEN },
            "glm4" | "glm5" => Self { whole_words: true, ..plain(&[LLAMA3]) },
            "dbrx" | "smaug-bpe" | "chatglm-bpe" => plain(&[LLAMA3]),
            "qwen2" | "deepseek-r1-qwen" => Self { composes: true, ..plain(&[QWEN2]) },
            "qwen35" => Self { composes: true, ..plain(&[QWEN35]) },
            "gpt-4o" => Self { whole_words: true, ..plain(&[O200K]) },
            "minimax-m2" => plain(&[O200K]),
            // llama.cpp cuts between a carriage return and its line feed, which Laguna's own tokenizer does not.
            "laguna" => Self { piece_start: Some(LINE_ENDS), ..plain(&[QWEN2]) },
            "kimi-k2" => Self::KIMI,
            "deepseek-v3" | "joyai-llm" => plain(&DEEPSEEK3),
            // Ling spells its pattern otherwise, but it matches the same words.
            "megrez" | "stablelm2" | "bailingmoe" | "bailingmoe2" => plain(&[QWEN2]),
            "gpt-2" | "phi-2" | "granite-docling" | "trillion" => plain(&[GPT2]),
            "smollm" | "refact" | "starcoder" | "command-r" | "minerva-7b" => plain(&[DIGIT, GPT2]),
            "deepseek-coder" => plain(&[LINE_END, r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_CJK, DIGIT]),
            "deepseek-llm" => plain(&[LINE_END, DEEPSEEK_WORD, DEEPSEEK_PUNCTUATION, r"\s+$", DEEPSEEK_CJK, r"\p{N}+"]),
            _ => return None,
        })
    }

    pub fn pre_tokenizer(&self) -> tokenizers::Result<PreTokenizer> {
        let first = self.piece_start.map(|pattern| split(pattern, SplitDelimiterBehavior::MergedWithNext));
        let others = self.patterns.iter().map(|pattern| split(pattern, SplitDelimiterBehavior::Isolated));
        Ok(PreTokenizer::Sequence(Sequence::new(first.into_iter().chain(others).collect::<Result<_, _>>()?)))
    }
}

pub(super) fn splitting_by(pattern: &str) -> tokenizers::Result<PreTokenizer> {
    Ok(PreTokenizer::Sequence(Sequence::new(vec![split(pattern, SplitDelimiterBehavior::Isolated)?])))
}

fn split(pattern: &str, behavior: SplitDelimiterBehavior) -> tokenizers::Result<PreTokenizer> {
    Split::new(SplitPattern::Regex(RegexPattern::from(pattern)), behavior, false).map(PreTokenizer::Split)
}
