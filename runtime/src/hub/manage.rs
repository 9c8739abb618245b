//! Lists and deletes the models in the hub's cache.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use super::{
    CachedRepository, Hub, HubError, ModelId, Want, cached,
    listing::Listing,
    select::{self, FileSelection},
};
use crate::{Draft, checkpoint::gguf::GgufName, local::LocalModel};

/// The bytes that [`Hub::remove`] freed, and those that it had to leave.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Removal {
    /// What was deleted.
    pub freed_bytes: u64,
    /// What stays of the model, since another revision or model uses the same files.
    pub spared_bytes: u64,
}

/// Every file in and below a folder. Links are not followed.
fn files_below(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let of_entry = |entry: fs::DirEntry| match entry.file_type() {
        Ok(kind) if kind.is_dir() => files_below(&entry.path()),
        _ => vec![entry.path()],
    };
    entries.flat_map(of_entry).collect()
}

/// Deletes a file or a link, and returns its own size.
fn delete(path: &Path) -> Result<u64, HubError> {
    let Ok(metadata) = path.symlink_metadata() else { return Ok(0) };
    fs::remove_file(path).map_err(HubError::at(path))?;
    Ok(if metadata.is_file() { metadata.len() } else { 0 })
}

impl CachedRepository {
    /// What is on disk of a listed file, whole or not.
    fn held_bytes(&self, listing: &Listing, name: &str) -> u64 {
        let linked = fs::metadata(self.snapshot(listing).join(name)).ok().map(|metadata| metadata.len());
        // A whole file without a link here is another revision's.
        let entry = listing.files.get(name).filter(|entry| !entry.checksum().is_empty() && !self.blob(entry).exists());
        linked.or(entry.map(|entry| self.bytes_on_disk(name, entry))).unwrap_or(0)
    }

    /// The models of the commit in use of which any weights are here, each with its files.
    fn models(&self, id: &ModelId, listing: &Listing) -> Vec<(ModelId, Vec<String>)> {
        let others = listing.files.keys().filter(|name| GgufName::parse(name).is_none());
        let mut models = vec![(ModelId { tag: None, ..id.clone() }, others.cloned().collect::<Vec<_>>())];
        let ggufs = GgufName::models(listing.files.keys());
        for gguf in &ggufs {
            models.push((ModelId { tag: Some(select::shortest_tag(&ggufs, gguf)), ..id.clone() }, gguf.files()));
        }
        let is_weights = |name: &&String| name.ends_with(".gguf") || name.ends_with(".safetensors");
        models.retain(|(_, files)| files.iter().filter(is_weights).any(|name| self.held_bytes(listing, name) > 0));
        models
    }

    /// Takes these files out of the commit in use. Each one's content goes too, unless another link leads to it.
    fn remove_files(&self, listing: &Listing, names: &[String]) -> Result<Removal, HubError> {
        let (mut removal, blobs) = (Removal::default(), files_below(&self.folder().join("blobs")));
        let is_same = |a: &Path, b: &Path| same_file::is_same_file(a, b).unwrap_or(false);
        let mut contents = BTreeSet::new();
        for name in names {
            let (link, entry) = (self.snapshot(listing).join(name), listing.files.get(name));
            let entry = entry.filter(|entry| !entry.checksum().is_empty());
            // A download of the same file ends first.
            let _lock = entry.map(|entry| self.lock(entry)).transpose()?;
            let listed = entry.map(|entry| self.blob(entry));
            let blob = blobs.iter().find(|blob| is_same(blob, &link)).cloned();
            let link_bytes = delete(&link)?;
            if blob.is_none() {
                removal.freed_bytes += link_bytes;
            }
            if let Some(listed) = &listed {
                removal.freed_bytes += delete(&Draft::path_for(listed))?;
            }
            contents.extend(blob.or(listed));
        }
        let links = files_below(&self.folder().join("snapshots"));
        for blob in contents {
            if links.iter().any(|link| is_same(link, &blob)) {
                removal.spared_bytes += fs::metadata(&blob).map_or(0, |metadata| metadata.len());
            } else {
                removal.freed_bytes += delete(&blob)?;
            }
        }
        Ok(removal)
    }

