//! The `.offload` file format, which `offload quantize` writes.
//!
//! It holds a graph's tensors under the graph's names, and embeds the original's other files as "documents". It reads
//! like a folder of those: `model.offload/tokenizer.json` is a path that [`read_text`](super::read_text) takes.

use std::{collections::BTreeMap, ops::Range, path::Path, sync::Arc};

use offload_backends::{Extent, MappedFile};
use offload_kernels::Format;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    Checkpoint, CheckpointConfig, CheckpointError, Config, Problem, StoredTensor, StoredTensors,
    file::expect_size,
    gguf::Metadata,
    limits::{MAX_HEADER_BYTES, at_most},
    tensors,
};

pub(crate) const MAGIC: &[u8; 8] = b"OFFLOAD\0";
/// Raised whenever an earlier release would misread a file.
const VERSION: u32 = 1;
/// The size of the header: the magic, the version, and the offset and length of the list of documents.
pub(crate) const HEADER_BYTES: usize = 28;

/// The document that is a [`TensorIndex`].
pub(crate) const CONTENTS: &str = "tensors.json";
/// The document that holds a GGUF original's keys and values.
pub(crate) const GGUF_METADATA: &str = "metadata.gguf";
/// The document that holds a llama2.c original's header.
pub(crate) const LLAMA2C: &str = "llama2c.json";

/// Where each document lies in the file.
pub(crate) type Documents = BTreeMap<String, Range<usize>>;

/// The index of the tensors in a converted file.
#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct TensorIndex {
    /// The graph's tensors.
    pub tensors: BTreeMap<String, ConvertedTensor>,
    /// The shapes of the original checkpoint's tensors, from which a family tells its variants apart.
    pub original: BTreeMap<String, Vec<usize>>,
    /// The original's tensors that hold settings, such as RoPE's factors, unconverted.
    pub settings: BTreeMap<String, ConvertedTensor>,
}

/// A tensor's format, shape and offset in a converted file. Its matrices are contiguous.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(crate) struct ConvertedTensor {
    /// GGUF's type number.
    pub format: u32,
    /// Matrices, rows and columns.
    pub shape: [usize; 3],
    pub offset: usize,
}

pub(crate) fn header(documents: Range<usize>) -> Vec<u8> {
    let [offset, length] = [documents.start, documents.len()].map(|number| (number as u64).to_le_bytes());
    [&MAGIC[..], &VERSION.to_le_bytes(), &offset, &length].concat()
}

fn damaged(what: impl std::fmt::Display) -> Problem {
    Problem::Invalid(format!("the file is damaged ({what}); quantize the model again"))
}

fn bytes_at(file: &MappedFile, range: Range<usize>) -> Result<&[u8], Problem> {
    expect_size(file.bytes(), range.end as u64)?;
    file.bytes().get(range).ok_or_else(|| damaged("a document ends before it starts"))
}

fn parse<T: DeserializeOwned>(file: &MappedFile, range: Range<usize>) -> Result<T, Problem> {
    let bytes = bytes_at(file, range)?;
    at_most("header size", bytes.len(), MAX_HEADER_BYTES)?;
    serde_json::from_slice(bytes).map_err(damaged)
}

fn documents(file: &MappedFile) -> Result<Documents, Problem> {
    let header = &bytes_at(file, 0..HEADER_BYTES)?[MAGIC.len()..];
    let (version, place) = header.split_first_chunk().expect("the length was checked");
    match u32::from_le_bytes(*version) {
        VERSION => {}
        0 => return Err(damaged("its version is 0")),
        newer => {
            return Err(Problem::Invalid(format!(
                "the file has version {newer}, and this offload reads up to version {VERSION}; update offload"
            )));
        }
    }
    let [offset, length] = [0, 1].map(|index| u64::from_le_bytes(place.as_chunks().0[index]) as usize);
    parse(file, offset..offset.saturating_add(length))
}

/// For a path such as `model.offload/tokenizer.json`, the converted file and the document's byte range in it.
pub(super) fn document(path: &Path) -> Option<(MappedFile, Range<usize>)> {
    let holder = path.ancestors().skip(1).find(|ancestor| ancestor.is_file())?;
    let file = MappedFile::open(holder).ok().filter(|file| file.bytes().starts_with(MAGIC))?;
    let name = path.strip_prefix(holder).ok()?;
    let (_, range) = documents(&file).ok()?.into_iter().find(|(document, _)| Path::new(document) == name)?;
    file.bytes().get(range.clone()).is_some().then_some((file, range))
}

