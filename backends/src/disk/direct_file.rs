//! Direct I/O on a model's files: reads of whole sectors that bypass the page cache.

use std::{
    collections::HashMap,
    fs::File,
    io,
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use offload_placement::DiskLayout;

use crate::{BackendError, Extent, MappedFile};

/// Reads in flight at once.
pub(super) const THREADS: usize = 8;
/// The most that one read takes. A wrong guess can be cancelled only between reads.
pub(super) const READ_BYTES: usize = 512 << 10;

/// A model's file, opened for direct reads.
pub(super) struct DirectFile {
    path: PathBuf,
    file: Arc<File>,
}

fn failure(path: &Path, cause: impl std::fmt::Display) -> BackendError {
    BackendError::Failed(format!("{} could not be read from disk: {cause}", path.display()))
}

impl DirectFile {
    pub fn open(mapped: &MappedFile) -> Result<DirectFile, BackendError> {
        let path = mapped.path();
        if !mapped.is_on_disk() {
            return Err(failure(path, "it was converted at load, and is in no file"));
        }
        let file = open_direct_or_cached(path).map_err(|cause| failure(path, cause))?;
        let size = file.metadata().map_err(|cause| failure(path, cause))?.len();
        if size != mapped.bytes().len() as u64 {
            let cause = format!("its size has changed from {} to {size} bytes", mapped.bytes().len());
            return Err(failure(path, cause));
        }
        Ok(DirectFile { path: path.to_owned(), file: Arc::new(file) })
    }

    /// The same file, for a thread that reads beside others. Windows runs the reads of one handle one at a time.
    pub fn for_another_thread(&self) -> Result<DirectFile, BackendError> {
        let file = if cfg!(windows) {
            Arc::new(open_direct_or_cached(&self.path).map_err(|cause| failure(&self.path, cause))?)
        } else {
            Arc::clone(&self.file)
        };
        Ok(DirectFile { path: self.path.clone(), file })
    }

    /// Its number for Linux's system calls.
    pub fn descriptor(&self) -> u32 {
        #[cfg(unix)]
        return std::os::fd::AsRawFd::as_raw_fd(&*self.file) as u32;
        #[cfg(not(unix))]
        unreachable!("only Linux is given descriptors")
    }

    /// Fills at least the first `needed` bytes of `to`: a file's last sector may be short.
    pub fn read(&self, offset: usize, to: &mut [u8], needed: usize) -> Result<(), BackendError> {
        let mut done = 0;
        while done < needed {
            let count = match read_at(&self.file, &mut to[done..], (offset + done) as u64) {
                Ok(count) => count,
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => continue,
                Err(cause) => return Err(failure(&self.path, cause)),
            };
            done += count;
            let is_at_end = count == 0 || !count.is_multiple_of(DiskLayout::SECTOR);
            if is_at_end && done < needed {
                let size = self.file.metadata().map_err(|cause| failure(&self.path, cause))?.len();
                let cause = format!("the file has shrunk to {size} bytes, but needs at least {}", offset + needed);
                return Err(failure(&self.path, cause));
            }
        }
        Ok(())
    }

    /// Reads any `bytes`, by reading the sectors around them into `buffer`.
    pub fn read_unaligned<'a>(&self, bytes: Range<usize>, buffer: &'a mut [u8]) -> Result<&'a [u8], BackendError> {
        let lead = bytes.start % DiskLayout::SECTOR;
        let start = buffer.as_ptr().align_offset(DiskLayout::SECTOR);
        let sectors = &mut buffer[start..][..(lead + bytes.len()).next_multiple_of(DiskLayout::SECTOR)];
        self.read(bytes.start - lead, sectors, lead + bytes.len())?;
        Ok(&sectors[lead..][..bytes.len()])
    }
}

/// The files that a tier reads, each opened once.
#[derive(Default)]
pub(super) struct DirectFiles {
    pub opened: Vec<DirectFile>,
    indices: HashMap<*const MappedFile, usize>,
}

impl DirectFiles {
    pub fn index_of(&mut self, file: &Arc<MappedFile>) -> Result<usize, BackendError> {
        let index = *self.indices.entry(Arc::as_ptr(file)).or_insert(self.opened.len());
        if index == self.opened.len() {
            self.opened.push(DirectFile::open(file)?);
        }
        Ok(index)
    }
}

/// The size of a buffer for [`DirectFile::read_unaligned`] that holds `length` bytes, wherever they start.
pub(super) fn buffer_bytes_for(length: usize) -> usize {
    length.next_multiple_of(DiskLayout::SECTOR) + 2 * DiskLayout::SECTOR
}

