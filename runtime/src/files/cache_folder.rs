//! The prompt cache's files: checksummed, private to their owner, written in the background, and evicted by LRU.
//!
//! A file is [`MAGIC`], its key, its content, and the CRC-32 of those. Nothing is synced: a file that a crash
//! has damaged fails its checksum, and counts as a miss.

use std::{
    collections::HashMap,
    fmt,
    fs::{self, DirBuilder, File},
    io::{self, Read, Write},
    path::{Path, PathBuf},
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, mpsc},
    thread::{self, JoinHandle},
    time::{Duration, SystemTime},
};

use crate::{Error, FileError};

/// The last byte is the version of the format.
const MAGIC: &[u8; 8] = b"OFLDKV\0\x01";
const SUBFOLDER: &str = "offload-prompts";
const UNFINISHED: &str = "incomplete";
/// A writer waits while so much is queued.
const MOST_QUEUED_BYTES: usize = 64 << 20;

/// The name of one file in a [`CacheFolder`].
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct CacheFileKey {
    pub hash: [u8; 32],
    /// Zero for a whole KV page. For the end of a sequence, the sequence's length, by which it is looked up.
    pub length: usize,
}

impl fmt::Display for CacheFileKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}-{}", hex::encode(self.hash), self.length)
    }
}

impl CacheFileKey {
    fn parse(name: &str) -> Option<CacheFileKey> {
        let (digits, length) = name.split_once('-')?;
        let bytes = (0..32).map(|byte| u8::from_str_radix(digits.get(2 * byte..2 * byte + 2)?, 16).ok());
        let key =
            CacheFileKey { hash: bytes.collect::<Option<Vec<_>>>()?.try_into().ok()?, length: length.parse().ok()? };
        (key.to_string() == name).then_some(key)
    }

    /// What its file begins with.
    pub fn header(&self) -> Vec<u8> {
        [&MAGIC[..], &self.hash].concat()
    }
}

/// What the index knows of one file.
struct CachedFile {
    bytes: u64,
    last_used: SystemTime,
    is_written: bool,
}

/// The files that are on disk or queued for writing.
#[derive(Default)]
struct FileIndex {
    entries: HashMap<CacheFileKey, CachedFile>,
    queued_bytes: usize,
}

/// What a [`CacheFolder`] shares with its writer thread.
struct FolderState {
    path: PathBuf,
    most_bytes: u64,
    index: Mutex<FileIndex>,
    has_written: Condvar,
}

/// A job for the writer thread.
enum WriterCommand {
    /// The header and the content.
    Write(CacheFileKey, Vec<u8>),
    /// Marks files as just used. The last of them will be evicted first.
    Touch(Vec<CacheFileKey>),
}

/// The thread that writes the files, and the folder's lock. Dropping it waits for the queued writes.
struct WriterThread {
    /// Closing this ends the thread, once it has done all.
    commands: Option<mpsc::Sender<WriterCommand>>,
    thread: Option<JoinHandle<()>>,
    _lock: File,
}

impl Drop for WriterThread {
    fn drop(&mut self) {
        self.commands = None;
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

/// A folder in which [`Generator`](crate::Generator)s keep the KV cache of prompts from one run to the next.
///
/// Clones share it, and any number of models may. Dropping the last waits for its writes.
#[derive(Clone)]
pub struct CacheFolder {
    shared: Arc<FolderState>,
    writer: Arc<WriterThread>,
}

impl fmt::Debug for CacheFolder {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("CacheFolder").field(&self.shared.path).finish()
    }
}

fn create_private_folder(path: &Path) -> io::Result<()> {
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(path)?;
    // This also fails if the folder is somebody else's.
    #[cfg(unix)]
    fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
    Ok(())
}

fn create_private_file(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.write(true).create(true).truncate(true).open(path)
}

/// Lists the files, and deletes those that a killed process left unfinished.
fn read_index(path: &Path) -> io::Result<FileIndex> {
    let mut index = FileIndex::default();
    for file in fs::read_dir(path)? {
        let (path, metadata) = file.and_then(|file| Ok((file.path(), file.metadata()?)))?;
        let Some(key) = path.file_stem().and_then(|stem| CacheFileKey::parse(stem.to_str()?)) else { continue };
        if path.extension().is_some_and(|extension| extension == UNFINISHED) {
            fs::remove_file(&path)?;
        } else if path.extension().is_none() {
            let last_used = metadata.modified()?.min(SystemTime::now());
            index.entries.insert(key, CachedFile { bytes: metadata.len(), last_used, is_written: true });
        }
    }
    Ok(index)
}

impl CacheFolder {
    /// Keeps up to `most_bytes` of files in a subfolder of `path`, which one process may use at a time.
    pub fn open(path: &Path, most_bytes: u64) -> Result<CacheFolder, Error> {
        let path = path.join(SUBFOLDER);
        let open = || {
            create_private_folder(&path)?;
            let lock = create_private_file(&path.join("lock"))?;
            lock.try_lock().map_err(|_| io::Error::other("another offload is using this folder"))?;
            Ok((lock, read_index(&path)?))
        };
        let (_lock, index) = open().map_err(FileError::at(&path))?;
        let shared = Arc::new(FolderState { path, most_bytes, index: Mutex::new(index), has_written: Condvar::new() });
        shared.make_room(0);
        let ((commands, inbox), theirs) = (mpsc::channel(), Arc::clone(&shared));
        let thread = thread::Builder::new().name("offload-cache".into()).spawn(move || theirs.work(inbox));
        let writer = WriterThread { commands: Some(commands), thread: Some(thread.map_err(Error::Thread)?), _lock };
        Ok(CacheFolder { shared, writer: Arc::new(writer) })
    }

