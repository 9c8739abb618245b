//! A program's request for a tensor from the checkpoint.

use offload_placement::Role;

use super::TensorMapping;

/// A matrix's stem, such as `attn_q`, and its number of outputs.
pub type MatrixSpec = (&'static str, usize);

/// The name, role and shape of a tensor that a program needs from the checkpoint.
#[derive(Clone, Copy)]
pub struct TensorRequest<'a> {
    pub layer: Option<usize>,
    pub stem: &'static str,
    pub kind: &'static str,
    pub role: Role,
    /// The number of stacked matrices: one for each expert or head, or else one.
    pub matrices: usize,
    pub outputs: usize,
    /// One for a vector.
    pub inputs: usize,
    /// Whether the program takes all of it as one row.
    pub flat: bool,
    /// The tensors that a container may fuse it with.
    pub siblings: &'a [MatrixSpec],
}

impl TensorRequest<'_> {
    /// What the program usually calls it.
    pub(super) fn name(&self) -> String {
        let prefix = self.layer.map(|layer| format!("blk.{layer}.")).unwrap_or_default();
        format!("{prefix}{}.{}", self.stem, self.kind)
    }

    pub(super) fn length(&self) -> usize {
        self.outputs * self.inputs
    }

    /// The bias of this matrix, or of each one of this stack.
    pub fn bias(self) -> Self {
        let [outputs, inputs] = if self.matrices > 1 { [self.matrices, self.outputs] } else { [self.outputs, 1] };
        TensorRequest { kind: "bias", matrices: 1, outputs, inputs, flat: true, ..self }
    }

    /// If `mapping` holds this tensor: the outputs of each tensor that is fused there, and this one's index among them.
    pub(super) fn within(&self, mapping: &TensorMapping) -> Option<(Vec<usize>, usize)> {
        let part = mapping.stems.iter().position(|&stem| stem == self.stem)?;
        if (self.kind == "bias") != mapping.holds_bias() && !mapping.pattern.ends_with("{kind}") {
            return None;
        }
        if mapping.stems.len() == 1 || mapping.pattern.contains("{part}") {
            return Some((vec![self.outputs], 0));
        }
        let outputs = |stem: &&str| Some(self.siblings.iter().find(|(sibling, _)| sibling == stem)?.1);
        Some((mapping.stems.iter().map(outputs).collect::<Option<_>>()?, part))
    }
}
