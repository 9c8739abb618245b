//! The errors of reading a model's files.

use std::{io, path::PathBuf};

/// An error in a model's files: the problem, and the file or folder that has it.
#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub struct CheckpointError {
    /// Where the problem is.
    pub path: PathBuf,
    /// What it is.
    pub problem: Problem,
}

/// What can be wrong with a model's file.
#[derive(Debug, thiserror::Error)]
pub enum Problem {
    /// It could not be read.
    #[error("{0}")]
    Io(#[from] io::Error),
    /// It ends early.
    #[error("the file is cut short: it has {actual} bytes, but needs at least {needed}; download it again")]
    Truncated {
        /// Its size.
        actual: u64,
        /// The size that its header calls for.
        needed: u64,
    },
    /// It was written to, or lost, after it was opened.
    #[error("the file {0} while it was read")]
    Changed(&'static str),
    /// Git left a pointer in its place.
    #[error("this is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository")]
    LfsPointer,
    /// It is one of a model's several files, and is not there.
    #[error("this part of the model is missing")]
    MissingPart,
    /// It is in UTF-16, which Windows PowerShell writes by default.
    #[error("this is UTF-16, not UTF-8; save it as UTF-8 (in PowerShell, with `Out-File -Encoding utf8`)")]
    Utf16,
    /// It is longer than a file of its kind may be.
    #[error("its size is past the limit of {} MiB", most_bytes >> 20)]
    TooLarge {
        /// The limit.
        most_bytes: usize,
    },
    /// It has a count or a size above its [limit](super::limits).
    #[error("the {what} of {value} is past the limit of {most}")]
    PastLimit {
        /// What is counted.
        what: String,
        /// The file's number.
        value: u64,
        /// The limit.
        most: u64,
    },
    /// It is another kind of file, or contradicts itself.
    #[error("{0}")]
    Invalid(String),
    /// It is of a family that offload does not know.
    #[error("the model family `{name}` is not supported; see docs/reference/models.md")]
    UnknownFamily {
        /// The file's name for its family.
        name: String,
    },
    /// It is valid, but needs something that offload cannot run.
    #[error("{0} is not supported")]
    Unsupported(String),
    /// One of its files has a problem.
    #[error(transparent)]
    InFile(Box<CheckpointError>),
}

impl Problem {
    /// Attaches `path` to this problem, unless it already names a file.
    pub(crate) fn at(self, path: impl Into<PathBuf>) -> CheckpointError {
        match self {
            Problem::InFile(error) => *error,
            problem => CheckpointError { path: path.into(), problem },
        }
    }
}

impl From<CheckpointError> for Problem {
    fn from(error: CheckpointError) -> Problem {
        Problem::InFile(Box::new(error))
    }
}
