//! Downloads files of one commit into the cache.

use std::sync::Arc;

use super::cache::CachedRepository;
use super::client::HubClient;
use super::listing::Listing;
use super::ranges::RemoteFile;
use super::{HubError, Progress, transfer};

/// A commit on the hub: its list of files, the client that fetches them, and the cache that they go to.
pub(super) struct RemoteCommit {
    pub client: Arc<HubClient>,
    pub repository: CachedRepository,
    pub listing: Listing,
}

impl RemoteCommit {
    /// The listed file `name`, to be read from the hub.
    pub fn remote_file(&self, name: &str) -> Arc<RemoteFile> {
        Arc::new(RemoteFile::new(&self.client, &self.listing.commit, name, self.listing.files[name].size))
    }

    /// Those of the listed files `names` that the cache lacks.
    pub fn missing(&self, names: &[String]) -> Vec<String> {
        names.iter().filter(|name| !self.repository.holds(&self.listing, name)).cloned().collect()
    }

    /// Brings the listed files `names` into the commit's snapshot.
    pub fn download(&self, names: &[String], progress: &mut dyn FnMut(Progress)) -> Result<(), HubError> {
        let (RemoteCommit { repository, listing, .. }, missing) = (self, self.missing(names));
        repository.check_room(listing, &missing)?;
        let (mut finished, total) = (0, listing.bytes_of(&missing));
        for file in &missing {
            let entry = &listing.files[file];
            let mut report = |done| progress(Progress { file, done: finished + done, total });
            report(repository.bytes_on_disk(file, entry));
            let _lock = repository.lock(entry)?;
            // Whoever held the lock may have fetched this very file.
            if !repository.has_blob(file, entry) {
                transfer::fetch_blob(self, file, &mut report)?;
            }
            repository.link(listing, file)?;
            report(entry.size);
            finished += entry.size;
        }
        Ok(())
    }
}
