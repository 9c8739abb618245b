//! Reads stored tensors by name, and checks their shapes. Without weight files, it infers them from `config.json`.

use super::*;
use crate::checkpoint::{StoredTensor, gguf::wide_q2_0};

/// The type of scales that have only an exponent.
const POWERS_OF_TWO: &str = "F8_E8M0";

impl<'a> TensorBinder<'a> {
    pub(super) fn has(&self, name: &str) -> bool {
        self.stored.is_some_and(|stored| stored.contains_key(name))
    }

    pub(super) fn has_shape(&self, name: &str, shape: &[usize]) -> bool {
        self.stored.and_then(|stored| stored.get(name)).is_some_and(|tensor| tensor.shape == shape)
    }

    /// The matrices of `name`, with any scales. `is_quantized` is whether a `quantization_config` would cover them.
    pub(super) fn read(&mut self, name: &str, shape: [usize; 3], is_quantized: bool) -> Result<MatrixStack> {
        let stack = self.read_unscaled(name, shape, is_quantized)?;
        if self.stored.is_some() { self.with_scales(name, shape[0], stack) } else { Ok(stack) }
    }

    /// A matrix whose rows may be stored in several dimensions.
    pub(super) fn read_flattened(&mut self, name: &str, [rows, columns]: [usize; 2]) -> Result<MatrixStack> {
        let shape = self.stored.and_then(|stored| stored.get(name)).map_or(&[][..], |tensor| &tensor.shape);
        match shape {
            [first, rest @ ..] if (*first, rest.iter().product()) == (rows, columns) => {
                let tensor = self.find(name, shape)?.expect("it is stored");
                let format = tensor.format.clone().ok().filter(|format| !format.is_integer());
                let format = format.ok_or_else(|| Problem::Unsupported(format!("a quantized tensor `{name}`")))?;
                Ok(MatrixStack {
                    form: MatrixForm { format, rows, columns, scale_tile: None },
                    location: spaced(tensor, 1, 0),
                })
            }
            _ => self.read(name, [1, rows, columns], false),
        }
    }

    /// One shard of a table, which has no scale of its own.
    pub(super) fn read_shard(&mut self, name: &str, shape: [usize; 3]) -> Result<MatrixStack> {
        let MatrixStack { form, location } = self.read_unscaled(name, shape, true)?;
        Ok(MatrixStack { form: MatrixForm { scale_tile: None, ..form }, location })
    }

    fn read_unscaled(
        &mut self,
        name: &str,
        [matrices, rows, columns]: [usize; 3],
        is_quantized: bool,
    ) -> Result<MatrixStack> {
        let Some(tensor) = self.find(name, &[matrices, rows, columns])? else {
            let tile = (is_quantized && self.storage.is_fp8(name)).then(|| self.storage.tile([rows, columns]));
            let format = if tile.is_some() { Format::F8_E4M3 } else { self.storage.dtype };
            let form = MatrixForm { format, rows, columns, scale_tile: tile };
            return Ok(MatrixStack { form, location: Location::Stored(Vec::new()) });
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
            Err(kind) if kind == POWERS_OF_TWO && matrices == 1 => {
                return Ok(repack::powers_of_two(spaced(tensor, 1, 0), [rows, columns]));
            }
            Err(kind) => return Err(unsupported_type(kind, name)),
        };
        let form = MatrixForm { format, rows, columns, scale_tile: None };
        let location = spaced(tensor, matrices, rows * format.row_bytes(columns));
        Ok(MatrixStack { form, location })
    }

    fn with_scales(&mut self, name: &str, matrices: usize, stack: MatrixStack) -> Result<MatrixStack> {
        let MatrixForm { format, rows, columns, .. } = stack.form;
        let module = name.strip_suffix(".weight").unwrap_or(name);
        let names = || self.naming.scales.iter().map(|ending| format!("{module}{ending}"));
        // GGUF leaves out a scale of one. Elsewhere, reading the usual name says that it is missing.
        let needed = format == Format::F8_E4M3 && self.naming.any.is_none();
        let may_have = matches!(format, Format::F8_E4M3 | Format::NVFP4);
        let is_there = |name: &String| may_have && self.has(name) && !self.vectors.contains(name);
        let found = names().find(is_there).or_else(|| names().find(|_| needed));
        let Some(scales_name) = found else { return Ok(stack) };

        let tile = self.storage.tile([rows, columns]);
        if !Weight::takes_scales(format, columns, tile) {
            return Err(Problem::Unsupported(format!("a scale for each {tile:?} of tensor `{name}`")));
        }
        let form = MatrixForm { scale_tile: Some(tile), ..stack.form };
        let [rows, columns] = form.tiles().expect("it has a tile");
        let scales = self.read(&scales_name, [matrices, rows, columns], false)?.widened();
        let join = |from: Vec<Vec<Extent>>| {
            let scaled = |(matrix, scales): (&Extent, &Extent)| Extent {
                scales: Some((scales.file.clone(), scales.offset)),
                ..matrix.clone()
            };
            from[0].iter().zip(&from[1]).map(scaled).collect()
        };
        Ok(MatrixStack {
            form,
            location: Location::arranged(vec![stack.location, scales.location.into_scales()], join),
        })
    }

