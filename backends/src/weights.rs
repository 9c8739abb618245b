//! Where each tensor's bytes are.

use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use memmap2::Mmap;
use offload_kernels::Weight;
use offload_placement::{Graph, TensorId};

/// A file mapped for reading. The page cache is the only copy of its bytes.
#[derive(Debug)]
pub struct MappedFile {
    path: PathBuf,
    map: Mmap,
}

impl MappedFile {
    /// Maps the whole file. Nothing is read yet.
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        // SAFETY: the mapping is private to reading, and model files are not rewritten while in use.
        let map = unsafe { Mmap::map(&file) }?;
        Ok(MappedFile { path: path.to_owned(), map })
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

/// The start of one matrix.
#[derive(Clone, Debug)]
pub struct Extent {
    /// The file that holds it.
    pub file: Arc<MappedFile>,
    /// Its first byte.
    pub offset: usize,
}

/// The place of every matrix of every tensor of a graph, in the graph's order.
///
/// A tensor's matrices need not be adjacent: experts may be stored one by one, or with gate and up fused.
#[derive(Clone, Debug, Default)]
pub struct Weights(pub Vec<Vec<Extent>>);

impl Weights {
    /// One matrix of `tensor`, in place.
    ///
    /// # Panics
    /// If it runs past the end of its file, which a reader must check when it opens the file.
    pub fn matrix(&self, graph: &Graph, tensor: TensorId, index: usize) -> Weight<'_> {
        let (shape, extent) = (&graph[tensor], &self.0[tensor.0][index]);
        Weight::new(shape.format, shape.rows, shape.columns, &extent.file.bytes()[extent.offset..])
    }
}
