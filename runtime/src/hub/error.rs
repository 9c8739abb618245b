//! The errors of downloads and of the hub's cache.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytesize::ByteSize;

use crate::FileError;
use crate::checkpoint::CheckpointError;

/// An error of the [`Hub`](super::Hub). What was downloaded before it stays in the cache.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message says what its fields are")]
pub enum HubError {
    #[error("`{0}` is not a hub id, which reads `org/name` or `org/name:TAG`")]
    BadId(String),
    #[error("`{address}` names the revision `{revision}`, and only `main` can be fetched")]
    OtherRevision { address: String, revision: String },
    #[error("{variable} {problem}")]
    BadSetting { variable: &'static str, problem: &'static str },
    #[error("HF_HUB_OFFLINE is set, and the cache cannot supply {id}: {lacking}")]
    Offline { id: String, lacking: String },
    #[error("{id} is not fully cached, and {endpoint} cannot be reached: {cause}")]
    Unreachable { id: String, endpoint: String, cause: String },
    #[error("{repository} is gated: accept its terms at {endpoint}/{repository}, and set HF_TOKEN to your token")]
    Gated { repository: String, endpoint: String },
    #[error("{repository} was not found on {endpoint}: check its name, and if it is private, check HF_TOKEN")]
    NotFound { repository: String, endpoint: String },
    #[error("the hub answered with status {status} for {what}")]
    Status { status: u16, what: String },
    #[error("the hub answered with status {status} for {what}, and asks for a wait of {} s", wait.as_secs())]
    Busy { status: u16, what: String, wait: Duration },
    #[error("the hub's answer for {what} cannot be used: {problem}")]
    BadAnswer { what: String, problem: String },
    #[error("{0} has neither GGUF files nor a config.json with model.safetensors or its shards")]
    NoWeights(String),
    #[error("{repository} lacks {file}")]
    MissingFile { repository: String, file: String },
    #[error("{id} does not single out a GGUF file; choose one of these tags: {}", tags.join(", "))]
    ChooseTag { id: String, tags: Vec<String> },
    #[error("{0} is not among the downloads; `offload list` shows them")]
    NotCached(String),
    #[error("{0} has no GGUF files for a tag to choose from")]
    NoGguf(String),
    #[error(
        "the download needs {}, and {} has {} free; HF_HOME moves the cache",
        ByteSize(*needed), cache.display(), ByteSize(*free)
    )]
    DiskFull { needed: u64, free: u64, cache: PathBuf },
    #[error("its weights were not fetched, since it would be refused: {0}")]
    Refused(String),
    #[error("the download of {file} broke off at {done} of {size} bytes ({cause}); the next attempt resumes there")]
    Interrupted { file: String, done: u64, size: u64, cause: String },
    #[error("{0} arrived with another size or checksum than the hub lists, and was discarded")]
    Corrupt(String),
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    Checkpoint(#[from] CheckpointError),
}

impl HubError {
    /// For `map_err`, on an operation with the file at `path`.
    pub(super) fn at(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| FileError::at(path)(cause).into()
    }

    pub(super) fn bad_answer(what: &str, problem: impl ToString) -> Self {
        Self::BadAnswer { what: what.to_owned(), problem: problem.to_string() }
    }
}