    /// The MXFP4 matrices whose codes and exponents are stored under `name` and two endings.
    /// `turns` is as for [`repack::mxfp4`].
    pub(super) fn read_packed(
        &mut self,
        name: &str,
        [matrices, rows, columns]: [usize; 3],
        turns: [usize; 2],
    ) -> Result<MatrixStack> {
        let blocks = mxfp4_blocks(name, columns)?;
        let mut part = |ending: &str, bytes: usize| {
            let name = format!("{name}_{ending}");
            match self.find(&name, &[matrices, rows, blocks, bytes])? {
                None => Ok(Location::Stored(Vec::new())),
                Some(tensor) if tensor.format == Err("U8".into()) => {
                    Ok(spaced(tensor, matrices, rows * blocks * bytes))
                }
                Some(_) => Err(Problem::Invalid(format!("tensor `{name}` does not hold bytes"))),
            }
        };
        Ok(repack::mxfp4(part("blocks", repack::CODE_BYTES)?, part("scales", 1)?, [rows, columns], turns))
    }

    /// Whether an expert's matrix holds two codes of FP4 in each byte, as DeepSeek's and MiMo's do.
    pub(super) fn is_fp4(&self, name: &str) -> bool {
        let Some(stored) = self.stored else { return self.storage.has_fp4_experts };
        let holds_bytes =
            |tensor: &StoredTensor| tensor.format.as_ref().is_err_and(|kind| kind == "I8" || kind == "U8");
        self.storage.quantization.is_some() && stored.get(name).is_some_and(holds_bytes)
    }

    /// Such matrices, for each `{expert}` in `pattern`, as MXFP4.
    pub(super) fn read_fp4(&mut self, pattern: &str, [experts, rows, columns]: [usize; 3]) -> Result<MatrixStack> {
        let blocks = mxfp4_blocks(pattern, columns)?;
        let beside = format!("{pattern}_scale");
        let exponents =
            if self.has(&beside.replace("{expert}", "0")) { beside } else { pattern.replace(".weight", ".scale") };
        let mut part = |pattern: &str, bytes: usize| -> Result<Location> {
            let mut starts = Vec::new();
            for name in (0..experts).map(|expert| pattern.replace("{expert}", &expert.to_string())) {
                let Some(tensor) = self.find(&name, &[rows, bytes])? else { continue };
                if !matches!(tensor.format.as_ref().map_err(String::as_str), Err("I8" | "U8" | POWERS_OF_TWO)) {
                    return Err(Problem::Invalid(format!("tensor `{name}` does not hold bytes")));
                }
                starts.push(tensor.start.clone());
            }
            Ok(Location::Stored(starts))
        };
        let codes = part(pattern, blocks * repack::CODE_BYTES)?;
        Ok(repack::mxfp4(codes, part(&exponents, blocks)?, [rows, columns], [0, 1]))
    }

    /// A table of expert ids for each token. All must be below `experts`.
    pub(super) fn read_expert_numbers(&mut self, name: &str, shape: [usize; 2], experts: usize) -> Result<MatrixStack> {
        let Some(tensor) = self.find(name, &shape)? else {
            return Ok(repack::expert_numbers(name, (Location::Stored(Vec::new()), 4), shape, experts));
        };
        let integer_bytes = match tensor.format.as_ref().map_err(String::as_str) {
            Err("I32") => 4,
            Err("I64") => 8,
            _ => return Err(Problem::Invalid(format!("tensor `{name}` does not hold integers of 32 or 64 bits"))),
        };
        Ok(repack::expert_numbers(name, (spaced(tensor, 1, 0), integer_bytes), shape, experts))
    }

    /// The tensor `name`, which must have the `expected` shape. `None` if there are no weight files.
    pub(super) fn find(&mut self, name: &str, expected: &[usize]) -> Result<Option<&'a StoredTensor>> {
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

/// The blocks in a row of a tensor in MXFP4.
fn mxfp4_blocks(name: &str, columns: usize) -> Result<usize> {
    let block = Format::MXFP4.block_weights();
    if !columns.is_multiple_of(block) {
        return Err(Problem::Invalid(format!("tensor `{name}` has rows of {columns}, not whole MXFP4 blocks")));
    }
    Ok(columns / block)
}

fn unsupported_type(kind: &str, name: &str) -> Problem {
    Problem::Unsupported(format!("the type {kind} of tensor `{name}`"))
}

/// The starts of a tensor's `matrices`, which are `bytes` apart.
fn spaced(tensor: &StoredTensor, matrices: usize, bytes: usize) -> Location {
    let start = &tensor.start;
    Location::Stored((0..matrices).map(|index| Extent::new(&start.file, start.offset + index * bytes)).collect())
}
