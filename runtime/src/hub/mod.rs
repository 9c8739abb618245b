//! Downloads from the Hugging Face hub, into the cache that its own libraries use.

mod cache;
mod client;
mod error;
mod id;
mod listing;
mod select;
mod settings;
mod shards;
mod transfer;

use std::ffi::OsString;
use std::path::PathBuf;

pub use error::HubError;
pub use id::ModelId;
pub(crate) use select::SMALL_FILES;
pub(crate) use shards::Shards;

use cache::Repository;
use client::Client;
use listing::{Entry, Listing};
use select::Selection;
use settings::Settings;

/// Which of a model's files to fetch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Want {
    /// All that it takes to run the model.
    Everything,
    /// Configuration, tokenizer and chat template. A GGUF file holds them itself, and is fetched whole.
    SmallFiles,
}

/// How far a download has come.
#[derive(Clone, Copy, Debug)]
pub struct Progress<'a> {
    /// The file now being fetched.
    pub file: &'a str,
    /// Bytes on disk of all the files that were missing, those of an earlier attempt included.
    pub done: u64,
    /// The size of those files together.
    pub total: u64,
}

/// A model hub and the local cache of it.
pub struct Hub {
    settings: Settings,
}

impl Hub {
    /// The hub and cache that this process's `HF_*` variables name.
    pub fn from_env() -> Result<Self, HubError> {
        Self::from_variables(|name| std::env::var_os(name))
    }

    /// As [`Hub::from_env`], with the variables that `lookup` gives.
    pub fn from_variables(lookup: impl Fn(&str) -> Option<OsString>) -> Result<Self, HubError> {
        Ok(Self { settings: Settings::read(lookup)? })
    }

    /// Returns the model's folder or its (first) GGUF file, after downloading whatever the cache lacks.
    ///
    /// When it lacks nothing, the network is not touched and `progress` is not called.
    pub fn fetch(&self, id: &ModelId, want: Want, progress: &mut dyn FnMut(Progress)) -> Result<PathBuf, HubError> {
        let repository = Repository::new(&self.settings.cache, id);
        let (client, listing, selection) = match cached(&repository, id, want) {
            Ok(path) => return Ok(path),
            Err(lacking) => self.select(&repository, id, want, lacking)?,
        };
        download(&client, &repository, &listing, &selection.files, progress)?;
        repository.publish(&listing)?;
        Ok(selection.path_in(repository.snapshot(&listing)))
    }

    /// The model as the cache has it, or else with weight files that are fetched only when asked for.
    pub(crate) fn shards<'a>(&'a self, id: &'a ModelId) -> Result<Shards<'a>, HubError> {
        let repository = Repository::new(&self.settings.cache, id);
        let (client, listing, selection) = match cached(&repository, id, Want::Everything) {
            Ok(path) => return Ok(Shards::at_hand(path)),
            Err(lacking) => self.select(&repository, id, Want::Everything, lacking)?,
        };
        Shards::start(client, repository, listing, &selection, "converting")
    }

    /// Enough of a model to plan it: its small files, or the headers of its GGUF files.
    pub(crate) fn outline<'a>(&'a self, id: &'a ModelId) -> Result<Shards<'a>, HubError> {
        let repository = Repository::new(&self.settings.cache, id);
        let (client, listing, selection) = match cached(&repository, id, Want::SmallFiles) {
            Ok(path) => return Ok(Shards::at_hand(path)),
            Err(lacking) => self.select(&repository, id, Want::SmallFiles, lacking)?,
        };
        if selection.is_gguf {
            return Shards::start(client, repository, listing, &selection, "planning");
        }
        download(&client, &repository, &listing, &selection.files, &mut |_| ())?;
        repository.publish(&listing)?;
        Ok(Shards::at_hand(repository.snapshot(&listing)))
    }

    /// The size of the files that [`Hub::fetch`] would have to download to run the model.
    pub(crate) fn missing_bytes(&self, id: &ModelId) -> Result<u64, HubError> {
        let repository = Repository::new(&self.settings.cache, id);
        let Err(lacking) = cached(&repository, id, Want::Everything) else { return Ok(0) };
        let (_, listing, mut selection) = self.select(&repository, id, Want::Everything, lacking)?;
        selection.files.retain(|name| !repository.holds(&listing, name));
        Ok(listing.bytes_of(&selection.files))
    }

    /// The tag and the size of each model of a GGUF repository. There are none for an id with a tag, or offline.
    pub(crate) fn quantizations(&self, id: &ModelId) -> Result<Vec<(String, u64)>, HubError> {
        let held = cached(&Repository::new(&self.settings.cache, id), id, Want::SmallFiles);
        if id.tag.is_some() || self.settings.offline || held.as_ref().is_ok_and(|path| path.is_dir()) {
            return Ok(Vec::new());
        }
        match Client::new(&self.settings, id)?.list() {
            Err(HubError::Unreachable { .. }) if held.is_ok() => Ok(Vec::new()),
            listing => Ok(select::quantizations(&listing?)),
        }
    }

    /// Asks the hub which files make up a model that the cache is `lacking` some of.
    fn select<'a>(
        &'a self,
        repository: &Repository,
        id: &'a ModelId,
        want: Want,
        lacking: String,
    ) -> Result<(Client<'a>, Listing, Selection), HubError> {
        if self.settings.offline {
            return Err(HubError::Offline { id: id.to_string(), lacking });
        }
        let client = Client::new(&self.settings, id)?;
        let listing = client.list()?;
        let selection = Selection::new(&listing, id, want, |index| {
            download(&client, repository, &listing, &[index.to_owned()], &mut |_| ())?;
            Ok(repository.snapshot(&listing).join(index))
        })?;
        Ok((client, listing, selection))
    }
}

/// The model's path if the cache holds all of it, and otherwise what is wrong, in words.
fn cached(repository: &Repository, id: &ModelId, want: Want) -> Result<PathBuf, String> {
    let listing = repository.listing().ok_or("it has not been downloaded")?;
    let snapshot = repository.snapshot(&listing);
    let selection =
        Selection::new(&listing, id, want, |index| Ok(snapshot.join(index))).map_err(|error| error.to_string())?;
    match selection.files.iter().find(|name| !repository.holds(&listing, name)) {
        Some(name) => Err(format!("{name} has not been downloaded")),
        None => Ok(selection.path_in(snapshot)),
    }
}

fn download(
    client: &Client,
    repository: &Repository,
    listing: &Listing,
    names: &[String],
    progress: &mut dyn FnMut(Progress),
) -> Result<(), HubError> {
    let missing: Vec<(&String, &Entry)> =
        names.iter().filter(|name| !repository.holds(listing, name)).map(|name| (name, &listing.files[name])).collect();
    let total = missing.iter().map(|(_, entry)| entry.size).fold(0, u64::saturating_add);
    repository.check_room(missing.iter().map(|&(name, entry)| (name.as_str(), entry)))?;

    let mut finished = 0;
    for (file, entry) in missing {
        let mut report = |done| progress(Progress { file, done: finished + done, total });
        report(repository.bytes_on_disk(file, entry));
        let _lock = repository.lock(entry)?;
        // Whoever held the lock may have fetched this very file.
        if !repository.has_blob(file, entry) {
            transfer::fetch_blob(client, repository, &listing.commit, file, entry, &mut report)?;
        }
        repository.link(listing, file)?;
        report(entry.size);
        finished += entry.size;
    }
    Ok(())
}
