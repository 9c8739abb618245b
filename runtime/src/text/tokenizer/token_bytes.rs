//! The table from token ids to bytes, and the byte-level and SentencePiece spellings of bytes.

use std::ops::Range;

use base64::{Engine, prelude::BASE64_STANDARD};
use tokenizers::models::bpe::BpeConfig;
use tokenizers::vocab::AddedToken;

use super::METASPACE;

/// The bytes that each token decodes to.
pub(super) struct TokenBytes {
    bytes: Vec<u8>,
    /// By token id. Those of control tokens are empty.
    ranges: Vec<Range<usize>>,
}

impl TokenBytes {
    pub fn new(vocabulary: usize, bpe: &BpeConfig, added: &[(u32, AddedToken)]) -> Self {
        let mut table = Self { bytes: Vec::new(), ranges: vec![0..0; vocabulary] };
        for (spelling, &id) in &bpe.vocab {
            table.set(id, |bytes| match fallback_byte(spelling) {
                _ if bpe.byte_level => unspell_bytes(spelling, bytes),
                Some(byte) if bpe.byte_fallback => bytes.push(byte),
                _ => bytes.extend(spelling.replace(METASPACE, " ").bytes()),
            });
        }
        for (id, token) in added {
            table.set(*id, |bytes| match token.special {
                true => {}
                false if bpe.byte_level => bytes.extend(token.content.bytes()),
                false => bytes.extend(token.content.replace(METASPACE, " ").bytes()),
            });
        }
        table
    }

    fn set(&mut self, id: u32, write: impl FnOnce(&mut Vec<u8>)) {
        let start = self.bytes.len();
        write(&mut self.bytes);
        self.ranges[id as usize] = start..self.bytes.len();
    }

    pub fn len(&self) -> usize {
        self.ranges.len()
    }

    /// Empty for an id past the vocabulary.
    pub fn get(&self, id: u32) -> &[u8] {
        self.ranges.get(id as usize).map_or(&[], |range| &self.bytes[range.clone()])
    }
}

/// The byte of a SentencePiece token such as `<0x0A>`.
pub(super) fn fallback_byte(spelling: &str) -> Option<u8> {
    u8::from_str_radix(spelling.strip_prefix("<0x")?.strip_suffix('>')?, 16).ok()
}

/// The byte-level spelling of a token that is given in base64.
pub(super) fn spell_base64(token: &str) -> Option<String> {
    Some(BASE64_STANDARD.decode(token).ok()?.into_iter().map(spell_byte).collect())
}

/// GPT-2's alphabet spells a printable Latin-1 byte as itself, and the other 68 in order from U+0100.
fn spell_byte(byte: u8) -> char {
    let code = match u32::from(byte) {
        low @ ..=0x20 => low + 0x100,
        middle @ 0x7f..=0xa0 => middle - 0x7f + 0x121,
        0xad => 0x143,
        printable => printable,
    };
    char::from_u32(code).expect("it is below the surrogates")
}

/// Undoes [`spell_byte`].
fn unspell_bytes(spelling: &str, bytes: &mut Vec<u8>) {
    for letter in spelling.chars() {
        match u32::from(letter) {
            code @ ..=0xff => bytes.push(code as u8),
            code @ 0x100..=0x120 => bytes.push((code - 0x100) as u8),
            code @ 0x121..=0x142 => bytes.push((code - 0x121 + 0x7f) as u8),
            0x143 => bytes.push(0xad),
            _ => bytes.extend(letter.encode_utf8(&mut [0; 4]).bytes()),
        }
    }
}
