//! The list of files in one commit of a repository.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// A commit's hash and its files.
pub(super) struct Listing {
    pub commit: String,
    /// By path. Each path stays inside the folder that it is joined to.
    pub files: BTreeMap<String, ListedFile>,
}

/// A file's size and checksums, as `huggingface_hub` writes them into the cache's `trees` folder.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct ListedFile {
    pub size: u64,
    /// Git's SHA-1. Of a large file, it is that of the pointer.
    pub blob_id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lfs_sha256: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lfs_size: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub xet_hash: Option<String>,
}

impl Listing {
    /// Leaves out the files whose names could lead out of the cache, or hold control characters.
    pub fn new(commit: String, files: impl IntoIterator<Item = (String, ListedFile)>) -> Self {
        let is_odd = |letter: char| letter.is_control() || matches!(letter, '\\' | ':');
        let is_plain = |part: &str| !part.trim_matches(['.', ' ']).is_empty() && !part.contains(is_odd);
        Self { commit, files: files.into_iter().filter(|(path, _)| path.split('/').all(is_plain)).collect() }
    }

    /// The size of these files together.
    pub fn bytes_of(&self, names: &[String]) -> u64 {
        names.iter().filter_map(|name| self.files.get(name)).map(|entry| entry.size).fold(0, u64::saturating_add)
    }
}

impl ListedFile {
    /// The checksum of the content, which is also its name among the cache's blobs.
    pub fn checksum(&self) -> &str {
        self.lfs_sha256.as_ref().unwrap_or(&self.blob_id)
    }
}

/// Whether `text` is a SHA-1 or SHA-256 in hexadecimal, and so is safe as a file name.
pub(super) fn is_checksum(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
