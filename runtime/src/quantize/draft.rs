//! An output file that takes its name only once it is whole.

use std::{
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
};

use bytesize::ByteSize;
use tempfile::TempPath;

use super::QuantizeError;
use crate::checkpoint::converted::MAGIC;

/// `OUT.incomplete`, which is deleted when this is dropped. The next attempt takes over one that a killed process left.
pub(super) struct Draft {
    name: TempPath,
    file: Mutex<File>,
    target: PathBuf,
}

impl Draft {
    /// Only an earlier output may be replaced, so that a slip of the hand cannot cost a model.
    pub fn create(target: &Path, original: &Path) -> Result<Draft, QuantizeError> {
        let create = || {
            if target.exists() && fs::canonicalize(original).ok() == Some(fs::canonicalize(target)?) {
                return Err(io::Error::other("this is the model itself; name another file"));
            } else if target.exists() && !is_converted_or_empty(target)? {
                return Err(io::Error::other("it exists and was not written by offload, so it is left as it is"));
            }
            let name = std::path::absolute(target.with_added_extension("incomplete"))?;
            let file = File::options().write(true).create(true).truncate(false).open(&name)?;
            file.try_lock().map_err(|error| match error {
                fs::TryLockError::WouldBlock => io::Error::other("another process is writing it"),
                fs::TryLockError::Error(error) => error,
            })?;
            file.set_len(0)?;
            Ok(Draft { name: TempPath::try_from_path(name)?, file: Mutex::new(file), target: target.to_owned() })
        };
        create().map_err(|cause| QuantizeError::Output { path: target.to_owned(), cause })
    }

    fn error(&self, cause: io::Error) -> QuantizeError {
        QuantizeError::Output { path: self.target.clone(), cause }
    }

    pub fn check_room(&self, bytes: u64) -> Result<(), QuantizeError> {
        let free = fs4::available_space(&self.name).map_err(|cause| self.error(cause))?;
        let lack =
            || io::Error::other(format!("it needs {}, and its disk has {} free", ByteSize(bytes), ByteSize(free)));
        if bytes > free { Err(self.error(lack())) } else { Ok(()) }
    }

    pub fn write_at(&self, offset: usize, bytes: &[u8]) -> Result<(), QuantizeError> {
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        file.seek(SeekFrom::Start(offset as u64)).and_then(|_| file.write_all(bytes)).map_err(|cause| self.error(cause))
    }

    pub fn finish(self) -> Result<(), QuantizeError> {
        let Draft { name, file, target } = self;
        let file = file.into_inner().unwrap_or_else(PoisonError::into_inner);
        let outcome = file.sync_all().and_then(|()| Ok(name.persist(&target)?));
        outcome.map_err(|cause| QuantizeError::Output { path: target, cause })
    }
}

fn is_converted_or_empty(path: &Path) -> io::Result<bool> {
    let mut start = Vec::new();
    Ok(path.is_file() && (File::open(path)?.take(MAGIC.len() as u64).read_to_end(&mut start)? == 0 || start == MAGIC))
}