/// The tensors of a `.offload` file, under the graph's names.
#[derive(Debug)]
pub struct ConvertedTensors {
    file: Arc<MappedFile>,
    tensors: BTreeMap<String, ConvertedTensor>,
}

impl ConvertedTensors {
    /// Where each tensor begins.
    pub(crate) fn starts(&self) -> impl Iterator<Item = (&String, Extent)> {
        self.tensors.iter().map(|(name, entry)| (name, Extent::new(&self.file, entry.offset)))
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// The format of the graph's tensor `name`, and where each of its matrices starts.
    pub(crate) fn find(&self, name: &str, shape: [usize; 3]) -> Result<(Format, Vec<Extent>), Problem> {
        let entry = self.tensors.get(name).filter(|entry| entry.shape == shape);
        self.locate(entry.ok_or_else(|| damaged(format_args!("it has no tensor `{name}` of the shape {shape:?}")))?)
    }

    /// An entry's format and the bytes in each of its matrices. Fails unless it lies within the file.
    fn measure(&self, entry: &ConvertedTensor) -> Result<(Format, usize), Problem> {
        let ConvertedTensor { format, shape: [matrices, rows, columns], offset } = *entry;
        let format = Format::from_gguf_id(format).ok_or_else(|| Problem::Unsupported(format!("the type {format}")))?;
        if entry.shape.contains(&0) || !columns.is_multiple_of(format.block_weights()) {
            return Err(damaged(format_args!("{:?} is no shape of {format}", entry.shape)));
        }
        let matrix_bytes = rows.saturating_mul(format.row_bytes(columns));
        bytes_at(&self.file, offset..matrices.saturating_mul(matrix_bytes).saturating_add(offset))?;
        Ok((format, matrix_bytes))
    }

    /// Tensors that shared their bytes could make a small file call for any amount of memory.
    fn check_sizes(&self) -> Result<(), Problem> {
        let mut room = self.file.bytes().len();
        for entry in self.tensors.values() {
            let bytes = entry.shape[0] * self.measure(entry)?.1;
            room = room.checked_sub(bytes).ok_or_else(|| damaged("its tensors overlap"))?;
        }
        Ok(())
    }

    fn locate(&self, entry: &ConvertedTensor) -> Result<(Format, Vec<Extent>), Problem> {
        let (format, bytes) = self.measure(entry)?;
        Ok((format, (0..entry.shape[0]).map(|matrix| self.extent(entry.offset + matrix * bytes)).collect()))
    }

    fn extent(&self, offset: usize) -> Extent {
        Extent::new(&self.file, offset)
    }
}

pub(super) fn open(file: &Arc<MappedFile>) -> Result<Checkpoint, CheckpointError> {
    let path = file.path();
    let here = |problem: Problem| problem.at(file.path());
    let documents = documents(file).map_err(here)?;
    for range in documents.values() {
        bytes_at(file, range.clone()).map_err(here)?;
    }
    let settings = match documents.get(GGUF_METADATA) {
        Some(range) => CheckpointConfig::Gguf(Metadata::embedded(file, range.start).map_err(here)?),
        None if documents.contains_key(LLAMA2C) => CheckpointConfig::Llama2c(Config::read(&path.join(LLAMA2C))?),
        None => CheckpointConfig::Config(Config::read(&path.join(Config::NAME))?),
    };
    let contents = documents.get(CONTENTS).ok_or_else(|| here(damaged("it lists no tensors")))?;
    let contents: TensorIndex = parse(file, contents.clone()).map_err(here)?;
    let converted = ConvertedTensors { file: Arc::clone(file), tensors: contents.tensors };
    converted.check_sizes().map_err(here)?;
    let mut original = StoredTensors::new();
    for (name, shape) in contents.original {
        let (format, start) = match contents.settings.get(&name) {
            Some(entry) if entry.shape[..2] == [1, 1] && shape == entry.shape[2..] => {
                let (format, extents) = converted.locate(entry).map_err(here)?;
                (Ok(format), extents[0].clone())
            }
            _ => (Err("absent".to_owned()), converted.extent(0)),
        };
        tensors::insert(&mut original, &name, StoredTensor { shape, format, start }).map_err(here)?;
    }
    Ok(Checkpoint { converted: Some(converted), ..Checkpoint::new(path, settings, Some(original)) })
}
