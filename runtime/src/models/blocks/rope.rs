//! RoPE's settings and frequencies, with linear, Llama 3 and YaRN scaling. Like transformers, it rounds to `f32` at
//! each step.

use std::f64::consts::TAU;

use offload_kernels::{Axis, Format, Pairing, Rope};

use super::*;
use crate::models::tensors::ROPE_DIVISORS;

/// The `kind` of attention without RoPE.
const NOPE: &str = "nope";

/// RoPE's settings: the base, the pairing of values, and the scaling that extends the context.
#[derive(Clone)]
pub struct Rotation<'a> {
    pub pairing: Pairing,
    pub theta: f64,
    /// Further divides each pair's frequency, if not empty. GGUF stores llama3's scaling this way.
    pub divisors: Vec<f32>,
    /// The scaling method: transformers' `rope_type`.
    pub kind: String,
    pub factor: f64,
    pub original_context: f64,
    /// For multimodal RoPE, how many pairs are rotated by the time, the row and the column.
    pub sections: Option<[usize; 3]>,
    /// Where the scaling's own settings are.
    pub section: ModelSettings<'a>,
}

impl<'a> Rotation<'a> {
    /// Reads the RoPE settings of a model whose layers all have the same.
    pub fn read(settings: &ModelSettings<'a>, pairing: Pairing) -> Result<Self> {
        let rotation = Rotation::in_section(settings, settings.rope_section()?, pairing)?;
        settings.allow_only("{arch}.rope.freq_base_swa", rotation.theta)?;
        // Text has the same position in the first three sections of multimodal RoPE, and none in the fourth.
        let sections = "{arch}.rope.dimension_sections";
        if settings.item(sections, 3)?.is_some_and(|pairs: f64| pairs != 0.0) {
            settings.allow_only(sections, 0)?;
        }
        Ok(rotation)
    }

    /// Makes it Qwen's multimodal RoPE, whose three sections are interleaved. `usual` is the default of
    /// `mrope_section`.
    pub fn with_sections(self, usual: [usize; 3]) -> Result<Self> {
        let stated = self.section.get::<Vec<usize>>("mrope_section")?;
        let stated = stated.or(self.section.get("{arch}.rope.dimension_sections")?);
        let sections = stated.and_then(|sections| sections.first_chunk().copied()).unwrap_or(usual);
        Ok(Rotation { sections: Some(sections), ..self })
    }

    /// The same pairing with the base `theta` and no scaling, as sliding-window layers have in GGUF.
    pub fn unscaled(self, theta: f64) -> Self {
        Rotation { theta, kind: "default".into(), divisors: Vec::new(), ..self }
    }

    fn axes(&self, pairs: usize) -> Vec<Axis> {
        let Some([_, rows, columns]) = self.sections else { return Vec::new() };
        let axis = |pair: usize| match pair % 3 {
            1 if pair / 3 < rows => Axis::Row,
            2 if pair / 3 < columns => Axis::Column,
            _ => Axis::Time,
        };
        (0..pairs).map(axis).collect()
    }

    /// For attention without RoPE. Files may describe one all the same.
    pub fn none(settings: &ModelSettings<'a>) -> Result<Self> {
        settings.ignore(&["{arch}.rope.dimension_count", "{arch}.rope.freq_base", "{arch}.rope.scaling.type"]);
        let pairing = Pairing::Halves;
        let kind = NOPE.into();
        let section = settings.rope_section()?;
        Ok(Rotation {
            pairing,
            theta: 1.0,
            divisors: Vec::new(),
            kind,
            factor: 1.0,
            original_context: 1.0,
            sections: None,
            section,
        })
    }

    pub fn is_none(&self) -> bool {
        self.kind == NOPE
    }

    /// The rotation that one section of `settings` describes.
    pub fn in_section(settings: &ModelSettings, section: ModelSettings<'a>, pairing: Pairing) -> Result<Self> {
        let theta = section.get("rope_theta")?.or(settings.get("rope_theta")?).unwrap_or(1e4);
        Rotation::with_theta(settings, section, pairing, theta)
    }

    /// Like [`Rotation::in_section`], with a base that the family has read.
    pub fn with_theta(
        settings: &ModelSettings,
        section: ModelSettings<'a>,
        pairing: Pairing,
        theta: f64,
    ) -> Result<Self> {
        let context: f64 = settings.require("max_position_embeddings")?;
        let original = "original_max_position_embeddings";
        let original_context = settings.nonzero(original)?.or(section.nonzero(original)?).unwrap_or(context);
        let kind: String = section.get("rope_type")?.unwrap_or("default".into());
        let in_gguf = section.nonzero("{arch}.rope.scaling.factor")?.or(section.nonzero("{arch}.rope.scale_linear")?);
        let factor = match &*kind {
            _ if settings.is_gguf() => in_gguf.unwrap_or(1.0),
            "linear" | "llama3" => section.require("factor")?,
            "yarn" => section.get("factor")?.unwrap_or(context / original_context),
            _ => 1.0,
        };
        Ok(Rotation {
            pairing,
            theta,
            divisors: stored_divisors(settings)?,
            kind,
            factor,
            original_context,
            sections: None,
            section,
        })
    }

