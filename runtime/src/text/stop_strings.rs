//! Finds stop strings in generated text.

use super::TextError;

/// Each token is searched for every stop string, at a cost that grows with its length.
pub(super) const LONGEST_STOP_BYTES: usize = 1024;

/// The stop strings of a request.
#[derive(Default)]
pub(crate) struct StopStrings(Vec<String>);

impl StopStrings {
    pub fn new(stops: &[String]) -> Result<Self, TextError> {
        for stop in stops {
            if stop.is_empty() {
                return Err(TextError::EmptyStop);
            }
            if stop.len() > LONGEST_STOP_BYTES {
                return Err(TextError::LongStop { bytes: stop.len(), most: LONGEST_STOP_BYTES });
            }
        }
        Ok(StopStrings(stops.to_vec()))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Where the first of them starts in `text`, and which it is.
    pub fn find(&self, text: &str) -> Option<(usize, &str)> {
        self.0.iter().filter_map(|stop| Some((text.find(stop)?, stop.as_str()))).min_by_key(|(start, _)| *start)
    }

    /// The length of `text` without any suffix that could be the start of a stop string.
    pub fn settled(&self, text: &str) -> usize {
        let may_begin_stop = |&start: &usize| self.0.iter().any(|stop| stop.starts_with(&text[start..]));
        text.char_indices().map(|(start, _)| start).find(may_begin_stop).unwrap_or(text.len())
    }
}