/// The `length` bytes at `extent`, read now and past the page cache. `buffer` grows to hold them.
pub(crate) fn read_directly<'a>(
    extent: &Extent,
    length: usize,
    buffer: &'a mut Vec<u8>,
) -> Result<&'a [u8], BackendError> {
    buffer.resize(buffer.len().max(buffer_bytes_for(length)), 0);
    DirectFile::open(&extent.file)?.read_unaligned(extent.offset..extent.offset + length, buffer)
}

/// How fast a file is read in the disk tier's way, from its start, for a few seconds at most.
pub fn disk_bytes_per_s(file: &MappedFile) -> Result<f64, BackendError> {
    // Through the page cache it would measure RAM.
    open_direct(file.path()).map_err(|cause| failure(file.path(), cause))?;
    let (direct, start) = (&DirectFile::open(file)?, Instant::now());
    let read = move |first: usize| {
        let direct = direct.for_another_thread()?;
        let mut buffer = vec![0; READ_BYTES + DiskLayout::SECTOR];
        let aligned = buffer.as_ptr().align_offset(DiskLayout::SECTOR);
        let pieces = (first..file.bytes().len() / READ_BYTES).step_by(THREADS);
        pieces.take_while(|_| start.elapsed() < Duration::from_secs(2)).try_fold(0, |bytes, piece| {
            direct.read(piece * READ_BYTES, &mut buffer[aligned..][..READ_BYTES], READ_BYTES)?;
            Ok(bytes + READ_BYTES)
        })
    };
    let bytes: Result<usize, BackendError> = thread::scope(|scope| {
        let readers = (0..THREADS).map(|first| thread::Builder::new().spawn_scoped(scope, move || read(first)));
        let readers = readers.collect::<Result<Vec<_>, _>>().map_err(BackendError::no_thread)?;
        readers.into_iter().map(|reader| reader.join().expect("reading does not panic")).sum()
    });
    Ok(bytes? as f64 / start.elapsed().as_secs_f64())
}

/// Some file systems refuse direct reads. There the page cache comes between, as it does on other systems.
fn open_direct_or_cached(path: &Path) -> io::Result<File> {
    match open_direct(path) {
        Err(refusal) if refusal.kind() == io::ErrorKind::InvalidInput => File::open(path),
        opened => opened,
    }
}

#[cfg(target_os = "linux")]
fn open_direct(path: &Path) -> io::Result<File> {
    use std::os::unix::fs::OpenOptionsExt;
    File::options().read(true).custom_flags(nix::fcntl::OFlag::O_DIRECT.bits()).open(path)
}

#[cfg(windows)]
fn open_direct(path: &Path) -> io::Result<File> {
    use std::os::windows::fs::OpenOptionsExt;
    const FILE_FLAG_NO_BUFFERING: u32 = 0x2000_0000;
    File::options().read(true).custom_flags(FILE_FLAG_NO_BUFFERING).open(path)
}

#[cfg(target_os = "macos")]
fn open_direct(path: &Path) -> io::Result<File> {
    use std::os::fd::AsRawFd;
    let file = File::open(path)?;
    // SAFETY: the descriptor is open, and this command takes an integer.
    nix::errno::Errno::result(unsafe { nix::libc::fcntl(file.as_raw_fd(), nix::libc::F_NOCACHE, 1) })?;
    Ok(file)
}

#[cfg(not(any(target_os = "linux", target_os = "macos", windows)))]
fn open_direct(path: &Path) -> io::Result<File> {
    File::open(path)
}

fn read_at(file: &File, to: &mut [u8], offset: u64) -> io::Result<usize> {
    #[cfg(unix)]
    return std::os::unix::fs::FileExt::read_at(file, to, offset);
    #[cfg(windows)]
    return std::os::windows::fs::FileExt::seek_read(file, to, offset);
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn a_file_system_that_refuses_direct_reads_is_read_all_the_same() {
        // The kernel's own files are on one.
        let path = Path::new("/proc/version");
        assert_eq!(open_direct(path).unwrap_err().kind(), io::ErrorKind::InvalidInput);
        let (direct, mut sector) = (
            DirectFile { path: path.into(), file: Arc::new(open_direct_or_cached(path).unwrap()) },
            [0; DiskLayout::SECTOR],
        );
        direct.read(0, &mut sector, 5).unwrap();
        assert!(sector.starts_with(b"Linux"));
    }
}