    pub(crate) fn most_bytes(&self) -> u64 {
        self.shared.most_bytes
    }

    /// Whether it is written, or about to be.
    pub(crate) fn knows(&self, key: CacheFileKey) -> bool {
        self.shared.index().entries.contains_key(&key)
    }

    pub(crate) fn can_read(&self, key: CacheFileKey) -> bool {
        self.shared.index().entries.get(&key).is_some_and(|entry| entry.is_written)
    }

    /// Every [`CacheFileKey::length`] but zero.
    pub(crate) fn lengths(&self) -> Vec<usize> {
        self.shared.index().entries.keys().map(|key| key.length).filter(|&length| length > 0).collect()
    }

    /// Whether [`CacheFolder::write`] would wait.
    pub(crate) fn is_behind(&self) -> bool {
        self.shared.index().queued_bytes >= MOST_QUEUED_BYTES
    }

    /// Queues a file, whose `bytes` begin with [`CacheFileKey::header`].
    pub(crate) fn write(&self, key: CacheFileKey, bytes: Vec<u8>) {
        let waited = self.shared.has_written.wait_while(self.shared.index(), |it| it.queued_bytes >= MOST_QUEUED_BYTES);
        let mut index = waited.unwrap_or_else(PoisonError::into_inner);
        index.queued_bytes += bytes.len();
        let entry = CachedFile {
            bytes: (bytes.len() + size_of::<u32>()) as u64,
            last_used: SystemTime::now(),
            is_written: false,
        };
        index.entries.insert(key, entry);
        self.send(WriterCommand::Write(key, bytes));
    }

    /// Counts these as just used. The later ones are the first to go, since they are of no use without the earlier.
    pub(crate) fn touch(&self, keys: Vec<CacheFileKey>) {
        self.send(WriterCommand::Touch(keys));
    }

    fn send(&self, command: WriterCommand) {
        if let Some(commands) = &self.writer.commands {
            let _ = commands.send(command);
        }
    }

    /// The content of a file, if that is sound and has so many bytes. Any other file is deleted.
    pub(crate) fn read<'a>(&self, key: CacheFileKey, bytes: usize, buffer: &'a mut Vec<u8>) -> Option<&'a [u8]> {
        let header = key.header();
        buffer.resize(header.len() + bytes + size_of::<u32>(), 0);
        let is_read = File::open(self.shared.path_of(key)).and_then(|mut file| file.read_exact(buffer)).is_ok();
        let (checked, checksum) = buffer.split_last_chunk()?;
        let is_sound = is_read && crc32fast::hash(checked) == u32::from_le_bytes(*checksum);
        let content = checked.strip_prefix(&header[..]).filter(|_| is_sound);
        if content.is_none() {
            self.shared.delete(key);
        }
        content
    }
}

impl FolderState {
    fn index(&self) -> MutexGuard<'_, FileIndex> {
        self.index.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn path_of(&self, key: CacheFileKey) -> PathBuf {
        self.path.join(key.to_string())
    }

    fn delete(&self, key: CacheFileKey) {
        self.index().entries.remove(&key);
        let _ = fs::remove_file(self.path_of(key));
    }

    /// Deletes the files that were used least recently, until so many more bytes fit.
    fn make_room(&self, bytes: u64) {
        loop {
            let index = self.index();
            let written = || index.entries.iter().filter(|(_, entry)| entry.is_written);
            let used_bytes: u64 = written().map(|(_, entry)| entry.bytes).sum();
            if used_bytes + bytes <= self.most_bytes {
                return;
            }
            let Some((&oldest, _)) = written().min_by_key(|(_, entry)| entry.last_used) else { return };
            drop(index);
            self.delete(oldest);
        }
    }

    fn work(&self, commands: mpsc::Receiver<WriterCommand>) {
        let mut has_warned = false;
        for command in commands {
            match command {
                WriterCommand::Touch(keys) => self.touch(&keys),
                WriterCommand::Write(key, bytes) => {
                    let written = self.write(key, &bytes);
                    if let (Err(error), false) = (written, has_warned) {
                        log::warn!("prompts are not being kept in {}: {error}", self.path.display());
                        has_warned = true;
                    }
                    self.index().queued_bytes -= bytes.len();
                    self.has_written.notify_all();
                }
            }
        }
    }

    fn write(&self, key: CacheFileKey, bytes: &[u8]) -> io::Result<()> {
        let (checksum, path) = (crc32fast::hash(bytes).to_le_bytes(), self.path_of(key));
        self.make_room((bytes.len() + checksum.len()) as u64);
        let unfinished = path.with_extension(UNFINISHED);
        let filled =
            create_private_file(&unfinished).and_then(|mut file| file.write_all(bytes).and(file.write_all(&checksum)));
        let written = filled.and_then(|()| fs::rename(&unfinished, &path));
        if written.is_ok() {
            self.index().entries.entry(key).and_modify(|entry| entry.is_written = true);
        } else {
            let _ = fs::remove_file(&unfinished);
            self.delete(key);
        }
        written
    }

    fn touch(&self, keys: &[CacheFileKey]) {
        let now = SystemTime::now();
        for (place, &key) in keys.iter().enumerate() {
            let last_used = now + Duration::from_micros((keys.len() - place) as u64);
            self.index().entries.entry(key).and_modify(|entry| entry.last_used = last_used);
            // The next run learns the order from these times.
            let _ = File::options().write(true).open(self.path_of(key)).and_then(|file| file.set_modified(last_used));
        }
    }
}
