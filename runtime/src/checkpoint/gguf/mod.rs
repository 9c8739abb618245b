//! Reads GGUF files of versions 2 and 3, whole or split into numbered parts.

mod metadata;
mod names;
mod reader;
mod types;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

pub use metadata::{FromValue, GgufArray, GgufValue, Metadata};
pub(crate) use names::GgufName;
use offload_backends::{Extent, MappedFile};
use offload_kernels::Format;
use reader::HeaderReader;
pub(crate) use types::wide_q2_0;

use super::{
    CheckpointError, Problem, StoredTensor, StoredTensors, file,
    limits::{MAX_DIMENSIONS, MAX_PARTS, MAX_TENSORS, at_most},
    tensors,
};

pub(super) const MAGIC: &[u8] = b"GGUF";
const DEFAULT_ALIGNMENT: usize = 32;

/// An opened GGUF model, or a GGUF file that holds only a vocabulary.
#[derive(Debug)]
pub struct Gguf {
    /// The metadata of the first part.
    pub metadata: Metadata,
    /// The tensors of all parts.
    pub tensors: StoredTensors,
}

impl Gguf {
    /// Opens a file. If it is a part of a split model, opens all the parts.
    pub fn open(path: &Path) -> Result<Gguf, CheckpointError> {
        let mut tensors = StoredTensors::new();
        let mut metadata = read_part(&file::map(path)?, &mut tensors)?;
        let parts = metadata.get::<usize>("split.count")?.unwrap_or(1);
        at_most("part count", parts, MAX_PARTS).map_err(|problem| problem.at(path))?;
        if parts > 1 {
            let opened: usize = metadata.require("split.no")?;
            for index in (0..parts).filter(|&index| index != opened) {
                let part = read_part(&file::map_part(&sibling(path, opened, index, parts)?)?, &mut tensors)?;
                if part.get("split.no")? != Some(index) {
                    return Err(
                        Problem::Invalid(format!("this is not part {} of the model", index + 1)).at(part.path())
                    );
                }
                if index == 0 {
                    metadata = part;
                }
            }
        }
        Ok(Gguf { metadata, tensors })
    }
}

/// The path of part `index`, given that of part `opened`.
fn sibling(path: &Path, opened: usize, index: usize, parts: usize) -> Result<PathBuf, CheckpointError> {
    let suffix = |index: usize| format!("-{:05}-of-{parts:05}.gguf", index.saturating_add(1));
    let stem = path.file_name().and_then(|name| name.to_str()?.strip_suffix(&suffix(opened)));
    stem.map(|stem| path.with_file_name(stem.to_owned() + &suffix(index))).ok_or_else(|| {
        let advice = format!("this is one of {parts} parts, so its name must end in `{}`", suffix(opened));
        Problem::Invalid(advice).at(path)
    })
}

fn read_part(file: &Arc<MappedFile>, tensors: &mut StoredTensors) -> Result<Metadata, CheckpointError> {
    let mut reader = HeaderReader::new(file.bytes(), MAGIC.len());
    let here = |problem: Problem| problem.at(file.path());
    let (tensor_count, key_count) = read_counts(&mut reader).map_err(here)?;
    let metadata = Metadata::read(file, &mut reader, key_count).map_err(here)?;
    let alignment = metadata.get("general.alignment")?.unwrap_or(DEFAULT_ALIGNMENT);
    read_tensors(file, &mut reader, tensor_count, alignment, tensors).map_err(here)?;
    Ok(metadata)
}

/// Whether `start`, the first bytes of a GGUF file, is too short to hold the whole header.
pub(crate) fn lacks_header(start: &[u8]) -> bool {
    matches!(skip_header(&mut HeaderReader::new(start, MAGIC.len())), Err(Problem::Truncated { .. }))
}

fn skip_header(reader: &mut HeaderReader<'_>) -> Result<(), Problem> {
    let (tensor_count, key_count) = read_counts(reader)?;
    for _ in 0..key_count {
        reader.name()?;
        reader.tagged_value()?;
    }
    for _ in 0..tensor_count {
        TensorInfo::read(reader)?;
    }
    Ok(())
}

