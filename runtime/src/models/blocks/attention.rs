//! Attention blocks: multi-head attention with a KV cache, delta (linear) attention, and their projections.

use offload_kernels::{Delta, Rope};
use offload_placement::{DeltaWeights, RopeId};

use super::*;

/// The configuration of a layer's attention heads: counts, sizes, sliding window, RoPE and biases.
#[derive(Clone, Copy)]
pub struct Heads<'r> {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// Values in a head of the values, and of the result.
    pub value_dim: usize,
    /// Multiplies each score.
    pub scale: f32,
    pub window: Option<usize>,
    pub rotation: &'r Rotation<'r>,
    /// How many of a head's leading values RoPE rotates.
    pub rotary: usize,
    /// As in [`Rope`].
    pub lag: i32,
    /// As in [`Attention`].
    pub is_causal: bool,
    pub input_biases: bool,
    pub output_bias: bool,
    /// Whether each query and key head is normed.
    pub head_norms: bool,
    pub sinks: bool,
}

impl<'r> Heads<'r> {
    /// Reads a layer's heads from the settings. RoPE rotates the whole of each head, or nothing.
    pub fn read(layer: &Builder, rotation: &'r Rotation) -> Result<Self> {
        let heads = Heads::stated(layer, rotation)?;
        if rotation.is_none() {
            // The kernels rotate at least one pair, here by an angle of zero.
            return Ok(Heads { rotary: 2, ..heads });
        }
        layer.settings.allow_only("{arch}.rope.dimension_count", heads.head_dim)?;
        Ok(heads)
    }

    /// Like [`Heads::read`], for partial RoPE.
    pub fn partly_rotated(layer: &Builder, rotation: &'r Rotation) -> Result<Self> {
        Heads::stated(layer, rotation)?.rotating_as_stated(layer.settings)
    }

    /// Applies `partial_rotary_factor` or `rotary_dim`.
    pub fn rotating_as_stated(self, settings: &ModelSettings) -> Result<Self> {
        let share = "partial_rotary_factor";
        settings.ignore(&[share]);
        Ok(match self.rotation.section.get(share)?.or(settings.get(share)?) {
            Some(share) => self.rotating(share),
            None => Heads { rotary: settings.get("rotary_dim")?.unwrap_or(self.head_dim), ..self },
        })
    }

    /// Makes RoPE rotate this share of each head.
    pub fn rotating(self, share: f64) -> Self {
        Heads { rotary: (self.head_dim as f64 * share) as usize, ..self }
    }

    fn stated(layer: &Builder, rotation: &'r Rotation) -> Result<Self> {
        let settings = layer.settings;
        let heads = layer.size("num_attention_heads")?;
        let head_dim = settings.get("head_dim")?.unwrap_or(layer.width / heads.max(1));
        settings.allow_only("{arch}.attention.value_length", head_dim)?;
        Heads::sized(layer, rotation, settings.item("num_key_value_heads", layer.index())?, head_dim)
    }

    /// Heads of the given sizes, with full RoPE. Without `kv_heads`, each query head has its own KV head.
    pub fn sized(layer: &Builder, rotation: &'r Rotation, kv_heads: Option<usize>, head_dim: usize) -> Result<Self> {
        let heads = layer.size("num_attention_heads")?;
        let biases = layer.settings.flag("attention_bias")?;
        let kv_heads = kv_heads.unwrap_or(heads);
        shared_evenly(heads, "KV", kv_heads)?;
        even_within("head_dim", head_dim, Attention::MAX_HEAD_DIM)?;
        Ok(Heads {
            heads,
            kv_heads,
            head_dim,
            value_dim: head_dim,
            scale: (head_dim as f64).powf(-0.5) as f32,
            window: None,
            rotation,
            rotary: head_dim,
            lag: 0,
            is_causal: true,
            input_biases: biases,
            output_bias: biases,
            head_norms: false,
            sinks: false,
        })
    }

    /// The query, key and value matrices.
    pub fn qkv(&self) -> [MatrixSpec; 3] {
        let k = self.kv_heads * self.head_dim;
        let v = self.kv_heads * self.value_dim;
        [("attn_q", self.heads * self.head_dim), ("attn_k", k), ("attn_v", v)]
    }
}

