//! Notices that a mapped file no longer has the bytes that it was opened with.

use std::{
    fs::{self, File, Metadata},
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

#[cfg(unix)]
use super::faults::FaultGuard;
use super::{Extent, MappedFile};

/// The error for a model's file that was written to, or lost, while it was in use.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}: the file {what} while the model was in use; load the model again", path.display())]
pub struct FileChanged {
    /// The file.
    pub path: PathBuf,
    /// What happened to it.
    pub what: &'static str,
}

/// A file's size and modification time. A write updates them before the bytes.
#[derive(Debug, PartialEq)]
struct FileStamp {
    bytes: u64,
    modified: Option<SystemTime>,
}

impl From<Metadata> for FileStamp {
    fn from(metadata: Metadata) -> FileStamp {
        FileStamp { bytes: metadata.len(), modified: metadata.modified().ok() }
    }
}

/// The file behind a mapping, held open to notice changes. Its name may be deleted or reused, which does no harm.
#[derive(Debug)]
pub(super) struct WatchedFile {
    file: File,
    stamp: FileStamp,
    /// Windows refuses to cut a mapped file short.
    #[cfg(unix)]
    faults: FaultGuard,
}

impl WatchedFile {
    /// # Safety
    /// `mapping` must be all of a read-only mapping of `file`, which outlives the result.
    pub unsafe fn new(file: File, mapping: &[u8]) -> io::Result<WatchedFile> {
        Ok(WatchedFile {
            stamp: FileStamp { bytes: mapping.len() as u64, ..file.metadata()?.into() },
            file,
            #[cfg(unix)]
            // SAFETY: the caller vouches for the mapping.
            faults: unsafe { FaultGuard::new(mapping) },
        })
    }

    fn change(&self) -> Option<&'static str> {
        const LOST: &str = "became unreadable";
        match self.file.metadata().map(FileStamp::from) {
            Err(_) => Some(LOST),
            Ok(now) if now.bytes < self.stamp.bytes => Some("was cut short or written over"),
            Ok(now) if now != self.stamp => Some("was written over"),
            #[cfg(unix)]
            Ok(_) if self.faults.has_faulted() => Some(LOST),
            Ok(_) => None,
        }
    }

    fn replacement(&self, path: &Path) -> Option<&'static str> {
        let is_there = fs::metadata(path).is_ok_and(|now| self.stamp == now.into());
        (!is_there).then_some("was replaced")
    }
}

/// The files on disk that weights are read from.
#[derive(Clone, Debug, Default)]
pub struct WeightFiles(Vec<Arc<MappedFile>>);

impl WeightFiles {
    /// The files that hold these matrices and their scales, each once.
    pub fn of<'a>(extents: impl IntoIterator<Item = &'a Extent>) -> WeightFiles {
        let holders = |extent: &'a Extent| extent.scales.iter().map(|(file, _)| file).chain([&extent.file]);
        let mut files = Vec::from_iter(extents.into_iter().flat_map(holders).filter(|file| file.is_on_disk()));
        files.sort_by_key(|file| Arc::as_ptr(file));
        files.dedup_by_key(|file| Arc::as_ptr(file));
        WeightFiles(files.into_iter().cloned().collect())
    }

    /// Fails if one has changed since it was opened. Call it after reading, before the result is used.
    ///
    /// It takes one system call for each file, and allocates nothing unless it fails.
    pub fn check(&self) -> Result<(), FileChanged> {
        self.find_change(|watched, _| watched.change())
    }

    /// Fails unless each path still leads to its file. Call it after opening them again by name.
    pub fn check_paths(&self) -> Result<(), FileChanged> {
        self.find_change(WatchedFile::replacement)
    }

    fn find_change(&self, change: impl Fn(&WatchedFile, &Path) -> Option<&'static str>) -> Result<(), FileChanged> {
        for file in &self.0 {
            if let Some(what) = file.watched.as_ref().and_then(|watched| change(watched, &file.path)) {
                return Err(FileChanged { path: file.path.clone(), what });
            }
        }
        Ok(())
    }
}
