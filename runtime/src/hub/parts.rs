//! Partial downloads: a rank of a cluster fetches only the shards that its part of the plan reads.

use std::{
    collections::BTreeSet,
    fmt,
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
};

use super::{CachedRepository, Hub, HubError, ModelId, ModelLocation, Progress, Shards, Want};
use crate::Error;

/// Makes a progress callback for each download. The callback is dropped when its download ends.
pub type ProgressFactory = Box<dyn Fn() -> Box<dyn FnMut(Progress<'_>)> + Send + Sync>;

/// A hub model whose shards are downloaded into the cache as they are asked for.
pub(crate) struct PartialDownload {
    id: ModelId,
    commit: Option<String>,
    is_whole: bool,
    shards: Mutex<Shards>,
    watcher: ProgressFactory,
}

impl fmt::Debug for PartialDownload {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Parts").field("id", &self.id).finish_non_exhaustive()
    }
}

impl Hub {
    /// The model as the cache has it, or else its small files and its headers in a scratch folder for `job`.
    pub(crate) fn parts(&self, id: &ModelId, job: &str, watcher: ProgressFactory) -> Result<PartialDownload, HubError> {
        let (commit, is_whole, shards) = match self.find(id, Want::Weights)? {
            ModelLocation::Cached(path) => {
                let listing = CachedRepository::new(&self.settings.cache, id).listing();
                (listing.map(|listing| listing.commit), true, Shards::at_hand(path))
            }
            ModelLocation::OnHub(remote, selection) => {
                (Some(remote.listing.commit.clone()), false, Shards::start(*remote, &selection, job)?)
            }
        };
        Ok(PartialDownload { id: id.clone(), commit, is_whole, shards: Mutex::new(shards), watcher })
    }
}

impl PartialDownload {
    /// The model's folder, or its first GGUF file.
    pub fn path(&self) -> PathBuf {
        self.shards.lock().unwrap_or_else(PoisonError::into_inner).path().to_owned()
    }

    pub fn commit(&self) -> Option<String> {
        self.commit.clone()
    }

    /// Whether the cache had all of it.
    pub fn is_whole(&self) -> bool {
        self.is_whole
    }

    /// Brings those of `files` that are this model's into the cache. They have their weights when next opened.
    pub fn fetch(&self, files: &BTreeSet<PathBuf>) -> Result<(), Error> {
        let mut shards = self.shards.lock().unwrap_or_else(PoisonError::into_inner);
        let failure = |cause| Error::Download { name: Path::new(&self.id.to_string()).to_owned(), cause };
        shards.keep(files, &mut (self.watcher)()).map_err(failure)
    }
}