impl Builder<'_> {
    /// A whole attention block: the QKV projections, attention, and the output projection.
    pub fn attention(&self, heads: &Heads, x: ValueId) -> Result<ValueId> {
        let attended = self.attend(heads, self.project(heads.qkv(), heads.input_biases, x)?)?;
        self.attention_output(heads.output_bias, attended)
    }

    /// Norms and rotates queries and keys, caches keys and values, and attends.
    pub fn attend(&self, heads: &Heads, qkv: [ValueId; 3]) -> Result<ValueId> {
        Ok(self.node(self.attention_op(heads, true)?, &qkv))
    }

    /// The cache that was added last.
    pub fn latest_cache(&self) -> CacheId {
        CacheId(self.state.borrow().program.caches().len() - 1)
    }

    /// Norms and rotates queries, and attends to an earlier layer's cache.
    pub fn attend_to(&self, heads: &Heads, q: ValueId, cache: CacheId) -> Result<ValueId> {
        let op = self.attention_op(heads, false)?;
        let program = &mut self.state.borrow_mut().program;
        if op.caches() != [program[cache]] {
            return Err(Problem::Invalid(format!("layer {} shares the cache of one with other heads", self.index())));
        }
        Ok(program.push_with(op, &[q], vec![cache])[0])
    }

    fn attention_op(&self, layout: &Heads, has_keys: bool) -> Result<Op> {
        let Heads { heads, kv_heads, head_dim, value_dim, scale, window, rotation, rotary, .. } = *layout;
        let norm =
            |stem, is_used| (layout.head_norms && is_used).then(|| self.norm_weights(stem, head_dim)).transpose();
        let head_norms = [norm("attn_q_norm", true)?, norm("attn_k_norm", has_keys)?];
        let sinks = self.bind_if(layout.sinks, self.vector("attn_sinks", Role::Attention, heads))?;
        even_within("rotary size", rotary, head_dim)?;
        let shape = Attention { heads, kv_heads, head_dim, value_dim, scale, window, is_causal: layout.is_causal };
        let rope = self.intern_rope(Rope { lag: layout.lag, ..rotation.rope(rotary)? });
        Ok(Op::Attention { shape, rope, head_norms, sinks })
    }

    /// A whole block of Gated DeltaNet or Kimi delta attention.
    pub fn delta_attention(&self, shape: Delta, x: ValueId) -> Result<ValueId> {
        check_delta(shape)?;
        let heads = shape.heads;
        let ([q, k, v], decays) = (shape.widths(), heads * shape.decays());
        let parts =
            [("attn_q", q), ("attn_k", k), ("attn_v", v), ("ssm_alpha", decays), ("ssm_beta", heads), ("attn_gate", v)];
        self.attend_by_delta_rule(shape, self.project(parts, false, x)?)
    }

    /// Delta attention and its output projection, from the inputs of [`Op::DeltaAttention`].
    pub fn attend_by_delta_rule(&self, shape: Delta, inputs: [ValueId; 6]) -> Result<ValueId> {
        let Delta { heads, value_dim, .. } = shape;
        let ([q, k, v], decays) = (shape.widths(), heads * shape.decays());
        let weights = DeltaWeights {
            convolutions: self.convolutions([("ssm_conv1d_q", q), ("ssm_conv1d_k", k), ("ssm_conv1d_v", v)])?,
            rates: self.bind(self.vector("ssm_a", Role::Attention, heads))?,
            decay_bias: self.bind(self.vector("ssm_dt", Role::Attention, decays).bias())?,
            norm: self.norm_weights("ssm_norm", value_dim)?,
            mamba: None,
        };
        self.attention_output(false, self.node(Op::DeltaAttention { shape, weights }, &inputs))
    }

    /// The taps of three causal convolutions, which may be stored as one.
    pub(super) fn convolutions(&self, parts: [MatrixSpec; 3]) -> Result<[TensorId; 3]> {
        let [first, second, third] = parts.map(|(stem, channels)| {
            let taps = self.matrix(stem, Role::Attention, [channels, Delta::TAPS]);
            self.bind(TensorRequest { flat: true, siblings: &parts, ..taps })
        });
        Ok([first?, second?, third?])
    }

    /// The output projection, back to the hidden size.
    pub fn attention_output(&self, has_bias: bool, attended: ValueId) -> Result<ValueId> {
        let [output] = self.project([("attn_output", self.width)], has_bias, self.end_attention(attended))?;
        Ok(output)
    }

    /// In the last layer, drops the rows that need no logits, since nothing after this mixes positions.
    pub fn end_attention(&self, attended: ValueId) -> ValueId {
        if self.index() + 1 < self.layer_count {
            return attended;
        }
        let wanted = self.keep_wanted(attended);
        let residual = self.state.borrow().residual;
        self.keep_wanted(residual.expect("attention starts with its norm"));
        wanted
    }

    /// Multiplies `x` by several attention matrices in one node.
    pub fn project<const N: usize>(&self, parts: [MatrixSpec; N], biases: bool, x: ValueId) -> Result<[ValueId; N]> {
        let projections = parts.iter().map(|&part| self.projection(part, &parts, biases, x)).collect::<Result<_>>()?;
        Ok(self.push(Op::Linear { projections, scale: 1.0 }, &[x]))
    }

    /// Binds an attention matrix, which may be stored fused with `siblings`. In GGUF it has a bias if the file holds
    /// one.
    pub fn projection(
        &self,
        part: MatrixSpec,
        siblings: &[MatrixSpec],
        has_bias: bool,
        x: ValueId,
    ) -> Result<Projection> {
        let matrix = TensorRequest { siblings, ..self.matrix(part.0, Role::Attention, [part.1, self.width_of(x)]) };
        let has_bias =
            if self.settings.is_gguf() { self.state.borrow().binder.is_stored(&matrix.bias()) } else { has_bias };
        Ok(Projection { weight: self.bind(matrix)?, bias: self.bind_if(has_bias, matrix.bias())? })
    }

    /// Adds the RoPE table for `width` values to the program.
    pub fn rope(&self, rotation: &Rotation, width: usize) -> Result<RopeId> {
        Ok(self.intern_rope(rotation.rope(width)?))
    }

    /// Layers that rotate alike share one table.
    pub(super) fn intern_rope(&self, rope: Rope) -> RopeId {
        let program = &mut self.state.borrow_mut().program;
        let listed = program.ropes().iter().position(|listed| *listed == rope);
        listed.map_or_else(|| program.add_rope(rope), RopeId)
    }
}

/// Refuses a shape of delta attention that the kernels do not take.
pub fn check_delta(shape: Delta) -> Result<()> {
    let Delta { heads, key_dim, value_dim, .. } = shape;
    shared_evenly(heads, "key", shape.key_heads)?;
    finite("the lower bound of decays", &[(-shape.decay_floor.unwrap_or(-1.0)).ln()])?;
    if !shape.is_valid() {
        return Err(Problem::Unsupported(format!("delta attention with keys of {key_dim} and values of {value_dim}")));
    }
    Ok(())
}
