//! Reads stored tensors by name, checking their shapes. For a configuration alone, it supposes them.

use std::collections::HashSet;

use offload_backends::Extent;
use offload_kernels::{Format, Weight};

use super::{
    names::Container,
    repack,
    stack::{Form, Place, Stack},
};
use crate::checkpoint::{Problem, StoredTensor, StoredTensors, gguf::wide_q2_0};

/// What a configuration says of how weights are stored.
#[derive(Clone, Debug)]
pub(super) struct Storage {
    pub dtype: Format,
    pub quantization: Option<Quantization>,
    /// The modules that are not quantized.
    pub kept: Vec<ModulePattern>,
}

/// A module's name, cut where it has a `*`.
#[derive(Clone, Debug)]
pub(super) struct ModulePattern(Vec<String>);

impl ModulePattern {
    pub fn new(module: &str) -> Self {
        ModulePattern(format!("{module}.").split('*').filter(|part| !part.is_empty()).map(String::from).collect())
    }

    fn covers(&self, tensor: &str) -> bool {
        // Most parts are absent, which `contains` tells much sooner than `split_once`.
        let after = |rest, part: &String| str::contains(rest, part).then(|| Some(rest.split_once(part)?.1))?;
        self.0.iter().try_fold(tensor, after).is_some()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Quantization {
    /// With a scale for each tile, or else for each matrix.
    Fp8 { tile: Option<[usize; 2]> },
    /// Of the experts.
    Mxfp4,
}

impl Storage {
    pub const UNSTATED: Storage = Storage { dtype: Format::BF16, quantization: None, kept: Vec::new() };

    /// The tile of a matrix that has scales.
    fn tile(&self, matrix: [usize; 2]) -> [usize; 2] {
        if let Some(Quantization::Fp8 { tile: Some(tile) }) = self.quantization { tile } else { matrix }
    }

    fn keeps(&self, name: &str) -> bool {
        self.kept.iter().any(|module| module.covers(name))
    }
}

/// A stored stack of matrices.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub matrices: usize,
    pub rows: usize,
    pub columns: usize,
}

pub(super) struct Source<'a> {
    pub container: &'static Container,
    pub storage: Storage,
    pub stored: Option<&'a StoredTensors>,
    pub used: HashSet<&'a str>,
}

impl<'a> Source<'a> {
    pub fn has(&self, name: &str) -> bool {
        self.stored.is_some_and(|stored| stored.contains_key(name))
    }

    /// The matrices of `name`, with any scales. `is_quantized` is whether a `quantization_config` would cover them.
    pub fn read(&mut self, name: &str, shape: Shape, is_quantized: bool) -> Result<Stack, Problem> {
        let Shape { matrices, rows, columns } = shape;
        let Some(tensor) = self.find(name, &[matrices, rows, columns])? else {
            let is_fp8 = matches!(self.storage.quantization, Some(Quantization::Fp8 { .. }));
            let tile =
                (is_fp8 && is_quantized && !self.storage.keeps(name)).then(|| self.storage.tile([rows, columns]));
            let format = if tile.is_some() { Format::F8_E4M3 } else { self.storage.dtype };
            return Ok(Stack {
                form: Form { format, rows, columns, scale_tile: tile },
                place: Place::Stored(Vec::new()),
            });
        };
        // A dimension of one may hide that the stored rows, along which blocks run, are not the wanted ones.
        let has_wanted_rows = tensor.shape.last() == Some(&columns);
        let format = match &tensor.format {
            Ok(format) if !format.is_integer() || has_wanted_rows => *format,
            Ok(format) => return Err(unsupported_type(format.name(), name)),
            Err(kind) if kind == wide_q2_0::NAME && has_wanted_rows && columns.is_multiple_of(wide_q2_0::WEIGHTS) => {
                let blocks = spaced(tensor, matrices, rows * columns / wide_q2_0::WEIGHTS * wide_q2_0::BYTES);
                return Ok(repack::wide_q2_0(name, blocks, [rows, columns]));
            }
            Err(kind) => return Err(unsupported_type(kind, name)),
        };
        let form = Form { format, rows, columns, scale_tile: None };
        self.with_scales(
            name,
            matrices,
            Stack { form, place: spaced(tensor, matrices, rows * format.row_bytes(columns)) },
        )
    }

