//! Downloads from the Hugging Face hub, into the cache that its own libraries use.

mod cache;
mod client;
mod error;
mod id;
mod listing;
mod manage;
mod parts;
mod pieces;
mod proxy;
mod ranges;
mod remote;
mod retry;
mod select;
mod settings;
mod shards;
mod transfer;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

pub use error::HubError;
pub use id::ModelId;
pub use manage::Removal;
pub(crate) use parts::{PartialDownload, ProgressFactory};
pub(crate) use select::small_files;
pub(crate) use shards::Shards;

use cache::CachedRepository;
use client::HubClient;
use listing::Listing;
use remote::RemoteCommit;
use retry::{Backoff, SleepFn};
use select::FileSelection;
use settings::HubSettings;

/// Which of a model's files to fetch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Want {
    /// All that it takes to run the model.
    Everything,
    /// The same files, for a caller that has its own tokenizer or needs none, so the model's need not be usable.
    Weights,
    /// Configuration, tokenizer and chat template. A GGUF file holds them itself, and is fetched whole.
    SmallFiles,
}

/// How far a download has come.
#[derive(Clone, Copy, Debug)]
pub struct Progress<'a> {
    /// The file now being fetched.
    pub file: &'a str,
    /// Bytes that have arrived of all the files that were missing, those of an earlier attempt included.
    pub done: u64,
    /// The size of those files together.
    pub total: u64,
}

/// Whether a model is all in the cache, or must be downloaded.
enum ModelLocation {
    /// All are in the cache, and this is what to open.
    Cached(PathBuf),
    /// Some are only on the hub.
    OnHub(Box<RemoteCommit>, FileSelection),
}

/// A check that may refuse a model before its weights are downloaded. It gets a folder without weights, or a GGUF file
/// that has only its header.
type Vetter<'a> = &'a dyn Fn(&Path) -> Result<(), HubError>;

/// A model hub and the local cache of it.
pub struct Hub {
    settings: HubSettings,
    sleep: SleepFn,
}

impl Hub {
    /// The hub and cache that this process's `HF_*` variables name.
    pub fn from_env() -> Result<Self, HubError> {
        Self::from_variables(|name| std::env::var_os(name))
    }

    /// As [`Hub::from_env`], with the variables that `lookup` gives.
    pub fn from_variables(lookup: impl Fn(&str) -> Option<OsString>) -> Result<Self, HubError> {
        Ok(Self { settings: HubSettings::read(lookup)?, sleep: Arc::new(thread::sleep) })
    }

    /// Has `sleep` pass the time before each new attempt, in place of [`thread::sleep`].
    pub fn with_sleep(self, sleep: impl Fn(Duration) + Send + Sync + 'static) -> Self {
        Self { sleep: Arc::new(sleep), ..self }
    }

    /// Returns the model's folder or its (first) GGUF file, after downloading whatever the cache lacks.
    ///
    /// When it lacks nothing, the network is not touched and `progress` is not called.
    pub fn fetch(&self, id: &ModelId, want: Want, progress: &mut dyn FnMut(Progress)) -> Result<PathBuf, HubError> {
        self.fetch_vetted(id, want, None, progress)
    }

    /// The same, but before any weights are downloaded `vet` may refuse the model, given what [`Hub::outline`] gives.
    pub(crate) fn fetch_vetted(
        &self,
        id: &ModelId,
        want: Want,
        vet: Option<Vetter<'_>>,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<PathBuf, HubError> {
        let (remote, selection) = match self.find(id, want)? {
            ModelLocation::Cached(path) => return Ok(path),
            ModelLocation::OnHub(remote, selection) => (remote, selection),
        };
        if let Some(vet) = vet {
            vet_outline(&remote, &selection, vet)?;
        }
        complete(&remote, &selection, progress)
    }

    /// Adds what a model in the cache needs to see images, from the same commit. If it lacks nothing, the network is
    /// not touched.
    pub(crate) fn fetch_vision(&self, id: &ModelId, progress: &mut dyn FnMut(Progress)) -> Result<(), HubError> {
        let repository = CachedRepository::new(&self.settings.cache, id);
        let Some(listing) = repository.listing() else { return Ok(()) };
        let files = select::vision_files(&listing, id);
        let Err(lacking) = check_downloaded(&repository, &listing, &files) else { return Ok(()) };
        if self.settings.offline {
            return Err(HubError::Offline { id: id.to_string(), lacking });
        }
        RemoteCommit { client: Arc::new(self.client(id)?), repository, listing }.download(&files, progress)
    }

    /// The model as the cache has it, or else with weight files that are fetched only when asked for.
    pub(crate) fn shards(&self, id: &ModelId) -> Result<Shards, HubError> {
        match self.find(id, Want::Everything)? {
            ModelLocation::Cached(path) => Ok(Shards::at_hand(path)),
            ModelLocation::OnHub(remote, selection) => Shards::start(*remote, &selection, "converting"),
        }
    }

