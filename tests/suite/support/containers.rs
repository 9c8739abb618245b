//! Rewrites a fixture's GGUF or safetensors file, to make damaged files and the layouts of older converters.

use std::{collections::BTreeMap, fs, path::Path};

use offload::internals::checkpoint::gguf::{Gguf, GgufValue};
use safetensors::{SafeTensors, tensor::TensorView};
use tempfile::NamedTempFile;

use super::fixtures::path;

const ALIGNMENT: usize = 32;

/// A tensor of a GGUF file, as stored.
#[derive(Clone)]
pub struct GgufTensor {
    pub shape: Vec<usize>,
    /// Its `ggml_type` number.
    pub kind: u32,
    pub bytes: Vec<u8>,
}

impl GgufTensor {
    pub fn floats(shape: &[usize], values: &[f32]) -> GgufTensor {
        GgufTensor { shape: shape.to_vec(), kind: 0, bytes: bytemuck::cast_slice(values).to_vec() }
    }
}

/// A GGUF file in memory, whose keys and tensors a test can change and write out.
pub struct GgufFile {
    /// Each value as stored, its type first.
    pub keys: BTreeMap<String, Vec<u8>>,
    pub tensors: BTreeMap<String, GgufTensor>,
}

fn string(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_le_bytes(), bytes].concat()
}

/// A metadata value's type number and bytes.
fn encode(value: GgufValue<'_>) -> (u32, Vec<u8>) {
    match value {
        GgufValue::Integer(number) => (11, (number as i64).to_le_bytes().into()),
        GgufValue::Float(number) => (12, number.to_le_bytes().into()),
        GgufValue::Bool(flag) => (7, vec![flag.into()]),
        GgufValue::String(bytes) => (8, string(bytes)),
        GgufValue::Array(array) => {
            let (kinds, items): (Vec<u32>, Vec<_>) = array.iter().map(encode).unzip();
            (9, [&kinds[0].to_le_bytes()[..], &(items.len() as u64).to_le_bytes(), &items.concat()].concat())
        }
    }
}

impl GgufFile {
    pub fn read(fixture: &str) -> GgufFile {
        let Gguf { metadata, tensors } = Gguf::open(&path(fixture)).unwrap();
        let mut file = GgufFile { keys: BTreeMap::new(), tensors: BTreeMap::new() };
        for key in metadata.keys() {
            file.set(key, metadata.value(key).unwrap());
        }
        for (name, tensor) in tensors {
            let count: usize = tensor.shape.iter().product();
            // The only other type in the fixtures is I32.
            let (kind, size) =
                tensor.format.map_or((26, 4 * count), |format| (format.gguf_id(), format.row_bytes(count)));
            let bytes = tensor.start.file.bytes()[tensor.start.offset..][..size].into();
            file.tensors.insert(name, GgufTensor { shape: tensor.shape, kind, bytes });
        }
        file
    }

    pub fn set(&mut self, key: &str, value: GgufValue<'_>) {
        let (kind, bytes) = encode(value);
        self.keys.insert(key.to_owned(), [&kind.to_le_bytes()[..], &bytes].concat());
    }

    pub fn write(&self, path: &Path) {
        let counts = [self.tensors.len(), self.keys.len()].map(|count| (count as u64).to_le_bytes());
        let (mut head, mut data) = ([&b"GGUF\x03\0\0\0"[..], &counts[0], &counts[1]].concat(), Vec::new());
        for (key, value) in &self.keys {
            head.extend(string(key.as_bytes()).iter().chain(value));
        }
        for (name, GgufTensor { shape, kind, bytes }) in &self.tensors {
            head.extend(string(name.as_bytes()).into_iter().chain((shape.len() as u32).to_le_bytes()));
            head.extend(shape.iter().rev().flat_map(|&size| (size as u64).to_le_bytes()));
            head.extend(kind.to_le_bytes().into_iter().chain((data.len() as u64).to_le_bytes()));
            data.extend(bytes);
            data.resize(data.len().next_multiple_of(ALIGNMENT), 0);
        }
        head.resize(head.len().next_multiple_of(ALIGNMENT), 0);
        fs::write(path, [head, data].concat()).unwrap();
    }
}

/// A temporary copy of a GGUF fixture, after `edit`.
pub fn edited_gguf(fixture: &str, edit: impl FnOnce(&mut GgufFile)) -> NamedTempFile {
    let (mut gguf, file) = (GgufFile::read(fixture), NamedTempFile::new().unwrap());
    edit(&mut gguf);
    gguf.write(file.path());
    file
}

/// Changes the values of one `f32` tensor of a folder.
pub fn edit_tensor(folder: &Path, name: &str, edit: impl FnOnce(&mut [f32])) {
    let path = folder.join("model.safetensors");
    let mut bytes = fs::read(&path).unwrap();
    let (header_bytes, header) = SafeTensors::read_metadata(&bytes).unwrap();
    let (start, end) = header.info(name).unwrap().data_offsets;
    let stored = &mut bytes[size_of::<u64>() + header_bytes..][start..end];
    let mut values: Vec<f32> = bytemuck::pod_collect_to_vec(stored);
    edit(&mut values);
    stored.copy_from_slice(bytemuck::cast_slice(&values));
    fs::write(&path, bytes).unwrap();
}

/// Stores each tensor of a folder under the names that `names` gives for its own.
pub fn rename_tensors(folder: &Path, names: impl Fn(&str) -> Vec<String>) {
    let path = folder.join("model.safetensors");
    let bytes = fs::read(&path).unwrap();
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
    let renamed: Vec<(String, &TensorView<'_>)> =
        tensors.iter().flat_map(|(name, view)| names(name).into_iter().map(move |name| (name, view))).collect();
    fs::write(&path, safetensors::serialize(renamed, None).unwrap()).unwrap();
}
