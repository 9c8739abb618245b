//! Decodes the values of a GGUF header, checking every length against the file's size.

use super::{GgufArray, GgufValue};
use crate::checkpoint::{
    Problem,
    file::expect_size,
    limits::{MAX_ARRAY_ITEMS, MAX_HEADER_BYTES, MAX_NAME_BYTES, at_most},
};

const STRING: u32 = 8;
const ARRAY: u32 = 9;

/// A bounds-checked cursor over a GGUF header.
#[derive(Clone, Copy)]
pub(super) struct HeaderReader<'a> {
    pub bytes: &'a [u8],
    pub position: usize,
    start: usize,
}

impl<'a> HeaderReader<'a> {
    pub fn new(bytes: &'a [u8], position: usize) -> Self {
        HeaderReader { bytes, position, start: position }
    }

    /// Fails unless `count` more bytes follow.
    pub fn expect(&self, count: u64) -> Result<(), Problem> {
        expect_size(self.bytes, count.saturating_add(self.position as u64))
    }

    fn take(&mut self, count: u64) -> Result<&'a [u8], Problem> {
        at_most("header size", count.saturating_add((self.position - self.start) as u64), MAX_HEADER_BYTES)?;
        self.expect(count)?;
        let taken = &self.bytes[self.position..][..count as usize];
        self.position += taken.len();
        Ok(taken)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], Problem> {
        Ok(self.take(N as u64)?.try_into().expect("N bytes were taken"))
    }

    pub fn u32(&mut self) -> Result<u32, Problem> {
        self.array().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Result<u64, Problem> {
        self.array().map(u64::from_le_bytes)
    }

    fn string(&mut self) -> Result<&'a [u8], Problem> {
        let length = self.u64()?;
        self.take(length)
    }

    pub fn name(&mut self) -> Result<&'a str, Problem> {
        let length = self.u64()?;
        at_most("name length", length, MAX_NAME_BYTES)?;
        str::from_utf8(self.take(length)?)
            .map_err(|_| Problem::Invalid("a name in the GGUF header is not UTF-8".into()))
    }

    /// A type, then a value of that type.
    pub fn tagged_value(&mut self) -> Result<GgufValue<'a>, Problem> {
        let kind = self.u32()?;
        self.value(kind)
    }

    pub fn value(&mut self, kind: u32) -> Result<GgufValue<'a>, Problem> {
        Ok(match kind {
            0 => GgufValue::Integer(u8::from_le_bytes(self.array()?).into()),
            1 => GgufValue::Integer(i8::from_le_bytes(self.array()?).into()),
            2 => GgufValue::Integer(u16::from_le_bytes(self.array()?).into()),
            3 => GgufValue::Integer(i16::from_le_bytes(self.array()?).into()),
            4 => GgufValue::Integer(self.u32()?.into()),
            5 => GgufValue::Integer(i32::from_le_bytes(self.array()?).into()),
            6 => GgufValue::Float(f32::from_le_bytes(self.array()?).into()),
            7 => GgufValue::Bool(self.array()? != [0]),
            STRING => GgufValue::String(self.string()?),
            ARRAY => GgufValue::Array(self.items()?),
            10 => GgufValue::Integer(self.u64()?.into()),
            11 => GgufValue::Integer(i64::from_le_bytes(self.array()?).into()),
            12 => GgufValue::Float(f64::from_le_bytes(self.array()?)),
            _ => return Err(Problem::Invalid(format!("the GGUF header has a value of unknown type {kind}"))),
        })
    }

    fn items(&mut self) -> Result<GgufArray<'a>, Problem> {
        let kind = self.u32()?;
        let length = self.u64()?;
        if kind == ARRAY {
            return Err(Problem::Unsupported("an array of arrays in GGUF metadata".into()));
        }
        at_most("array length", length, MAX_ARRAY_ITEMS)?;
        let (length, start) = (length as usize, self.position);
        for _ in 0..length {
            self.value(kind)?;
        }
        Ok(GgufArray { kind, length, bytes: &self.bytes[start..self.position] })
    }
}
