//! Downloads a model's shards a few at a time, so that it never has to be on disk whole.
//!
//! The model lies in a scratch folder of the cache. A shard that is absent is a sparse file with only its header.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use super::cache::{ScratchFolder, create_parent, link_blob};
use super::ranges::RangeReader;
use super::remote::RemoteCommit;
use super::select::{FileSelection, is_weights};
use super::{HubError, Progress, transfer};
use crate::checkpoint::gguf::lacks_header;

const MOST_HEADER_BYTES: u64 = crate::checkpoint::limits::MAX_HEADER_BYTES as u64;
/// A GGUF header does not state its length, so it is parsed again after each such step.
const GGUF_STEP_BYTES: usize = 1 << 20;

/// A model's weight files, of which some may have only their headers so far.
pub(crate) struct Shards {
    path: PathBuf,
    /// None if every file is there.
    remote: Option<RemoteShards>,
}

/// Where absent shards come from, and which they are.
struct RemoteShards {
    commit: RemoteCommit,
    scratch: ScratchFolder,
    /// The shards that have only their header.
    header_only: BTreeSet<String>,
    /// Those that [`Shards::hold`] has downloaded.
    held: BTreeSet<String>,
}

impl Shards {
    /// A model that is all on disk.
    pub fn at_hand(path: PathBuf) -> Self {
        Shards { path, remote: None }
    }

    /// Fetches the small files, and the header of each of the others.
    pub(super) fn start(commit: RemoteCommit, selection: &FileSelection, job: &str) -> Result<Self, HubError> {
        let scratch = header_only_copy(&commit, selection, job)?;
        let header_only = selection.files.iter().filter(|name| is_weights(name)).cloned().collect();
        let path = selection.path_in(scratch.folder.clone());
        Ok(Shards { path, remote: Some(RemoteShards { commit, scratch, header_only, held: BTreeSet::new() }) })
    }

    /// The model's folder, or its first GGUF file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether the weights in `file` can be read.
    pub fn has(&self, file: &Path) -> bool {
        let Some(remote) = &self.remote else { return true };
        remote.name_of(file).is_none_or(|name| !remote.header_only.contains(&name))
    }

    /// Downloads these shards, after deleting those of the last call that are not among them. Nothing may map those.
    pub fn hold(&mut self, files: &BTreeSet<PathBuf>, progress: &mut dyn FnMut(Progress)) -> Result<(), HubError> {
        let Some(remote) = &mut self.remote else { return Ok(()) };
        let names: BTreeSet<String> = files.iter().filter_map(|file| remote.name_of(file)).collect();
        for name in &remote.held - &names {
            let path = remote.scratch.folder.join(&name);
            fs::rename(stashed_header(&path), &path).map_err(HubError::at(&path))?;
            remote.held.remove(&name);
            remote.header_only.insert(name);
        }
        for name in &remote.header_only & &names {
            remote.fetch_whole(&name, progress)?;
            remote.header_only.remove(&name);
            remote.held.insert(name);
        }
        Ok(())
    }

    /// Downloads these shards into the cache, where they stay, and links them here.
    pub fn keep(&mut self, files: &BTreeSet<PathBuf>, progress: &mut dyn FnMut(Progress)) -> Result<(), HubError> {
        let Some(remote) = &mut self.remote else { return Ok(()) };
        let names = files.iter().filter_map(|file| remote.name_of(file));
        let names: Vec<String> = names.filter(|name| remote.header_only.contains(name)).collect();
        let RemoteCommit { repository, listing, .. } = &remote.commit;
        remote.commit.download(&names, progress)?;
        repository.publish(listing)?;
        for name in names {
            let (path, whole) = (remote.scratch.folder.join(&name), repository.snapshot(listing).join(&name));
            let blob = fs::canonicalize(&whole).map_err(HubError::at(&whole))?;
            fs::remove_file(&path).and_then(|()| link_blob(&blob, &blob, &path)).map_err(HubError::at(&path))?;
            remote.header_only.remove(&name);
        }
        Ok(())
    }
}

/// A scratch folder with the model's small files, and the header of each of the others.
pub(super) fn header_only_copy(
    remote: &RemoteCommit,
    selection: &FileSelection,
    job: &str,
) -> Result<ScratchFolder, HubError> {
    remote.download(&selection.small_files(), &mut |_| ())?;
    let (snapshot, scratch) = (remote.repository.snapshot(&remote.listing), remote.repository.scratch(job)?);
    for name in &selection.files {
        let path = scratch.folder.join(name);
        create_parent(&path)?;
        let written = if is_weights(name) {
            let (head, size) = (fetch_header(remote, name)?, remote.listing.files[name].size);
            File::create(&path).and_then(|mut file| {
                file.write_all(&head).and_then(|()| offload_backends::extend_sparsely(&file, size))
            })
        } else {
            fs::copy(snapshot.join(name), &path).map(drop)
        };
        written.map_err(HubError::at(&path))?;
    }
    Ok(scratch)
}

/// The start of a weight file, up to the end of its header or a little further.
fn fetch_header(remote: &RemoteCommit, name: &str) -> Result<Vec<u8>, HubError> {
    let file = remote.remote_file(name);
    let mut reader = RangeReader::new(&file, 0..file.size.min(MOST_HEADER_BYTES));
    let (mut head, mut wanted) = (Vec::new(), size_of::<u64>());
    while let Some(chunk) = reader.read_with_retries()? {
        head.extend(chunk);
        if head.len() >= wanted {
            wanted = head_bytes(name, &head);
        }
        if head.len() >= wanted {
            break;
        }
    }
    head.truncate(wanted);
    Ok(head)
}

/// How much of a weight file to have before looking again, given its `start`.
fn head_bytes(name: &str, start: &[u8]) -> usize {
    if name.ends_with(".gguf") {
        return start.len() + if lacks_header(start) { GGUF_STEP_BYTES } else { 0 };
    }
    // A safetensors file starts with the length of its header.
    let stated = start.first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes));
    size_of::<u64>() + stated.min(MOST_HEADER_BYTES) as usize
}

/// Where a shard's header-only file is kept while the whole one has its name.
fn stashed_header(path: &Path) -> PathBuf {
    path.with_added_extension("head")
}

impl RemoteShards {
    fn name_of(&self, file: &Path) -> Option<String> {
        Some(file.strip_prefix(&self.scratch.folder).ok()?.to_str()?.replace('\\', "/"))
    }

    /// Puts the whole shard in place of its header-only file. It stays in the cache only if it was there before.
    fn fetch_whole(&self, name: &str, progress: &mut dyn FnMut(Progress)) -> Result<(), HubError> {
        let RemoteCommit { repository, listing, .. } = &self.commit;
        let (entry, path) = (&listing.files[name], self.scratch.folder.join(name));
        let _lock = repository.lock(entry)?;
        let was_cached = repository.has_blob(name, entry);
        if !was_cached {
            repository.check_room(listing, &[name.to_owned()])?;
            let mut report = |done| progress(Progress { file: name, done, total: entry.size });
            transfer::fetch_blob(&self.commit, name, &mut report)?;
        }
        let blob = repository.blob(entry);
        let bring = |()| if was_cached { fs::hard_link(&blob, &path) } else { fs::rename(&blob, &path) };
        fs::rename(&path, stashed_header(&path)).and_then(bring).map_err(HubError::at(&path))
    }
}
