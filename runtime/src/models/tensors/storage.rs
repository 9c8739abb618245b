//! Reads `dtype` and `quantization_config` from a `config.json`.

use std::num::NonZeroU16;

use super::{compressed_tensors::CompressedTensors, *};
use crate::checkpoint::Config;

/// The width of a tile that spans any matrix.
pub const WHOLE_ROW: usize = usize::MAX;

/// How a safetensors checkpoint stores its weights, according to its `config.json`.
pub struct StorageConfig {
    pub dtype: Format,
    pub quantization: Option<StoredQuantization>,
    /// Whether experts that are stored one by one are in FP4, whatever the other matrices are in.
    pub has_fp4_experts: bool,
    /// The modules that are not quantized, each cut where it has a `*`.
    kept: Vec<Vec<String>>,
    compressed: Option<CompressedTensors>,
}

/// The quantization of a safetensors checkpoint.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StoredQuantization {
    /// With a scale for each tile, or else for each matrix.
    Fp8 { tile: Option<[usize; 2]> },
    /// MXFP4, for the experts only.
    Mxfp4,
}

impl StorageConfig {
    pub fn read(config: &Config) -> Result<StorageConfig> {
        let dtype = match config.get("dtype")?.or(config.get("torch_dtype")?) {
            Some("float32") => Format::F32,
            Some("float16") => Format::F16,
            _ => Format::BF16,
        };
        let unquantized =
            StorageConfig { dtype, quantization: None, has_fp4_experts: false, kept: Vec::new(), compressed: None };
        let Some(section) = config.section("quantization_config")? else { return Ok(unquantized) };
        if section.get("quant_method")? == Some("compressed-tensors") {
            let compressed = CompressedTensors::read(&section)?;
            let quantization = Some(StoredQuantization::Fp8 { tile: compressed.tile });
            return Ok(StorageConfig { quantization, compressed: Some(compressed), ..unquantized });
        }
        let quantization = match (section.get("quant_method")?.unwrap_or("unnamed"), section.get("fmt")?) {
            ("fp8", None | Some("e4m3" | "float8_e4m3fn")) => {
                let tile: Option<[NonZeroU16; 2]> = section.get("weight_block_size")?;
                StoredQuantization::Fp8 { tile: tile.map(|tile| tile.map(|size| size.get().into())) }
            }
            ("fp8", Some(other)) => return Err(Problem::Unsupported(format!("the setting `fmt` = {other:?}"))),
            ("mxfp4", _) => StoredQuantization::Mxfp4,
            (other, _) => return Err(Problem::Unsupported(format!("`quantization_config` (method {other})"))),
        };
        let expert_type = section.get("expert_dtype")?.or(config.get("expert_dtype")?).or(section.get("store_dtype")?);
        let has_fp4_experts = matches!(expert_type, Some("fp4" | "mxfp4"));
        let kept: Vec<&str> =
            section.get("modules_to_not_convert")?.or(section.get("ignored_layers")?).unwrap_or_default();
        let cut = |module| format!("{module}.").split('*').filter(|part| !part.is_empty()).map(String::from).collect();
        Ok(StorageConfig {
            dtype,
            quantization: Some(quantization),
            has_fp4_experts,
            kept: kept.into_iter().map(cut).collect(),
            compressed: None,
        })
    }

    /// The tile of a matrix that has scales.
    pub fn tile(&self, matrix: [usize; 2]) -> [usize; 2] {
        match self.quantization {
            Some(StoredQuantization::Fp8 { tile: Some([rows, WHOLE_ROW]) }) => [rows, matrix[1]],
            Some(StoredQuantization::Fp8 { tile: Some(tile) }) => tile,
            _ => matrix,
        }
    }

    /// Whether a matrix of a layer is in FP8.
    pub fn is_fp8(&self, tensor: &str) -> bool {
        if let Some(compressed) = &self.compressed {
            return compressed.covers(tensor);
        }
        let is_fp8_model = matches!(self.quantization, Some(StoredQuantization::Fp8 { .. }));
        is_fp8_model && !self.kept.iter().any(|parts| contains_in_order(tensor, parts))
    }
}

fn contains_in_order(mut name: &str, parts: &[String]) -> bool {
    for part in parts {
        // Most parts are absent, which `contains` tells much sooner than `split_once`.
        if !name.contains(part) {
            return false;
        }
        name = name.split_once(part).map_or("", |(_, rest)| rest);
    }
    true
}
