//! The streaming detokenizer.

use super::{StopStrings, TextError, Tokenizer, stop_strings::LONGEST_STOP_BYTES};

/// Room for the longest tokens, so that the buffers do not grow while generating.
const BUFFER_BYTES: usize = 4096;

/// Turns tokens into text as they arrive. It holds back an unfinished character, and the possible start of a stop
/// string.
pub struct TextStream {
    tokenizer: Tokenizer,
    stops: StopStrings,
    /// The bytes of an unfinished character.
    unfinished: Vec<u8>,
    /// The text last handed out, then the text held back.
    text: String,
    shown: usize,
    drop_leading_space: bool,
    /// The stop string that has come.
    stop: Option<String>,
}

impl TextStream {
    /// A stream for a new text, which ends before the first of `stops`.
    pub fn new(tokenizer: &Tokenizer, stops: &[String]) -> Result<Self, TextError> {
        Ok(Self {
            stops: StopStrings::new(stops)?,
            text: String::with_capacity(BUFFER_BYTES + LONGEST_STOP_BYTES),
            ..Self::without_stops(tokenizer)
        })
    }

    pub(super) fn without_stops(tokenizer: &Tokenizer) -> Self {
        Self {
            tokenizer: tokenizer.clone(),
            stops: StopStrings::default(),
            unfinished: Vec::with_capacity(BUFFER_BYTES),
            text: String::new(),
            shown: 0,
            drop_leading_space: tokenizer.prefixes_space(),
            stop: None,
        }
    }

    /// For text that continues a prompt: keeps the first space, which SentencePiece drops at the start of a text.
    pub fn continuing(self) -> Self {
        Self { drop_leading_space: false, ..self }
    }

    /// Adds a token and returns the text that can now be shown. Control tokens and unknown ids have none.
    pub fn push(&mut self, token: u32) -> &str {
        self.forget_shown();
        if self.stopped() {
            return "";
        }
        let mut bytes = self.tokenizer.bytes_of(token);
        if !bytes.is_empty() && self.drop_leading_space {
            self.drop_leading_space = false;
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        self.unfinished.extend_from_slice(bytes);
        self.take_characters();

        if let Some((start, stop)) = self.stops.find(&self.text) {
            self.text.truncate(start);
            self.stop = Some(stop.to_owned());
            self.shown = start;
        } else {
            self.shown = self.stops.settled(&self.text);
        }
        &self.text[..self.shown]
    }

    /// Whether a stop string has ended the text.
    pub fn stopped(&self) -> bool {
        self.stop.is_some()
    }

    /// The stop string that has ended the text.
    pub fn stop(&self) -> Option<&str> {
        self.stop.as_deref()
    }

    /// The text that was held back for a stop string which never came. A character cut short is left out.
    pub fn finish(&mut self) -> &str {
        self.forget_shown();
        self.shown = self.text.len();
        &self.text
    }

    fn forget_shown(&mut self) {
        self.text.drain(..std::mem::take(&mut self.shown));
    }

    /// Moves whole characters into the text. Only bytes that nothing could complete become U+FFFD.
    fn take_characters(&mut self) {
        let mut taken = 0;
        for chunk in self.unfinished.utf8_chunks() {
            self.text.push_str(chunk.valid());
            taken += chunk.valid().len();
            if str::from_utf8(&self.unfinished[taken..]).is_err_and(|error| error.error_len().is_some()) {
                self.text.push(char::REPLACEMENT_CHARACTER);
                taken += chunk.invalid().len();
            }
        }
        self.unfinished.drain(..taken);
    }
}