    /// The frequencies for rotating `width` values.
    pub fn rope(&self, width: usize) -> Result<Rope> {
        if ![0, width / 2].contains(&self.divisors.len()) {
            return Err(Problem::Invalid(format!("tensor `{ROPE_DIVISORS}` is not {} values", width / 2)));
        }
        let plain = |pair: usize| 1.0 / (self.theta as f32).powf((2 * pair) as f32 / width as f32);
        let mut frequencies: Vec<f32> = (0..width / 2).map(plain).collect();
        let (slowed_shares, magnitude) = match &*self.kind {
            "default" | "none" | NOPE => (Vec::new(), 1.0),
            "linear" => (vec![1.0; width / 2], 1.0),
            "llama3" => (self.llama3_shares(&frequencies)?, 1.0),
            "yarn" => (self.yarn_shares(width)?, self.yarn_magnitude()? as f32),
            other => return Err(Problem::Unsupported(format!("the RoPE type `{other}`"))),
        };
        for (frequency, share) in frequencies.iter_mut().zip(slowed_shares) {
            *frequency = *frequency / self.factor as f32 * share + *frequency * (1.0 - share);
        }
        let are_positive = frequencies.iter().chain(&self.divisors).chain([&magnitude]).all(|&value| value > 0.0);
        for (frequency, divisor) in frequencies.iter_mut().zip(&self.divisors) {
            *frequency /= divisor;
        }
        if !are_positive || !frequencies.iter().chain([&magnitude]).all(|value| value.is_finite()) {
            return Err(Problem::Invalid("the RoPE base or one of its scaling factors is out of range".into()));
        }
        if self.is_none() {
            frequencies.fill(0.0);
        }
        Ok(Rope { pairing: self.pairing, frequencies, magnitude, lag: 0, axes: self.axes(width / 2) })
    }

    /// Llama 3's blend: the weight of the scaled frequency in each pair, by its rotations within the original context.
    fn llama3_shares(&self, frequencies: &[f32]) -> Result<Vec<f32>> {
        let low: f64 = self.section.require("low_freq_factor")?;
        let high: f64 = self.section.require("high_freq_factor")?;
        let turns = frequencies.iter().map(|frequency| self.original_context as f32 / (TAU as f32 / frequency));
        Ok(turns.map(|turns| 1.0 - ((turns - low as f32) / (high - low) as f32).clamp(0.0, 1.0)).collect())
    }

    /// YaRN's blend, which ramps between the pairs that rotate `beta_fast` and `beta_slow` times.
    fn yarn_shares(&self, width: usize) -> Result<Vec<f32>> {
        let pair_with =
            |turns: f64| width as f64 * (self.original_context / (turns * TAU)).ln() / (2.0 * self.theta.ln());
        let low = pair_with(self.section.nonzero("beta_fast")?.unwrap_or(32.0));
        let high = pair_with(self.section.nonzero("beta_slow")?.unwrap_or(1.0));
        let (low, high) =
            if self.section.get("truncate")? == Some(false) { (low, high) } else { (low.floor(), high.ceil()) };
        let (low, high) = (low.max(0.0), high.min(width as f64 - 1.0));
        let span = if low == high { 0.001 } else { high - low };
        Ok((0..width / 2).map(|pair| ((pair as f32 - low as f32) / span as f32).clamp(0.0, 1.0)).collect())
    }

    /// YaRN's factor on the rotated values.
    fn yarn_magnitude(&self) -> Result<f64> {
        let ratio = self.mscale("mscale")?.zip(self.mscale("mscale_all_dim")?).map(|(rotated, all)| rotated / all);
        // The converter fills this from `attention_factor`, or else from vLLM's `attn_factor`, which transformers and
        // llama.cpp ignore. A magnitude makes up for the stretch, so it is above one; the other is not.
        let converted = self.section.get("{arch}.rope.scaling.yarn_attn_factor")?.filter(|&given: &f64| given > 1.0);
        Ok(self.section.get("attention_factor")?.or(converted).or(ratio).unwrap_or(self.attention_factor(1.0)))
    }

    /// YaRN's factor on the scores of latent attention.
    pub fn score_factor(&self) -> Result<f64> {
        Ok(self.mscale("mscale_all_dim")?.filter(|_| self.kind == "yarn").unwrap_or(1.0).powi(2))
    }

    /// The attention factor for the strength under `name`. DeepSeek's GGUF files hold a tenth of it, for both names.
    fn mscale(&self, name: &str) -> Result<Option<f64>> {
        let in_gguf = self.section.nonzero("yarn_log_multiplier")?.map(|tenth: f64| 10.0 * tenth);
        Ok(self.section.nonzero(name)?.or(in_gguf).map(|strength| self.attention_factor(strength)))
    }

    /// The YaRN paper's attention factor, `0.1 ln(factor) + 1`, with its logarithm times `strength`.
    fn attention_factor(&self, strength: f64) -> f64 {
        if self.factor <= 1.0 { 1.0 } else { 0.1 * strength * self.factor.ln() + 1.0 }
    }
}

fn stored_divisors(settings: &ModelSettings) -> Result<Vec<f32>> {
    let Some(tensor) = settings.gguf_tensor(ROPE_DIVISORS) else { return Ok(Vec::new()) };
    let (Ok(Format::F32), &[pairs]) = (&tensor.format, &tensor.shape[..]) else {
        return Err(Problem::Invalid(format!("tensor `{ROPE_DIVISORS}` is not a vector in F32")));
    };
    at_most("RoPE factor count", pairs, Attention::MAX_HEAD_DIM)?;
    let (values, _) = tensor.start.file.bytes()[tensor.start.offset..].as_chunks();
    Ok(values[..pairs].iter().map(|&bytes| f32::from_le_bytes(bytes)).collect())
}
