//! Writes a matrix of `f32` values in NumPy's `.npy` format, a row at a time.

use std::{
    fs::File,
    io::{self, BufWriter, Read, Write},
    path::{Path, PathBuf},
};

use tempfile::NamedTempFile;

const MAGIC: &[u8; 6] = b"\x93NUMPY";
const VERSION: [u8; 2] = [1, 0];
const ALIGNMENT: usize = 64;

/// A file in the making. It takes its name only once it is whole.
pub struct Writer {
    draft: BufWriter<NamedTempFile>,
    path: PathBuf,
}

impl Writer {
    /// Only another `.npy` file may be replaced, so that a slip of the hand cannot cost a model.
    pub fn create(path: &Path, rows: usize, columns: usize) -> io::Result<Self> {
        if path.exists() && !is_npy_or_empty(path)? {
            return Err(io::Error::other("it exists and is not a .npy file, so it is left as it is"));
        }
        let folder = path.parent().ok_or(io::ErrorKind::InvalidFilename)?;
        let mut draft = BufWriter::new(tempfile::Builder::new().make_in(folder, |path| File::create_new(path))?);
        let order = if cfg!(target_endian = "little") { '<' } else { '>' };
        let fields = format!("{{'descr': '{order}f4', 'fortran_order': False, 'shape': ({rows}, {columns}), }}");
        let before = MAGIC.len() + VERSION.len() + size_of::<u16>();
        let length = (before + fields.len() + 1).next_multiple_of(ALIGNMENT) - before;
        draft.write_all(&[&MAGIC[..], &VERSION, &(length as u16).to_le_bytes()].concat())?;
        writeln!(draft, "{fields:width$}", width = length - 1)?;
        Ok(Writer { draft, path: path.to_owned() })
    }

    pub fn write_row(&mut self, values: &[f32]) -> io::Result<()> {
        self.draft.write_all(bytemuck::cast_slice(values))
    }

    pub fn finish(self) -> io::Result<()> {
        self.draft.into_inner()?.persist(self.path)?;
        Ok(())
    }
}

fn is_npy_or_empty(path: &Path) -> io::Result<bool> {
    let mut start = Vec::new();
    Ok(path.is_file() && (File::open(path)?.take(MAGIC.len() as u64).read_to_end(&mut start)? == 0 || start == MAGIC))
}
