//! A model whose weight files come and go, so that it never has to be on disk whole.
//!
//! It lies in a scratch folder of the cache. There a weight file that is not held has its header, and then a hole.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use super::cache::{Scratch, create_parent};
use super::select::{Selection, is_weights};
use super::source::Source;
use super::{HubError, Progress, transfer};
use crate::checkpoint::gguf::lacks_header;

const MOST_HEAD_BYTES: u64 = crate::checkpoint::limits::MAX_HEADER_BYTES as u64;
const GGUF_PIECE_BYTES: u64 = 1 << 20;

pub(crate) struct Shards<'a> {
    path: PathBuf,
    /// None if every file is there.
    remote: Option<Remote<'a>>,
}

struct Remote<'a> {
    source: Source<'a>,
    scratch: Scratch,
    /// The weight files that are a header and a hole, and those that are whole.
    hollow: BTreeSet<String>,
    held: BTreeSet<String>,
}

impl<'a> Shards<'a> {
    /// A model that is all on disk.
    pub fn at_hand(path: PathBuf) -> Self {
        Shards { path, remote: None }
    }

    /// Fetches the small files, and the header of each of the others.
    pub(super) fn start(source: Source<'a>, selection: &Selection, job: &str) -> Result<Self, HubError> {
        let (weights, small): (Vec<_>, Vec<_>) = selection.files.iter().cloned().partition(|name| is_weights(name));
        source.download(&small, &mut |_| ())?;
        let (snapshot, scratch) = (source.repository.snapshot(&source.listing), source.repository.scratch(job)?);
        let (hollow, held) = (weights.into_iter().collect(), BTreeSet::new());
        let remote = Remote { source, scratch, hollow, held };
        for name in &selection.files {
            let path = remote.scratch.folder.join(name);
            create_parent(&path)?;
            if is_weights(name) {
                remote.fetch_head(name, &path)?;
            } else {
                fs::copy(snapshot.join(name), &path).map_err(HubError::at(&path))?;
            }
        }
        Ok(Shards { path: selection.path_in(remote.scratch.folder.clone()), remote: Some(remote) })
    }

    /// The model's folder, or its first GGUF file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether the weights in `file` can be read.
    pub fn has(&self, file: &Path) -> bool {
        self.remote.as_ref().is_none_or(|remote| remote.name_of(file).is_none_or(|name| !remote.hollow.contains(&name)))
    }

    /// Makes exactly these weight files whole. The others go first, and nothing may have them mapped.
    pub fn hold(&mut self, files: &BTreeSet<PathBuf>, progress: &mut dyn FnMut(Progress)) -> Result<(), HubError> {
        let Some(remote) = &mut self.remote else { return Ok(()) };
        let names: BTreeSet<String> = files.iter().filter_map(|file| remote.name_of(file)).collect();
        for name in &remote.held - &names {
            let path = remote.scratch.folder.join(&name);
            fs::rename(head_of(&path), &path).map_err(HubError::at(&path))?;
            remote.held.remove(&name);
            remote.hollow.insert(name);
        }
        for name in &remote.hollow & &names {
            remote.fetch_whole(&name, progress)?;
            remote.hollow.remove(&name);
            remote.held.insert(name);
        }
        Ok(())
    }
}

/// Where a file's hollow form waits while it is held.
fn head_of(path: &Path) -> PathBuf {
    path.with_added_extension("head")
}

impl Remote<'_> {
    fn name_of(&self, file: &Path) -> Option<String> {
        Some(file.strip_prefix(&self.scratch.folder).ok()?.to_str()?.replace('\\', "/"))
    }

    fn fetch_head(&self, name: &str, path: &Path) -> Result<(), HubError> {
        let Source { client, listing, .. } = &self.source;
        let size = listing.files[name].size;
        let mut body = client.open(&listing.commit, name, 0)?.0.into_reader().take(size);
        let mut head = Vec::new();
        let mut read = || -> io::Result<()> {
            (&mut body).take(8).read_to_end(&mut head)?;
            if name.ends_with(".gguf") {
                while lacks_header(&head) && body.limit() > 0 && (head.len() as u64) < MOST_HEAD_BYTES {
                    if (&mut body).take(GGUF_PIECE_BYTES).read_to_end(&mut head)? == 0 {
                        return Err(io::ErrorKind::UnexpectedEof.into());
                    }
                }
                return Ok(());
            }
            // A safetensors file starts with the length of its header.
            let stated = head.first_chunk().map(|bytes| u64::from_le_bytes(*bytes));
            let rest = stated.unwrap_or(u64::MAX).min(MOST_HEAD_BYTES).min(body.limit());
            let count = (&mut body).take(rest).read_to_end(&mut head)?;
            if count as u64 == rest { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
        };
        read().map_err(|cause| HubError::bad_answer(name, format_args!("its header broke off ({cause})")))?;
        let write = |mut file: File| file.write_all(&head).and_then(|()| file.set_len(size));
        File::create(path).and_then(write).map_err(HubError::at(path))
    }

    /// A file that the cache had stays there.
    fn fetch_whole(&self, name: &str, progress: &mut dyn FnMut(Progress)) -> Result<(), HubError> {
        let Source { repository, listing, .. } = &self.source;
        let (entry, path) = (&listing.files[name], self.scratch.folder.join(name));
        let _lock = repository.lock(entry)?;
        let was_cached = repository.has_blob(name, entry);
        if !was_cached {
            repository.check_room(listing, &[name.to_owned()])?;
            let mut report = |done| progress(Progress { file: name, done, total: entry.size });
            transfer::fetch_blob(&self.source, name, &mut report)?;
        }
        let blob = repository.blob(entry);
        let bring = |()| if was_cached { fs::hard_link(&blob, &path) } else { fs::rename(&blob, &path) };
        fs::rename(&path, head_of(&path)).and_then(bring).map_err(HubError::at(&path))
    }
}
