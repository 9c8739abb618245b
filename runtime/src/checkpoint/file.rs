//! Maps weight files, and reads text files within a size limit.

use std::{
    fs::{self, File},
    io::Read,
    path::Path,
    sync::Arc,
};

use offload_backends::{MappedFile, raise_descriptor_limit};

use super::{CheckpointError, Problem, converted, limits::MAX_TEXT_BYTES};

const LFS_POINTER: &[u8] = b"version https://git-lfs";
pub(super) const BYTE_ORDER_MARK: &str = "\u{feff}";

pub(super) fn map(path: &Path) -> Result<Arc<MappedFile>, CheckpointError> {
    // Opening a pipe would wait for its writer.
    if fs::metadata(path).is_ok_and(|found| !found.is_file()) {
        return Err(Problem::Invalid("this is not an ordinary file".into()).at(path));
    }
    let file = MappedFile::open(path).map_err(|error| Problem::Io(error).at(path))?;
    if file.bytes().starts_with(LFS_POINTER) {
        return Err(Problem::LfsPointer.at(path));
    }
    Ok(Arc::new(file))
}

/// Maps a shard of a model.
pub(super) fn map_part(path: &Path) -> Result<Arc<MappedFile>, CheckpointError> {
    // There may be hundreds, and each stays open.
    raise_descriptor_limit();
    if path.exists() { map(path) } else { Err(Problem::MissingPart.at(path)) }
}

/// Fails with [`Problem::Truncated`] if `bytes` is shorter than `needed`.
pub(super) fn expect_size(bytes: &[u8], needed: u64) -> Result<(), Problem> {
    let actual = bytes.len() as u64;
    if needed > actual { Err(Problem::Truncated { actual, needed }) } else { Ok(()) }
}

/// Whether there is such an ordinary file, or such a document in a file that `offload quantize` wrote.
pub(crate) fn exists(path: &Path) -> bool {
    path.is_file() || converted::document(path).is_some()
}

/// Reads a file, or a document in a file that `offload quantize` wrote.
pub(crate) fn read_bytes(path: &Path) -> Result<Vec<u8>, CheckpointError> {
    read_up_to(path, MAX_TEXT_BYTES).map_err(|problem| problem.at(path))
}

/// Reads a UTF-8 file, less its byte-order mark. Line ends stay as they are.
pub fn read_text(path: &Path) -> Result<String, CheckpointError> {
    read_text_up_to(path, MAX_TEXT_BYTES)
}

/// Like [`read_text`], with another size limit.
pub(crate) fn read_text_up_to(path: &Path, most_bytes: usize) -> Result<String, CheckpointError> {
    read_up_to(path, most_bytes).and_then(decode).map_err(|problem| problem.at(path))
}

/// Like [`read_text`], from any source. Errors call it `name`.
pub fn read_text_from(source: impl Read, name: &Path) -> Result<String, CheckpointError> {
    drain(source, MAX_TEXT_BYTES).and_then(decode).map_err(|problem| problem.at(name))
}

fn read_up_to(path: &Path, most_bytes: usize) -> Result<Vec<u8>, Problem> {
    match File::open(path) {
        Ok(file) => drain(file, most_bytes),
        Err(error) => {
            let (holder, range) = converted::document(path).ok_or(error)?;
            drain(&holder.bytes()[range], most_bytes)
        }
    }
}

fn drain(source: impl Read, most_bytes: usize) -> Result<Vec<u8>, Problem> {
    let mut bytes = Vec::new();
    if source.take(most_bytes as u64 + 1).read_to_end(&mut bytes)? > most_bytes {
        return Err(Problem::TooLarge { most_bytes });
    }
    if bytes.starts_with(LFS_POINTER) { Err(Problem::LfsPointer) } else { Ok(bytes) }
}

fn decode(bytes: Vec<u8>) -> Result<String, Problem> {
    let text = String::from_utf8(bytes).map_err(|error| match error.as_bytes() {
        bytes if is_utf16(bytes) => Problem::Utf16,
        _ => Problem::Invalid("this is not UTF-8 text; save it as UTF-8".into()),
    })?;
    Ok(text.strip_prefix(BYTE_ORDER_MARK).map(str::to_owned).unwrap_or(text))
}

pub(super) fn is_utf16(bytes: &[u8]) -> bool {
    matches!(bytes, [0xff, 0xfe, ..] | [0xfe, 0xff, ..])
}
