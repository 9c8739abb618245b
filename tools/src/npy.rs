//! Writes a matrix of `f32` values in NumPy's `.npy` format, a row at a time.

use std::{
    fs::File,
    io::{self, BufWriter, Write},
    path::Path,
};

/// The format's mark, and its version 1.0.
const MAGIC: &[u8] = b"\x93NUMPY\x01\x00";
const ALIGNMENT: usize = 64;

/// Starts the file. The caller writes the values, in this machine's byte order.
pub fn create(path: &Path, rows: usize, columns: usize) -> io::Result<BufWriter<File>> {
    let order = if cfg!(target_endian = "little") { '<' } else { '>' };
    let fields = format!("{{'descr': '{order}f4', 'fortran_order': False, 'shape': ({rows}, {columns}), }}");
    let before = MAGIC.len() + size_of::<u16>();
    let length = (before + fields.len() + 1).next_multiple_of(ALIGNMENT) - before;
    let mut file = BufWriter::new(File::create(path)?);
    file.write_all(MAGIC)?;
    file.write_all(&(length as u16).to_le_bytes())?;
    writeln!(file, "{fields:width$}", width = length - 1)?;
    Ok(file)
}
