//! The keys and values of a GGUF header, borrowed from the mapped file.

use std::{collections::BTreeMap, ops::Range, path::Path, sync::Arc};

use offload_backends::MappedFile;

use super::reader::HeaderReader;
use crate::checkpoint::{
    CheckpointError, Config, Problem,
    limits::{MAX_ARRAY_ITEMS, MAX_KEYS, at_most},
};

/// A metadata value in a GGUF header.
#[derive(Clone, Copy, Debug)]
pub enum GgufValue<'a> {
    /// An integer of any width.
    Integer(i128),
    /// A float of either width.
    Float(f64),
    /// A flag.
    Bool(bool),
    /// A string, which should be UTF-8.
    String(&'a [u8]),
    /// Values of one type.
    Array(GgufArray<'a>),
}

impl GgufValue<'_> {
    /// As in [`Config`], a number that JSON lacks becomes a string.
    fn to_json(self) -> serde_json::Value {
        match self {
            GgufValue::Integer(number) => u64::try_from(number).map_or((number as i64).into(), Into::into),
            GgufValue::Float(number) if number.is_finite() => number.into(),
            GgufValue::Float(number) => number.to_string().into(),
            GgufValue::Bool(flag) => flag.into(),
            GgufValue::String(bytes) => String::from_utf8_lossy(bytes).into(),
            GgufValue::Array(array) => array.iter().map(GgufValue::to_json).collect(),
        }
    }
}

/// A GGUF metadata array, which is decoded as it is iterated.
#[derive(Clone, Copy, Debug)]
pub struct GgufArray<'a> {
    pub(super) kind: u32,
    pub(super) length: usize,
    pub(super) bytes: &'a [u8],
}

impl<'a> GgufArray<'a> {
    /// Its items, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = GgufValue<'a>> + use<'a> {
        let (kind, mut reader) = (self.kind, HeaderReader::new(self.bytes, 0));
        (0..self.length).map(move |_| reader.value(kind).expect("arrays are checked when their file is opened"))
    }
}

/// A type that a [`GgufValue`] may be read as.
pub trait FromValue<'a>: Sized {
    /// The value, if it is of this type and within its range.
    fn from_value(value: GgufValue<'a>) -> Option<Self>;
}

macro_rules! from_value {
    ($($target:ty { $($pattern:pat => $result:expr),* })*) => {$(
        impl<'a> FromValue<'a> for $target {
            fn from_value(value: GgufValue<'a>) -> Option<Self> {
                match value {
                    $($pattern => $result,)*
                    _ => None,
                }
            }
        }
    )*};
}

from_value! {
    i32 { GgufValue::Integer(number) => number.try_into().ok() }
    u32 { GgufValue::Integer(number) => number.try_into().ok() }
    usize { GgufValue::Integer(number) => number.try_into().ok() }
    f32 { GgufValue::Float(number) => Some(number as f32), GgufValue::Integer(number) => Some(number as f32) }
    bool { GgufValue::Bool(flag) => Some(flag) }
    &'a [u8] { GgufValue::String(bytes) => Some(bytes) }
    &'a str { GgufValue::String(bytes) => str::from_utf8(bytes).ok() }
}

impl<'a, T: FromValue<'a>> FromValue<'a> for Vec<T> {
    fn from_value(value: GgufValue<'a>) -> Option<Self> {
        let GgufValue::Array(array) = value else { return None };
        array.iter().map(T::from_value).collect()
    }
}

/// The key-value metadata of a GGUF file. It is cheap to clone, and keeps the file mapped.
#[derive(Clone, Debug)]
pub struct Metadata {
    file: Arc<MappedFile>,
    /// Where all keys and values are.
    span: Range<usize>,
    /// Where each value's type tag is.
    positions: Arc<BTreeMap<String, usize>>,
}

impl Metadata {
    pub(super) fn read(file: &Arc<MappedFile>, reader: &mut HeaderReader<'_>, count: u64) -> Result<Self, Problem> {
        at_most("key count", count, MAX_KEYS)?;
        let (start, mut positions) = (reader.position, BTreeMap::new());
        for _ in 0..count {
            let key = reader.name()?;
            if positions.insert(key.to_owned(), reader.position).is_some() {
                return Err(Problem::Invalid(format!("the GGUF header has `{key}` twice")));
            }
            reader.tagged_value()?;
        }
        Ok(Metadata { file: Arc::clone(file), span: start..reader.position, positions: Arc::new(positions) })
    }

    /// Reads what [`Metadata::to_embedded`] wrote into another file.
    pub(in crate::checkpoint) fn embedded(file: &Arc<MappedFile>, position: usize) -> Result<Self, Problem> {
        let mut reader = HeaderReader::new(file.bytes(), position);
        let count = reader.u64()?;
        Metadata::read(file, &mut reader, count)
    }

    /// The number of keys, and then the keys and values as GGUF stores them.
    pub(crate) fn to_embedded(&self) -> Vec<u8> {
        [&(self.positions.len() as u64).to_le_bytes(), &self.file.bytes()[self.span.clone()]].concat()
    }

    /// The file that it is in.
    pub fn path(&self) -> &Path {
        self.file.path()
    }

    /// Every key, sorted.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.positions.keys().map(String::as_str)
    }

    /// The keys that start with `architecture.`, as a JSON configuration.
    pub(crate) fn settings(&self, architecture: &str) -> Result<Config, Problem> {
        let prefix = format!("{architecture}.");
        let mut fields = serde_json::Map::new();
        let mut items = 0;
        for key in self.keys().filter(|key| key.starts_with(&prefix)) {
            let value = self.value(key).expect("the key is listed");
            items += if let GgufValue::Array(array) = value { array.length } else { 1 };
            at_most("number of items in the architecture's keys", items, MAX_ARRAY_ITEMS)?;
            fields.insert(key.to_owned(), value.to_json());
        }
        Ok(Config::new(self.path(), fields))
    }

    /// The value of `key`, whatever its type.
    pub fn value(&self, key: &str) -> Option<GgufValue<'_>> {
        let mut reader = HeaderReader::new(self.file.bytes(), *self.positions.get(key)?);
        Some(reader.tagged_value().expect("values are checked when their file is opened"))
    }

    /// The value of `key` if it is there, or an error if it is not a `T`.
    pub fn get<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<Option<T>, CheckpointError> {
        let wrong = || Problem::Invalid(format!("`{key}` has the wrong type, or is out of range")).at(self.path());
        self.value(key).map(|value| T::from_value(value).ok_or_else(wrong)).transpose()
    }

    /// The value of `key`, which must be there.
    pub fn require<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<T, CheckpointError> {
        self.get(key)?.ok_or_else(|| Problem::Invalid(format!("the GGUF header lacks `{key}`")).at(self.path()))
    }
}
