//! Opens the files of a model.

use std::{
    fs,
    io::{self, Read},
    path::Path,
    sync::Arc,
};

use offload_backends::MappedFile;

use super::{CheckpointError, Problem, converted};

const LFS_POINTER: &str = "version https://git-lfs";

pub(super) fn map(path: &Path) -> Result<Arc<MappedFile>, CheckpointError> {
    let file = MappedFile::open(path).map_err(|error| Problem::Io(error).at(path))?;
    if file.bytes().starts_with(LFS_POINTER.as_bytes()) {
        return Err(Problem::LfsPointer.at(path));
    }
    Ok(Arc::new(file))
}

/// Maps a file that another file of the model calls for.
pub(super) fn map_part(path: &Path) -> Result<Arc<MappedFile>, CheckpointError> {
    if path.exists() { map(path) } else { Err(Problem::MissingPart.at(path)) }
}

/// Whether there is such a file, or such a document in a file that `offload quantize` wrote.
pub(crate) fn exists(path: &Path) -> bool {
    path.exists() || converted::document(path).is_some()
}

/// Reads a file, or a document in a file that `offload quantize` wrote.
pub(crate) fn read_bytes(path: &Path) -> Result<Vec<u8>, CheckpointError> {
    fs::read(path).or_else(|error| converted::document(path).ok_or_else(|| Problem::Io(error).at(path)))
}

/// Reads a UTF-8 file, less its byte-order mark.
pub fn read_text(path: &Path) -> Result<String, CheckpointError> {
    read_text_from(&read_bytes(path)?[..], path)
}

/// Reads UTF-8 to its end, less its byte-order mark. Errors call the source `name`.
pub fn read_text_from(source: impl Read, name: &Path) -> Result<String, CheckpointError> {
    let text = io::read_to_string(source).map_err(|error| match error.kind() {
        io::ErrorKind::InvalidData => Problem::Invalid("this is not UTF-8 text; save it as UTF-8".into()).at(name),
        _ => Problem::Io(error).at(name),
    })?;
    if text.starts_with(LFS_POINTER) {
        return Err(Problem::LfsPointer.at(name));
    }
    Ok(text.strip_prefix('\u{feff}').map(str::to_owned).unwrap_or(text))
}
