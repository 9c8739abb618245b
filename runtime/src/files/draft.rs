//! Atomic writes: a file is written under a temporary name, synced, and then renamed.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Read, Seek, SeekFrom, Write},
    path::{self, Path, PathBuf},
    sync::{Mutex, MutexGuard, PoisonError},
};

use bytesize::ByteSize;
use same_file::Handle;

use crate::files::TemporaryPath;

/// The bytes of a file that tell its kind.
const START_BYTES: u64 = 256;

/// An I/O error, with the path of its file.
#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}", path.display())]
pub struct FileError {
    /// The file, as it was named.
    pub path: PathBuf,
    /// The reason.
    pub cause: io::Error,
}

impl FileError {
    /// For `map_err`, on an operation with the file at `path`.
    pub(crate) fn at(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| FileError { path: path.to_owned(), cause }
    }
}

/// What happens to a [`Draft`] when it is finished or dropped.
enum FinishMode {
    /// It is renamed to this path, and deleted if it is never finished.
    Replace(TemporaryPath, PathBuf),
    /// It is renamed to its target, and kept for the next attempt if it is never finished.
    Resume,
    /// It is a pipe or a terminal, which is written directly.
    Stream,
}

/// A file that is being written, as `NAME.incomplete`. Create it before the work that fills it, so that a bad path
/// fails early.
pub struct Draft {
    /// Dropped before the file, whose lock guards the name.
    mode: FinishMode,
    file: Mutex<File>,
    target: PathBuf,
}

impl Draft {
    /// A draft that is deleted unless it is finished. It takes over one that a killed process left.
    ///
    /// So that a slip of the hand cannot cost a model, it replaces only a file that is empty or starts with
    /// `signature`, white space and a byte-order mark aside.
    pub fn create(target: &Path, signature: &[u8]) -> Result<Draft, FileError> {
        let (mode, file) = begin(target, signature).map_err(FileError::at(target))?;
        Ok(Draft { mode, file: Mutex::new(file), target: target.to_owned() })
    }

    /// A draft that keeps its bytes from one attempt to the next. The caller keeps other writers away.
    pub(crate) fn resume(target: &Path) -> Result<Draft, FileError> {
        let file = open(&Draft::path_for(target)).map_err(FileError::at(target))?;
        Ok(Draft { mode: FinishMode::Resume, file: Mutex::new(file), target: target.to_owned() })
    }

    /// Where the draft of `target` grows.
    pub(crate) fn path_for(target: &Path) -> PathBuf {
        target.with_added_extension("incomplete")
    }

    fn file(&self) -> MutexGuard<'_, File> {
        self.file.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Does something with the open file, and names it in any error.
    pub(crate) fn with_file<T>(&self, act: impl FnOnce(&mut File) -> io::Result<T>) -> Result<T, FileError> {
        act(&mut self.file()).map_err(FileError::at(&self.target))
    }

    /// Fails unless its disk has so many bytes free.
    pub fn check_room(&self, bytes: u64) -> Result<(), FileError> {
        let FinishMode::Replace(_, destination) = &self.mode else { return Ok(()) };
        let failure = FileError::at(&self.target);
        let free = fs4::available_space(Draft::path_for(destination)).map_err(&failure)?;
        if bytes > free {
            let lack = format!("it needs {}, and its disk has {} free", ByteSize(bytes), ByteSize(free));
            return Err(failure(io::Error::other(lack)));
        }
        Ok(())
    }

    /// Writes on from where the last write ended.
    pub fn write(&self, bytes: &[u8]) -> Result<(), FileError> {
        self.with_file(|file| file.write_all(bytes))
    }

    pub(crate) fn write_at(&self, offset: usize, bytes: &[u8]) -> Result<(), FileError> {
        self.with_file(|file| file.seek(SeekFrom::Start(offset as u64)).and_then(|_| file.write_all(bytes)))
    }

    /// Gives the file its name.
    pub fn finish(self) -> Result<(), FileError> {
        if !matches!(self.mode, FinishMode::Stream) {
            self.with_file(|file| file.sync_all())?;
        }
        let renamed = match self.mode {
            FinishMode::Replace(temporary, destination) => temporary.rename(&destination),
            FinishMode::Resume => fs::rename(Draft::path_for(&self.target), &self.target),
            FinishMode::Stream => Ok(()),
        };
        renamed.map_err(FileError::at(&self.target))
    }

    /// Writes `text`, and finishes.
    pub fn finish_with(self, text: &str) -> Result<(), FileError> {
        self.write(text.as_bytes())?;
        self.finish()
    }
}

fn begin(target: &Path, signature: &[u8]) -> io::Result<(FinishMode, File)> {
    let earlier = fs::metadata(target).ok();
    if target.is_dir() || target.to_string_lossy().trim_end_matches('.').ends_with(path::is_separator) {
        return Err(io::Error::other("this names a folder; name a file"));
    }
    if let Some(earlier) = &earlier {
        if is_stream(earlier.file_type()) {
            return Ok((FinishMode::Stream, File::options().write(true).open(target)?));
        } else if !earlier.is_file() || !is_of_kind(target, signature)? {
            return Err(io::Error::other("a file of another kind is there; remove it, or choose another name"));
        } else if earlier.permissions().readonly() {
            return Err(io::Error::other("it is read-only, so it is left as it is"));
        }
    }
    // A link keeps pointing where it did.
    let destination = fs::canonicalize(target).or_else(|_| path::absolute(target))?;
    let path = Draft::path_for(&destination);
    let file = open(&path)?;
    // A file system may have no locks. And whoever held this one may have renamed the file since it was opened.
    let is_held = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
    if is_held || Handle::from_path(&path).ok() != Some(Handle::from_file(file.try_clone()?)?) {
        return Err(io::Error::other("it is being written already"));
    }
    let temporary = TemporaryPath::new(&path)?;
    file.set_len(0)?;
    if let Some(earlier) = earlier.filter(|it| file.metadata().is_ok_and(|own| own.permissions() != it.permissions())) {
        file.set_permissions(earlier.permissions())?;
    }
    Ok((FinishMode::Replace(temporary, destination), file))
}

fn open(draft: &Path) -> io::Result<File> {
    // Through a link, another file would be overwritten.
    if draft.symlink_metadata().is_ok_and(|found| !found.is_file()) {
        return Err(io::Error::other(format!("{} is in the way", draft.display())));
    }
    File::options().read(true).write(true).create(true).truncate(false).open(draft)
}

#[cfg(unix)]
fn is_stream(kind: fs::FileType) -> bool {
    use std::os::unix::fs::FileTypeExt;
    kind.is_fifo() || kind.is_char_device()
}

#[cfg(not(unix))]
fn is_stream(_: fs::FileType) -> bool {
    false
}

fn is_of_kind(path: &Path, signature: &[u8]) -> io::Result<bool> {
    let mut start = Vec::new();
    File::open(path)?.take(START_BYTES).read_to_end(&mut start)?;
    let bare = |bytes: &[u8]| Vec::from_iter(bytes.iter().copied().filter(|byte| !byte.is_ascii_whitespace()));
    let text = start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&start);
    Ok(start.is_empty() || bare(text).starts_with(&bare(signature)))
}
