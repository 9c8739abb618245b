//! Memory-mapped weight files, and the place of each tensor in them.

mod changes;
#[cfg(unix)]
mod faults;

use std::{
    fs::File,
    io,
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
};

use changes::WatchedFile;
pub use changes::{FileChanged, WeightFiles};
use memmap2::{Mmap, MmapMut};
use offload_kernels::Weight;
use offload_placement::{Program, TensorId};

/// The part of a mapping's `range` that is whole pages, if any.
pub(crate) fn whole_pages(range: Range<usize>) -> Option<Range<usize>> {
    // A multiple of every usual page size.
    const PAGE: usize = 64 << 10;
    Some(range.start.next_multiple_of(PAGE)..range.end / PAGE * PAGE).filter(|pages| !pages.is_empty())
}

/// A file mapped for reading. The page cache is the only copy of its bytes.
#[derive(Debug)]
pub struct MappedFile {
    path: PathBuf,
    /// None if it was made in memory. It must be dropped before the mapping.
    watched: Option<WatchedFile>,
    map: Mmap,
}

impl MappedFile {
    /// Maps the whole file. Nothing is read yet.
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        // SAFETY: this holds unless another program changes the file in place, which nothing here can prevent.
        // Any bytes are valid weights, and `WeightFiles::check` has what was computed from changed ones thrown away.
        let map = unsafe { Mmap::map(&file) }?;
        // SAFETY: the mapping is this file's, and the order of the fields makes it last longer.
        let watched = unsafe { WatchedFile::new(file, &map) }?;
        Ok(MappedFile { path: path.to_owned(), watched: Some(watched), map })
    }

    /// Holds weights that `fill` makes at load. `name` stands for the path.
    pub fn in_memory(name: &Path, bytes: usize, fill: impl FnOnce(&mut [u8])) -> io::Result<Self> {
        let mut map = MmapMut::map_anon(bytes)?;
        fill(&mut map);
        Ok(MappedFile { path: name.to_owned(), watched: None, map: map.make_read_only()? })
    }

    /// Whether its path leads to its bytes.
    pub fn is_on_disk(&self) -> bool {
        self.watched.is_some()
    }

    /// Gives back the memory of the whole pages in `range`.
    ///
    /// # Safety
    /// Unless the file is on disk, they turn to zeros, so nothing may refer to them meanwhile.
    pub(crate) unsafe fn release(&self, range: Range<usize>) {
        assert!(range.end <= self.map.len());
        #[cfg(unix)]
        if let Some(pages) = whole_pages(range) {
            // SAFETY: the caller vouches for the readers. A refusal only leaves the pages where they are.
            let _ = unsafe {
                self.map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, pages.start, pages.len())
            };
        }
    }

    /// Takes `range` of a file on disk out of this process's memory, until it is next touched.
    pub fn unmap(&self, range: Range<usize>) {
        if self.is_on_disk() {
            // SAFETY: a file on disk keeps its bytes.
            unsafe { self.release(range) };
        }
    }

    /// Like [`MappedFile::unmap`], and on Linux takes it out of the page cache too.
    pub fn evict(&self, range: Range<usize>) {
        self.unmap(range.clone());
        #[cfg(target_os = "linux")]
        if self.is_on_disk()
            && let Ok(file) = File::open(&self.path)
        {
            use nix::fcntl::{PosixFadviseAdvice::POSIX_FADV_DONTNEED, posix_fadvise};
            // A refusal only leaves the pages where they are.
            let _ = posix_fadvise(file, range.start as _, range.len() as _, POSIX_FADV_DONTNEED);
        }
    }

    /// The path that it was opened by.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Its contents.
    pub fn bytes(&self) -> &[u8] {
        &self.map
    }
}

/// The location of one matrix: its file and offset, and those of its scales.
#[derive(Clone, Debug)]
pub struct Extent {
    /// The file that holds it.
    pub file: Arc<MappedFile>,
    /// Its first byte.
    pub offset: usize,
    /// The file and first byte of its scales, if its tensor has a `scale_tile`.
    pub scales: Option<(Arc<MappedFile>, usize)>,
}

impl Extent {
    /// The start of a matrix that has no scales apart from it.
    pub fn new(file: &Arc<MappedFile>, offset: usize) -> Self {
        Extent { file: Arc::clone(file), offset, scales: None }
    }
}

/// The location of every matrix of every tensor of a program, by tensor.
///
/// A tensor's matrices need not be adjacent: experts may be stored one by one, or with gate and up fused.
#[derive(Clone, Debug, Default)]
pub struct Weights(pub Vec<Vec<Extent>>);

impl Weights {
    /// The files on disk that hold them.
    pub fn files(&self) -> WeightFiles {
        WeightFiles::of(self.0.iter().flatten())
    }

    /// Adapts them to a plan's `program`, which may lack a drafter's tensors and have subsets of others.
    pub fn fit_to(&mut self, program: &Program) {
        self.0.truncate(program.own_tensors());
        for subset in (self.0.len()..program.tensors().len()).filter_map(|index| program.shard_tensor(TensorId(index)))
        {
            let (experts, tensor) = (subset.experts(), &program[subset.whole]);
            let extents = match &self.0[subset.whole.0][..] {
                // Only the ranks that need a tensor make it.
                [] => Vec::new(),
                [biases] => {
                    let skipped = tensor.format.row_bytes(tensor.columns / subset.all_experts * experts.start);
                    vec![Extent::new(&biases.file, biases.offset + skipped)]
                }
                stack => stack[experts].to_vec(),
            };
            self.0.push(extents);
        }
    }

    /// One matrix of `tensor`, in place.
    ///
    /// # Panics
    /// If it runs past the end of its file, which a reader must check when it opens the file.
    pub fn matrix(&self, program: &Program, tensor: TensorId, index: usize) -> Weight<'_> {
        let extent = &self.0[tensor.0][index];
        self.matrix_in(program, tensor, index, &extent.file.bytes()[extent.offset..])
    }

    /// The same matrix, in a copy of its `bytes`.
    pub(crate) fn matrix_in<'a>(
        &'a self,
        program: &Program,
        tensor: TensorId,
        index: usize,
        bytes: &'a [u8],
    ) -> Weight<'a> {
        let (shape, extent) = (&program[tensor], &self.0[tensor.0][index]);
        let weight = Weight::new(shape.format, shape.rows, shape.columns, bytes);
        match shape.scale_tile.zip(extent.scales.as_ref()) {
            Some((tile, (file, offset))) => weight.with_scales(tile, &file.bytes()[*offset..]),
            None => weight,
        }
    }
}
