//! The Mamba-2 block. Its settings are read under Granite's names.

use offload_kernels::Delta;
use offload_placement::{DeltaWeights, MambaWeights};
use serde_json::{Value, json};

use super::*;
use crate::models::tensors::{MAMBA_CONVOLUTIONS, MAMBA_INPUTS};

impl Builder<'_> {
    /// The whole block, from the projections of `x` to that of the result.
    pub fn mamba(&self, x: ValueId) -> Result<ValueId> {
        let shape = self.mamba_shape()?;
        let heads = shape.heads;
        let groups = shape.key_heads;
        let [keys, _, values] = shape.widths();
        let widths = [values, values, keys, keys, heads];
        let parts = std::array::from_fn(|index| (MAMBA_INPUTS[index], widths[index]));
        let [z, x, b, c, dt] = self.project(parts, false, x)?;

        let channels = [values, keys, keys];
        let [x_taps, b_taps, c_taps] =
            self.convolutions(std::array::from_fn(|index| (MAMBA_CONVOLUTIONS[index], channels[index])))?;
        // GGUF has a row of the norm's weights for each group.
        let norm = if self.settings.is_gguf() { [groups, values / groups] } else { [values, 1] };
        let norm = self.bind(TensorRequest { flat: true, ..self.matrix("ssm_norm", Role::Norm, norm) })?;
        let weights = DeltaWeights {
            convolutions: [c_taps, b_taps, x_taps],
            rates: self.bind(self.vector("ssm_a", Role::Attention, heads))?,
            decay_bias: self.bind(self.vector("ssm_dt", Role::Attention, heads).bias())?,
            norm: Norm { weight: norm, eps: self.eps },
            mamba: Some(MambaWeights {
                biases: self.bind(self.vector("ssm_conv1d", Role::Attention, values + 2 * keys).bias())?,
                skips: self.bind(self.vector("ssm_d", Role::Attention, heads))?,
            }),
        };
        self.attention_output(false, self.node(Op::DeltaAttention { shape, weights }, &[c, b, x, dt, dt, z]))
    }

    fn mamba_shape(&self) -> Result<Delta> {
        let settings = self.settings;
        settings.allow_only("mamba_d_conv", Delta::TAPS)?;
        settings.allow_only("mamba_conv_bias", true)?;
        settings.allow_only("mamba_proj_bias", false)?;
        check_step_limits(settings)?;
        let heads = settings.require("mamba_n_heads")?;
        let groups = settings.require("mamba_n_groups")?;
        shared_evenly(heads, "group", groups)?;
        let head_dim = match settings.get::<usize>("{arch}.ssm.inner_size")? {
            Some(values) => values / heads,
            None if settings.get("mamba_d_head")? == Some(json!("auto")) => {
                self.width.saturating_mul(settings.require("mamba_expand")?) / heads
            }
            None => settings.require("mamba_d_head")?,
        };
        let state_dim = settings.require("mamba_d_state")?;
        let shape = Delta::mamba(heads, groups, state_dim, head_dim);
        if !shape.is_valid() {
            return Err(Problem::Unsupported(format!("Mamba-2 with heads of {head_dim} and states of {state_dim}")));
        }
        Ok(shape)
    }
}

/// Refuses limits of the time step, unless they are zero and infinity.
fn check_step_limits(settings: &ModelSettings) -> Result<()> {
    let Some((least, most)) = settings.get::<(f64, Value)>("time_step_limit")? else { return Ok(()) };
    // Python's `Infinity` is read as this text, and transformers 5 writes this object for it.
    let is_infinite = most == "inf" || most == json!({ "__float__": "Infinity" });
    if least > 0.0 || !is_infinite {
        return Err(Problem::Unsupported(format!("a `time_step_limit` of {least} to {most}")));
    }
    Ok(())
}
