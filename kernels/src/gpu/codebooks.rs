//! The codebooks (llama.cpp's grids) of the IQ1, IQ2 and IQ3 formats, as the CUDA and WGSL kernels read them.
//!
//! An entry has a byte for each of its four or eight weights, so looking one up is a single load. All the books lie in
//! one table, which is small enough to stay in a card's nearest cache.

use bytemuck::cast_slice;

use crate::{
    Format::{self, IQ1_M, IQ1_S, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS},
    cpu::unpack::{IQ1_BOOK, IQ2_S_BOOK, IQ2_XS_BOOK, IQ2_XXS_BOOK, IQ3_S_BOOK, IQ3_XXS_BOOK},
};

/// The table of weight patterns that some formats' codes index.
struct Codebook {
    formats: &'static [Format],
    /// The number of a level, for each weight of each entry.
    digits: &'static [u8],
    /// The byte that the kernels get for each level.
    levels: &'static [u8],
}

/// -1, 0 and 1 shifted down by an eighth, counted in eighths, and raised by 128.
const IQ1_LEVELS: &[u8] = &[119, 127, 135];
const IQ2_LEVELS: &[u8] = &[8, 25, 43];

fn books() -> [Codebook; 6] {
    [
        Codebook { formats: &[IQ1_S, IQ1_M], digits: cast_slice(&IQ1_BOOK), levels: IQ1_LEVELS },
        Codebook { formats: &[IQ2_XXS], digits: cast_slice(&IQ2_XXS_BOOK), levels: IQ2_LEVELS },
        Codebook { formats: &[IQ2_XS], digits: cast_slice(&IQ2_XS_BOOK), levels: IQ2_LEVELS },
        Codebook { formats: &[IQ2_S], digits: cast_slice(&IQ2_S_BOOK), levels: IQ2_LEVELS },
        Codebook { formats: &[IQ3_XXS], digits: cast_slice(&IQ3_XXS_BOOK), levels: &[4, 12, 20, 28, 36, 44, 52, 62] },
        Codebook { formats: &[IQ3_S], digits: cast_slice(&IQ3_S_BOOK), levels: &[1, 3, 5, 7, 9, 11, 13, 15] },
    ]
}

/// The table of all the books.
pub fn codebooks() -> Vec<u8> {
    books().iter().flat_map(|book| book.digits.iter().map(|&digit| book.levels[usize::from(digit)])).collect()
}

/// The size of [`codebooks`].
pub fn codebooks_bytes() -> usize {
    books().iter().map(|book| book.digits.len()).sum()
}

/// The byte of [`codebooks`] at which a format's book starts, if it has one.
pub fn codebook_offset(format: Format) -> Option<usize> {
    let books = books();
    let index = books.iter().position(|book| book.formats.contains(&format))?;
    Some(books[..index].iter().map(|book| book.digits.len()).sum())
}