    fn with_scales(&mut self, name: &str, matrices: usize, stack: Stack) -> Result<Stack, Problem> {
        let Form { format, rows, columns, .. } = stack.form;
        let module = name.strip_suffix(".weight").unwrap_or(name);
        let names = || self.container.scales.iter().map(|ending| format!("{module}{ending}"));
        // GGUF leaves out a scale of one. Elsewhere, reading the usual name says that it is missing.
        let needed = format == Format::F8_E4M3 && self.container.any.is_none();
        let may_have = matches!(format, Format::F8_E4M3 | Format::NVFP4);
        let found = names().find(|name| may_have && self.has(name)).or_else(|| names().find(|_| needed));
        let Some(scales_name) = found else { return Ok(stack) };

        let tile = self.storage.tile([rows, columns]);
        if !Weight::takes_scales(format, columns, tile) {
            return Err(Problem::Unsupported(format!("a scale for each {tile:?} of tensor `{name}`")));
        }
        let form = Form { scale_tile: Some(tile), ..stack.form };
        let [rows, columns] = form.tiles().expect("it has a tile");
        let scales = self.read(&scales_name, Shape { matrices, rows, columns }, false)?.widened();
        let join = |from: Vec<Vec<Extent>>| {
            let scaled = |(matrix, scales): (&Extent, &Extent)| Extent {
                scales: Some((scales.file.clone(), scales.offset)),
                ..matrix.clone()
            };
            from[0].iter().zip(&from[1]).map(scaled).collect()
        };
        Ok(Stack { form, place: Place::arranged(vec![stack.place, scales.place], join) })
    }

    /// The MXFP4 matrices whose codes and exponents are stored under `name` and two endings.
    /// `turns` is as for [`repack::mxfp4`].
    pub fn read_packed(&mut self, name: &str, shape: Shape, turns: [usize; 2]) -> Result<Stack, Problem> {
        let Shape { matrices, rows, columns } = shape;
        let block = Format::MXFP4.block_weights();
        if !columns.is_multiple_of(block) {
            return Err(Problem::Invalid(format!("tensor `{name}` has rows of {columns}, not whole MXFP4 blocks")));
        }
        let mut part = |ending: &str, bytes: usize| {
            let name = format!("{name}_{ending}");
            match self.find(&name, &[matrices, rows, columns / block, bytes])? {
                None => Ok(Place::Stored(Vec::new())),
                Some(tensor) if tensor.format == Err("U8".into()) => {
                    Ok(spaced(tensor, matrices, rows * columns / block * bytes))
                }
                Some(_) => Err(Problem::Invalid(format!("tensor `{name}` does not hold bytes"))),
            }
        };
        Ok(repack::mxfp4(part("blocks", repack::CODE_BYTES)?, part("scales", 1)?, [rows, columns], turns))
    }

    /// `None` if there are no files.
    fn find(&mut self, name: &str, expected: &[usize]) -> Result<Option<&'a StoredTensor>, Problem> {
        let Some(stored) = self.stored else { return Ok(None) };
        let (name, tensor) =
            stored.get_key_value(name).ok_or_else(|| Problem::Invalid(format!("tensor `{name}` is missing")))?;
        self.used.insert(name);
        // Containers differ in where they put dimensions of one.
        let significant = |shape: &[usize]| shape.iter().copied().filter(|&size| size != 1).collect::<Vec<_>>();
        let (found, expected) = (&tensor.shape, significant(expected));
        if significant(found) != expected {
            return Err(Problem::Invalid(format!(
                "tensor `{name}` has the shape {found:?}, but the settings call for {expected:?}"
            )));
        }
        Ok(Some(tensor))
    }
}

fn unsupported_type(kind: &str, name: &str) -> Problem {
    Problem::Unsupported(format!("the type {kind} of tensor `{name}`"))
}

/// The starts of a tensor's matrices.
fn spaced(tensor: &StoredTensor, matrices: usize, bytes: usize) -> Place {
    let start = &tensor.start;
    Place::Stored((0..matrices).map(|index| Extent::new(&start.file, start.offset + index * bytes)).collect())
}
