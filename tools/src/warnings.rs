//! Shows the library's warnings as notes.

use log::{Level, LevelFilter, Log, Metadata, Record};

use crate::output;

/// A logger that prints offload's warnings as notes, and nothing else.
struct NoteLogger;

impl Log for NoteLogger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.level() <= Level::Warn && metadata.target().starts_with("offload")
    }

    fn log(&self, record: &Record<'_>) {
        if self.enabled(record.metadata()) {
            output::note(record.args());
        }
    }

    fn flush(&self) {}
}

pub fn show() {
    if log::set_logger(&NoteLogger).is_ok() {
        log::set_max_level(LevelFilter::Warn);
    }
}
