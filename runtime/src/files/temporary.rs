//! Temporary files and folders, which are deleted on drop, or when a signal ends the process.

use std::{
    collections::BTreeSet,
    fs, io,
    path::{self, Path, PathBuf},
    sync::{Mutex, MutexGuard, PoisonError},
};

static ALIVE: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());

fn alive() -> MutexGuard<'static, BTreeSet<PathBuf>> {
    ALIVE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A failure is ignored, since the next attempt takes over whatever is left.
fn delete(path: &Path) {
    let _ = if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
}

/// A path that is deleted when this is dropped.
pub(crate) struct TemporaryPath(PathBuf);

impl TemporaryPath {
    pub fn new(path: &Path) -> io::Result<TemporaryPath> {
        let path = path::absolute(path)?;
        alive().insert(path.clone());
        Ok(TemporaryPath(path))
    }

    /// Gives it a name under which it stays.
    pub fn rename(self, to: &Path) -> io::Result<()> {
        let mut alive = alive();
        fs::rename(&self.0, to)?;
        alive.remove(&self.0);
        Ok(())
    }
}

impl Drop for TemporaryPath {
    fn drop(&mut self) {
        let mut alive = alive();
        if alive.remove(&self.0) {
            delete(&self.0);
        }
    }
}

/// Deletes the unfinished files of every thread, and calls `end`, which should end the process as a signal asked.
///
/// No file is begun or finished in between. What has been downloaded stays, to be resumed.
pub fn abandon_writes(end: impl FnOnce()) {
    let alive = alive();
    alive.iter().for_each(|path| delete(path));
    end();
}
