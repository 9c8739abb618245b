//! The builder's per-layer methods: a layer's kind, its sizes, and the norms that start its two halves.

use super::*;
use crate::checkpoint::StoredTensor;

/// The entries of `layer_types` for a layer without a sliding window, and for one with.
pub const ATTENTION_TYPES: [&str; 2] = ["full_attention", "sliding_attention"];

impl Builder<'_> {
    pub fn index(&self) -> usize {
        self.layer.expect("only a layer has an index")
    }

    /// Starts the layer's attention unit, and norms its input.
    pub fn attention_norm(&self, x: ValueId) -> Result<ValueId> {
        self.enter(UnitKind::Attention);
        self.state.borrow_mut().residual = Some(x);
        self.norm("attn_norm", x)
    }

    /// Starts the layer's feed-forward unit, and norms its input.
    pub fn ffn_norm(&self, x: ValueId) -> Result<ValueId> {
        self.enter(UnitKind::FeedForward);
        self.norm("ffn_norm", x)
    }

    /// A size setting, which may be one number or a list with one for each layer.
    pub fn size(&self, name: &str) -> Result<usize> {
        self.settings.item(name, self.index())?.ok_or_else(|| self.settings.missing(name))
    }

    fn gguf_tensor(&self, name: &str) -> Option<&StoredTensor> {
        self.settings.gguf_tensor(&format!("blk.{}.{name}", self.index()))
    }

    /// Whether the layer has this tensor in a GGUF file, or `None` for other formats, whose settings tell instead.
    pub fn has_in_gguf(&self, name: &str) -> Option<bool> {
        self.settings.is_gguf().then(|| self.gguf_tensor(name).is_some())
    }

    /// The shared expert's width in a GGUF file, from its matrix, since the keys for it differ between architectures.
    pub fn shared_width_in_gguf(&self) -> Option<usize> {
        self.outputs_in_gguf("ffn_gate_shexp.weight")
    }

    /// The shared expert's width: from its matrix in GGUF, or else from the setting `name`.
    pub fn shared_width(&self, name: &str) -> Result<usize> {
        self.shared_width_in_gguf().map_or_else(|| self.size(name), Ok)
    }

    /// The outputs of one of the layer's matrices in a GGUF file.
    pub fn outputs_in_gguf(&self, name: &str) -> Option<usize> {
        self.gguf_tensor(name)?.shape.first().copied()
    }

    /// Looks the layer up in the list `name`: false for `kinds[0]`, true for `kinds[1]`, and `None` if it is not
    /// listed.
    pub fn is_listed_as(&self, name: &str, kinds: [&str; 2]) -> Result<Option<bool>> {
        let Some(listed) = self.settings.get::<Vec<String>>(name)? else { return Ok(None) };
        let count = self.layer_count;
        let draft_layers = self.settings.get("num_nextn_predict_layers")?.unwrap_or(0);
        // The list may go on through the multi-token layers.
        if listed.len() != count && listed.len() != count.saturating_add(draft_layers) {
            return Err(Problem::Invalid(format!("`{name}` lists {} layers, but the model has {count}", listed.len())));
        }
        match listed.get(self.index()).map(String::as_str) {
            None => Ok(None),
            Some(kind) if kinds.contains(&kind) => Ok(Some(kind == kinds[1])),
            Some(other) => Err(Problem::Unsupported(format!("the layer type `{other}`"))),
        }
    }

    /// Whether `layer_types` gives the layer a sliding window, if it lists the layer.
    pub fn is_listed_as_sliding(&self) -> Result<Option<bool>> {
        self.is_listed_as("layer_types", ATTENTION_TYPES)
    }

    /// Whether it is the last of each `period` layers.
    pub fn ends_group(&self, period: usize) -> bool {
        (self.index() + 1).is_multiple_of(period)
    }

    /// Whether the layer has delta attention. Without `layer_types`, all do but the last of each period.
    pub fn is_recurrent(&self, period_name: &str) -> Result<bool> {
        match self.has_in_gguf("ssm_a").or(self.is_listed_as("layer_types", ["full_attention", "linear_attention"])?) {
            Some(is_recurrent) => Ok(is_recurrent),
            None => Ok(!self.ends_group(self.settings.require(period_name)?)),
        }
    }

    /// The layer's sliding window, where the model's is `size`. Without `layer_types`, it has one if it `slides`.
    pub fn window(&self, size: Option<usize>, slides: bool) -> Result<Option<usize>> {
        let listed = self.is_listed_as_sliding()?;
        if listed == Some(true) && size.is_none() {
            return Err(Problem::Invalid("`layer_types` asks for a sliding window, but none is in use".into()));
        }
        let window = size.filter(|&size| listed.unwrap_or(slides) && size < MAX_CONTEXT);
        within("sliding window", window.unwrap_or(1), usize::MAX)?;
        Ok(window)
    }
}
