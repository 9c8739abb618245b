//! One repository's folder in the Hugging Face cache.
//!
//! `blobs/CHECKSUM` holds content, `snapshots/COMMIT/PATH` links to it, `trees/COMMIT.json` lists a commit's files
//! and `refs/main` names the commit in use.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::listing::{ListedFile, Listing, is_checksum};
use super::select::{CONFIG, is_weights};
use super::{HubError, ModelId};
use crate::Draft;
use crate::files::TemporaryPath;
use crate::text::TOKENIZER_FILES;

const TREE_FORMAT: u32 = 1;

/// The content of `trees/COMMIT.json`.
#[derive(Deserialize, Serialize)]
struct TreeFile<Files> {
    format_version: u32,
    files: Files,
}

/// A locked temporary folder in the cache. It is deleted before the lock is released.
pub(super) struct ScratchFolder {
    pub folder: PathBuf,
    _name: TemporaryPath,
    _lock: File,
}

/// The paths of one repository in the cache.
pub(super) struct CachedRepository {
    folder: PathBuf,
    locks: PathBuf,
}

impl CachedRepository {
    pub fn new(cache: &Path, id: &ModelId) -> Self {
        let name = format!("models--{}", id.repository.replace('/', "--"));
        Self { folder: cache.join(&name), locks: cache.join(".locks").join(name) }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The files of the commit in use, whether or not they have been downloaded.
    pub fn listing(&self) -> Option<Listing> {
        let commit = fs::read_to_string(self.folder.join("refs/main")).ok()?.trim().to_owned();
        if !is_checksum(&commit) {
            return None;
        }
        let files = self.read_tree(&commit).unwrap_or_else(|| self.infer_tree(&commit));
        Some(Listing::new(commit, files))
    }

    fn tree_path(&self, commit: &str) -> PathBuf {
        self.folder.join("trees").join(commit).with_extension("json")
    }

    fn read_tree(&self, commit: &str) -> Option<BTreeMap<String, ListedFile>> {
        let tree: TreeFile<_> = serde_json::from_slice(&fs::read(self.tree_path(commit)).ok()?).ok()?;
        (tree.format_version == TREE_FORMAT).then_some(tree.files)
    }

    /// Other programs fetch single files and leave no list. Then a commit is taken to have the files that are there,
    /// and those that every model's folder has.
    fn infer_tree(&self, commit: &str) -> BTreeMap<String, ListedFile> {
        let mut files = BTreeMap::new();
        let mut folders = vec![(self.folder.join("snapshots").join(commit), String::new())];
        while let Some((folder, prefix)) = folders.pop() {
            for item in fs::read_dir(folder).into_iter().flatten().flatten() {
                let name = format!("{prefix}{}", item.file_name().to_string_lossy());
                if item.file_type().is_ok_and(|kind| kind.is_dir()) {
                    folders.push((item.path(), name + "/"));
                } else if let Some(size) = file_size(&item.path()) {
                    files.insert(name, ListedFile { size, ..ListedFile::default() });
                }
            }
        }
        let tokenizer = TOKENIZER_FILES.into_iter().find(|&name| files.contains_key(name));
        for name in [CONFIG, tokenizer.unwrap_or(TOKENIZER_FILES[0]), "tokenizer_config.json"] {
            files.entry(name.to_owned()).or_default();
        }
        files
    }

    pub fn snapshot(&self, listing: &Listing) -> PathBuf {
        self.folder.join("snapshots").join(&listing.commit)
    }

    /// Whether the snapshot has the listed file `name`.
    pub fn holds(&self, listing: &Listing, name: &str) -> bool {
        is_whole(&self.snapshot(listing).join(name), name, &listing.files[name])
    }

    pub fn blob(&self, entry: &ListedFile) -> PathBuf {
        self.folder.join("blobs").join(entry.checksum())
    }

    pub fn has_blob(&self, name: &str, entry: &ListedFile) -> bool {
        is_whole(&self.blob(entry), name, entry)
    }

    pub fn bytes_on_disk(&self, name: &str, entry: &ListedFile) -> u64 {
        if self.has_blob(name, entry) {
            entry.size
        } else {
            file_size(&Draft::path_for(&self.blob(entry))).unwrap_or(0).min(entry.size)
        }
    }

    /// Makes the folder for blobs, and checks that its disk has room for the rest of the listed files `names`.
    pub fn check_room(&self, listing: &Listing, names: &[String]) -> Result<(), HubError> {
        let rest = |name: &String| listing.files[name].size - self.bytes_on_disk(name, &listing.files[name]);
        let needed = names.iter().map(rest).fold(0, u64::saturating_add);
        let blobs = self.folder.join("blobs");
        let free = fs::create_dir_all(&blobs).and_then(|()| fs4::available_space(&blobs));
        let free = free.map_err(HubError::at(&blobs))?;
        if free < needed {
            return Err(HubError::DiskFull { needed, free, cache: self.folder.clone() });
        }
        Ok(())
    }

    /// Waits for the lock that `huggingface_hub` also takes to write this blob. Dropping the file releases it.
    pub fn lock(&self, entry: &ListedFile) -> Result<File, HubError> {
        self.lock_named(entry.checksum())
    }

    fn lock_named(&self, name: &str) -> Result<File, HubError> {
        let path = self.locks.join(name).with_extension("lock");
        create_parent(&path)?;
        let file = File::options().append(true).read(true).create(true).open(&path).map_err(HubError::at(&path))?;
        file.lock().map_err(HubError::at(&path))?;
        Ok(file)
    }

    /// An empty folder for `job` beside the blobs. Jobs of one name take turns.
    pub fn scratch(&self, job: &str) -> Result<ScratchFolder, HubError> {
        let (folder, _lock) = (self.folder.join(job), self.lock_named(job)?);
        if folder.exists() {
            fs::remove_dir_all(&folder).map_err(HubError::at(&folder))?;
        }
        Ok(ScratchFolder { _name: TemporaryPath::new(&folder).map_err(HubError::at(&folder))?, _lock, folder })
    }

    /// Makes the listed file `name` appear in the snapshot. The caller holds its blob's lock.
    pub fn link(&self, listing: &Listing, name: &str) -> Result<(), HubError> {
        if self.holds(listing, name) {
            return Ok(());
        }
        let (path, entry) = (self.snapshot(listing).join(name), &listing.files[name]);
        create_parent(&path)?;
        if path.symlink_metadata().is_ok() {
            fs::remove_file(&path).map_err(HubError::at(&path))?;
        }
        let up = "../".repeat(name.split('/').count() + 1);
        link_blob(&self.blob(entry), Path::new(&format!("{up}blobs/{}", entry.checksum())), &path)
            .map_err(HubError::at(&path))
    }

    /// Makes `listing` the commit in use. Files that an earlier commit shares with it stay usable offline.
    pub fn publish(&self, listing: &Listing) -> Result<(), HubError> {
        for (name, entry) in listing.files.iter().filter(|(name, entry)| self.has_blob(name, entry)) {
            let _lock = self.lock(entry)?;
            self.link(listing, name)?;
        }
        let _lock = self.lock_named("main")?;
        let tree = serde_json::json!(TreeFile { format_version: TREE_FORMAT, files: &listing.files });
        replace(&self.tree_path(&listing.commit), &tree.to_string())?;
        replace(&self.folder.join("refs/main"), &listing.commit)
    }
}

/// Makes `path` lead to `blob`. A symbolic link spells it as `target`.
pub(super) fn link_blob(blob: &Path, target: &Path, path: &Path) -> io::Result<()> {
    #[cfg(unix)]
    let (_, linked) = (blob, std::os::unix::fs::symlink(target, path));
    // On Windows, symbolic links need a privilege.
    #[cfg(not(unix))]
    let (_, linked) = (target, fs::hard_link(blob, path));
    linked
}

/// Whether the file at `path` is complete.
///
/// A small file of another size has been edited, as users do to turn on YaRN, and must not be fetched over.
fn is_whole(path: &Path, name: &str, entry: &ListedFile) -> bool {
    file_size(path).is_some_and(|size| size == entry.size || !is_weights(name))
}

fn file_size(path: &Path) -> Option<u64> {
    fs::metadata(path).ok().map(|metadata| metadata.len())
}

pub(super) fn create_parent(path: &Path) -> Result<(), HubError> {
    path.parent().map_or(Ok(()), |parent| fs::create_dir_all(parent).map_err(HubError::at(parent)))
}

fn replace(path: &Path, content: &str) -> Result<(), HubError> {
    create_parent(path)?;
    Ok(Draft::create(path, &[])?.finish_with(content)?)
}
