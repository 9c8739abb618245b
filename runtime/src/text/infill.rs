//! Fill-in-the-middle (FIM) prompts for code models.

use super::{TextError, Tokenizer, tokenizer::Escape};

/// The tokens that go before the prefix, before the suffix, and before the middle.
const MARKS: [[&str; 3]; 4] = [
    // Qwen and Granite 4.
    ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"],
    // Granite 3, and others with StarCoder's vocabulary.
    ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"],
    ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"],
    // GLM.
    ["<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"],
];
/// Codestral has the suffix first, and runs on from the prefix.
const SUFFIX_FIRST_MARKS: [&str; 2] = ["[SUFFIX]", "[PREFIX]"];
const FILE_SEPARATORS: [&str; 3] = ["<|file_sep|>", "<file_sep>", "<filename>"];
/// A middle also ends where the model would begin something else.
const END_MARKS: [&str; 5] = ["<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<|endoftext|>", "<|end_of_text|>"];

/// A fill-in-the-middle request: the text around a gap in a file.
#[derive(Clone, Debug, Default)]
pub struct Infill {
    /// The text before it.
    pub prefix: String,
    /// The text after it.
    pub suffix: String,
    /// The start of what fills it.
    pub opening: String,
    /// The names and the texts of other files, for the model to draw on.
    pub files: Vec<(String, String)>,
}

impl Infill {
    /// The prompt's tokens, and the tokens that end its answer. Special tokens spelled in the texts stay text.
    pub(crate) fn encode(&self, tokenizer: &Tokenizer) -> Result<[Vec<u32>; 2], TextError> {
        let token = |spelling: &str| tokenizer.added_token(spelling);
        let text = |text: &str| tokenizer.encode_escaped(&tokenizer.escape(text, Escape::Structure));
        let mut ids = tokenizer.opening_tokens().to_vec();
        let separator = FILE_SEPARATORS.into_iter().find_map(token);
        for (name, content) in &self.files {
            ids.extend(separator);
            ids.extend(text(&format!("{name}\n{content}\n"))?);
        }
        ids.extend(separator.filter(|_| !self.files.is_empty()));

        let usual = MARKS
            .into_iter()
            .find_map(|[prefix, suffix, middle]| Some([token(prefix)?, token(suffix)?, token(middle)?]));
        let parts = match (usual, SUFFIX_FIRST_MARKS.map(token)) {
            (Some([prefix, suffix, middle]), _) => {
                vec![(prefix, self.prefix.clone()), (suffix, self.suffix.clone()), (middle, self.opening.clone())]
            }
            (None, [Some(suffix), Some(prefix)]) => {
                vec![(suffix, self.suffix.clone()), (prefix, format!("{}{}", self.prefix, self.opening))]
            }
            _ => return Err(TextError::NoInfill),
        };
        let mut ends: Vec<u32> = END_MARKS.into_iter().filter_map(token).chain(separator).collect();
        for (mark, part) in parts {
            ids.push(mark);
            ids.extend(text(&part)?);
            ends.push(mark);
        }
        Ok([ids, ends])
    }
}