fn read_counts(reader: &mut HeaderReader<'_>) -> Result<(u64, u64), Problem> {
    if !reader.bytes.starts_with(MAGIC) {
        return Err(Problem::Invalid("this is not a GGUF file".into()));
    }
    match reader.u32()? {
        2 | 3 => Ok((reader.u64()?, reader.u64()?)),
        version if matches!(version.swap_bytes(), 2 | 3) => Err(Problem::Unsupported("big-endian GGUF".into())),
        version => Err(Problem::Unsupported(format!("GGUF version {version}"))),
    }
}

/// A tensor's name, shape, type and offset, as the GGUF header lists them.
struct TensorInfo<'a> {
    name: &'a str,
    shape: Vec<usize>,
    format: Result<Format, String>,
    /// From the start of the data.
    offset: u64,
}

impl<'a> TensorInfo<'a> {
    fn read(reader: &mut HeaderReader<'a>) -> Result<Self, Problem> {
        let name = reader.name()?;
        let dimensions = reader.u32()?;
        at_most("dimension count", dimensions, MAX_DIMENSIONS)?;
        let mut shape = (0..dimensions).map(|_| Ok(reader.u64()? as usize)).collect::<Result<Vec<_>, Problem>>()?;
        shape.reverse();
        Ok(TensorInfo { name, shape, format: types::format(reader.u32()?), offset: reader.u64()? })
    }

    /// Its size, taken as zero if its type is unknown.
    fn bytes(&self) -> Result<u64, Problem> {
        let (&columns, outer) = self.shape.split_last().unwrap_or((&1, &[]));
        let row_bytes = match &self.format {
            Ok(format) if columns.is_multiple_of(format.block_weights()) => format.row_bytes(columns),
            Ok(format) => {
                let name = self.name;
                return Err(Problem::Invalid(format!(
                    "tensor `{name}` has rows of {columns}, not whole {format} blocks"
                )));
            }
            Err(kind) if kind == wide_q2_0::NAME => columns / wide_q2_0::WEIGHTS * wide_q2_0::BYTES,
            Err(_) => 0,
        };
        Ok(outer.iter().fold(row_bytes as u64, |bytes, &factor| bytes.saturating_mul(factor as u64)))
    }
}

/// Detects type numbers that a fork of llama.cpp uses for another format, from the gaps between tensors' offsets.
fn recognize_forks(entries: &mut [TensorInfo<'_>], alignment: u64) -> Result<(), Problem> {
    entries.sort_by_key(|entry| entry.offset);
    for (format, size, meaning) in types::OTHER_MEANINGS {
        let mut is_forked = false;
        for pair in entries.windows(2).filter(|pair| pair[0].format == Ok(format)) {
            let padded = pair[0].bytes()?.checked_next_multiple_of(alignment).unwrap_or(u64::MAX);
            is_forked |= (pair[1].offset - pair[0].offset).cmp(&padded) == size;
        }
        for entry in entries.iter_mut() {
            if is_forked && entry.format == Ok(format) {
                entry.format = Err(meaning.to_owned());
            }
        }
    }
    Ok(())
}

/// Where the last of these entries, which are sorted by offset, ends.
///
/// Tensors that shared their bytes could make a small file call for any amount of memory.
fn data_bytes(entries: &[TensorInfo<'_>]) -> Result<u64, Problem> {
    let mut end = 0;
    for entry in entries {
        let bytes = entry.bytes()?;
        if bytes > 0 && entry.offset < end {
            return Err(Problem::Invalid(format!("tensor `{}` overlaps another", entry.name)));
        }
        end = end.max(entry.offset.saturating_add(bytes));
    }
    Ok(end)
}

fn read_tensors(
    file: &Arc<MappedFile>,
    reader: &mut HeaderReader<'_>,
    count: u64,
    alignment: usize,
    tensors: &mut StoredTensors,
) -> Result<(), Problem> {
    if !alignment.is_power_of_two() {
        return Err(Problem::Invalid(format!("`general.alignment` is {alignment}, not a power of two")));
    }
    at_most("tensor count", count, MAX_TENSORS)?;
    let mut entries = (0..count).map(|_| TensorInfo::read(reader)).collect::<Result<Vec<_>, _>>()?;
    recognize_forks(&mut entries, alignment as u64)?;
    reader.position = reader.position.next_multiple_of(alignment);
    if !entries.is_empty() {
        reader.expect(data_bytes(&entries)?)?;
    }
    for TensorInfo { name, shape, format, offset } in entries {
        let start = Extent::new(file, reader.position + offset as usize);
        tensors::insert(tensors, name, StoredTensor { shape, format, start })?;
    }
    Ok(())
}