    /// Enough of a model to plan it: its small files, or the headers of its GGUF files.
    pub(crate) fn outline(&self, id: &ModelId) -> Result<Shards, HubError> {
        match self.find(id, Want::SmallFiles)? {
            ModelLocation::Cached(path) => Ok(Shards::at_hand(path)),
            ModelLocation::OnHub(remote, selection) if selection.is_gguf => {
                Shards::start(*remote, &selection, "planning")
            }
            ModelLocation::OnHub(remote, selection) => complete(&remote, &selection, &mut |_| ()).map(Shards::at_hand),
        }
    }

    /// The size of the files that [`Hub::fetch`] would have to download to run the model.
    pub(crate) fn missing_bytes(&self, id: &ModelId) -> Result<u64, HubError> {
        Ok(match self.find(id, Want::Everything)? {
            ModelLocation::Cached(_) => 0,
            ModelLocation::OnHub(remote, selection) => remote.listing.bytes_of(&remote.missing(&selection.files)),
        })
    }

    /// The tag and the size of each model of a GGUF repository. There are none for an id with a tag, or offline.
    pub(crate) fn quantizations(&self, id: &ModelId) -> Result<Vec<(String, u64)>, HubError> {
        let held = cached(&CachedRepository::new(&self.settings.cache, id), id, Want::SmallFiles);
        if id.tag.is_some() || self.settings.offline || held.as_ref().is_ok_and(|path| path.is_dir()) {
            return Ok(Vec::new());
        }
        match self.client(id)?.list() {
            Err(HubError::Unreachable { .. }) if held.is_ok() => Ok(Vec::new()),
            listing => Ok(select::quantizations(&listing?)),
        }
    }

    fn client(&self, id: &ModelId) -> Result<HubClient, HubError> {
        HubClient::new(&self.settings, id, Backoff::new(Arc::clone(&self.sleep)))
    }

    /// Asks the hub which files make up the model, unless the cache has them all.
    fn find(&self, id: &ModelId, want: Want) -> Result<ModelLocation, HubError> {
        let repository = CachedRepository::new(&self.settings.cache, id);
        let client = match cached(&repository, id, want) {
            Ok(path) => return Ok(ModelLocation::Cached(path)),
            Err(lacking) if self.settings.offline => return Err(HubError::Offline { id: id.to_string(), lacking }),
            Err(_) => Arc::new(self.client(id)?),
        };
        let remote = RemoteCommit { listing: client.list()?, client, repository };
        let selection = FileSelection::new(&remote.listing, id, want, |index| {
            remote.download(&[index.to_owned()], &mut |_| ())?;
            Ok(remote.repository.snapshot(&remote.listing).join(index))
        })?;
        Ok(ModelLocation::OnHub(Box::new(remote), selection))
    }
}

/// The model's path if the cache holds all of it, and otherwise what is wrong, in words.
fn cached(repository: &CachedRepository, id: &ModelId, want: Want) -> Result<PathBuf, String> {
    let listing = repository.listing().ok_or("it has not been downloaded")?;
    let snapshot = repository.snapshot(&listing);
    let selection =
        FileSelection::new(&listing, id, want, |index| Ok(snapshot.join(index))).map_err(|error| error.to_string())?;
    check_downloaded(repository, &listing, &selection.files[..selection.needed])?;
    Ok(selection.path_in(snapshot))
}

fn check_downloaded(repository: &CachedRepository, listing: &Listing, files: &[String]) -> Result<(), String> {
    match files.iter().find(|name| !repository.holds(listing, name)) {
        Some(name) => Err(format!("{name} has not been downloaded")),
        None => Ok(()),
    }
}

/// Fetches the small files or the headers, and has `vet` judge them.
fn vet_outline(remote: &RemoteCommit, selection: &FileSelection, vet: Vetter<'_>) -> Result<(), HubError> {
    let RemoteCommit { repository, listing, .. } = remote;
    if !selection.is_gguf {
        remote.download(&selection.small_files(), &mut |_| ())?;
        return vet(&repository.snapshot(listing));
    }
    // Where files cannot have holes, a copy of full size may not fit beside a download that is under way.
    if selection.files.iter().any(|name| repository.bytes_on_disk(name, &listing.files[name]) > 0) {
        return Ok(());
    }
    repository.check_room(listing, &selection.files)?;
    let scratch = shards::header_only_copy(remote, selection, "checking")?;
    vet(&selection.path_in(scratch.folder.clone()))
}

/// Downloads the rest of a model, makes its commit the one in use, and returns what to open.
fn complete(
    remote: &RemoteCommit,
    selection: &FileSelection,
    progress: &mut dyn FnMut(Progress),
) -> Result<PathBuf, HubError> {
    remote.download(&selection.files, progress)?;
    remote.repository.publish(&remote.listing)?;
    Ok(selection.path_in(remote.repository.snapshot(&remote.listing)))
}