    fn remove_all(&self) -> Result<Removal, HubError> {
        let freed_bytes = files_below(self.folder()).iter().map(|file| delete(file)).sum::<Result<_, _>>()?;
        fs::remove_dir_all(self.folder()).map_err(HubError::at(self.folder()))?;
        Ok(Removal { freed_bytes, spared_bytes: 0 })
    }
}

impl Hub {
    /// The models in the cache, whole or not, in order of name. The network is not touched.
    pub fn downloads(&self) -> Vec<LocalModel> {
        let folders = fs::read_dir(&self.settings.cache).into_iter().flatten().flatten();
        let id_of = |folder: fs::DirEntry| {
            folder.file_name().to_str()?.strip_prefix("models--")?.replacen("--", "/", 1).parse().ok()
        };
        let mut models = Vec::new();
        for id in folders.filter_map(id_of) {
            let repository = CachedRepository::new(&self.settings.cache, &id);
            let Some(listing) = repository.listing() else { continue };
            for (id, files) in repository.models(&id, &listing) {
                let bytes = files.iter().map(|name| repository.held_bytes(&listing, name)).sum();
                let whole = cached(&repository, &id, Want::Everything).ok();
                let (is_whole, path) = (whole.is_some(), whole.unwrap_or_else(|| repository.snapshot(&listing)));
                models.push(LocalModel { name: id.to_string(), path, bytes, is_whole });
            }
        }
        models.sort_by(|a, b| a.name.cmp(&b.name));
        models
    }

    /// Whether the cache has all that it takes to run a model.
    pub(crate) fn has(&self, id: &ModelId) -> bool {
        cached(&CachedRepository::new(&self.settings.cache, id), id, Want::Everything).is_ok()
    }

    /// Deletes a model from the commit in use. Without a tag, that must be its repository's only model here.
    pub fn remove(&self, id: &ModelId) -> Result<Removal, HubError> {
        let (repository, absent) =
            (CachedRepository::new(&self.settings.cache, id), || HubError::NotCached(id.to_string()));
        let listing = repository.listing().ok_or_else(absent)?;
        let mut held = repository.models(id, &listing);
        let index = match (&id.tag, &held[..]) {
            (None, [_]) | (None, [(ModelId { tag: None, .. }, _), ..]) => 0,
            (None, []) => return Err(absent()),
            (None, _) => {
                return Err(HubError::ChooseTag {
                    id: id.to_string(),
                    tags: held.into_iter().flat_map(|(id, _)| id.tag).collect(),
                });
            }
            (Some(_), _) => {
                let selection =
                    FileSelection::new(&listing, id, Want::Weights, |_| Err(absent())).map_err(|_| absent())?;
                held.iter().position(|(_, files)| files[0] == selection.files[0]).ok_or_else(absent)?
            }
        };
        let (_, files) = held.remove(index);
        // Heads and other companions go with the last model.
        let files = if held.is_empty() { listing.files.keys().cloned().collect() } else { files };
        let mut removal = repository.remove_files(&listing, &files)?;
        if held.is_empty() && files_below(&repository.folder().join("snapshots")).is_empty() {
            removal.freed_bytes += repository.remove_all()?.freed_bytes;
        }
        Ok(removal)
    }

    /// Deletes a repository with all its models, revisions and unfinished downloads.
    pub fn remove_repository(&self, id: &ModelId) -> Result<Removal, HubError> {
        let repository = CachedRepository::new(&self.settings.cache, id);
        if repository.folder().is_dir() { repository.remove_all() } else { Err(HubError::NotCached(id.to_string())) }
    }
}
