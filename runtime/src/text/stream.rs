//! Turns tokens into text as they arrive.

use super::{TextError, Tokenizer};

/// Room for the longest tokens, so that the buffers do not grow while generating.
const BUFFER_BYTES: usize = 4096;
/// Each token is searched for every stop string, at a cost that grows with its length.
const LONGEST_STOP_BYTES: usize = 1024;

/// Holds back the start of a character, or of a stop string, until the tokens after it decide what it is.
pub struct TextStream {
    tokenizer: Tokenizer,
    stops: Vec<String>,
    /// The bytes of an unfinished character.
    unfinished: Vec<u8>,
    /// The text last handed out, then the text held back.
    text: String,
    shown: usize,
    drop_leading_space: bool,
    /// The index of the stop string that has come.
    stop: Option<usize>,
}

impl TextStream {
    /// A stream for a new text, which ends before the first of `stops`.
    pub fn new(tokenizer: &Tokenizer, stops: &[String]) -> Result<Self, TextError> {
        if stops.iter().any(String::is_empty) {
            return Err(TextError::EmptyStop);
        }
        let longest_stop = stops.iter().map(String::len).max().unwrap_or(0);
        if longest_stop > LONGEST_STOP_BYTES {
            return Err(TextError::LongStop { bytes: longest_stop, most: LONGEST_STOP_BYTES });
        }
        Ok(Self {
            stops: stops.to_vec(),
            text: String::with_capacity(BUFFER_BYTES + longest_stop),
            ..Self::without_stops(tokenizer)
        })
    }

    pub(super) fn without_stops(tokenizer: &Tokenizer) -> Self {
        Self {
            tokenizer: tokenizer.clone(),
            stops: Vec::new(),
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
        if !bytes.is_empty() && std::mem::take(&mut self.drop_leading_space) {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        self.unfinished.extend_from_slice(bytes);
        self.take_characters();

        let found = self.stops.iter().enumerate().filter_map(|(index, stop)| Some((self.text.find(stop)?, index)));
        if let Some((start, index)) = found.min() {
            self.text.truncate(start);
            self.stop = Some(index);
            self.shown = start;
        } else {
            let may_begin_stop = |&start: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.text[start..]));
            let mut starts = self.text.char_indices().map(|(start, _)| start);
            self.shown = starts.find(may_begin_stop).unwrap_or(self.text.len());
        }
        &self.text[..self.shown]
    }

    /// Whether a stop string has ended the text.
    pub fn stopped(&self) -> bool {
        self.stop.is_some()
    }

    /// The stop string that has ended the text.
    pub fn stop(&self) -> Option<&str> {
        self.stop.map(|index| &*self.stops[index])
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
