//! Predicts the formats that a model's tensors would have in a GGUF file of some [`FileType`].

use offload_kernels::Format;
use offload_placement::{Op, Program, Role, Tensor, TensorId};

use super::{
    EMBEDDING_PROJECTION,
    file_type::{FileType, MatrixInfo, MatrixKind, ModelShape},
};

/// The `3` and the `attn_q` of `blk.3.attn_q.weight`.
fn layer_and_stem(tensor: &Tensor) -> (Option<usize>, &str) {
    let name = tensor.name.strip_suffix(".weight").unwrap_or(&tensor.name);
    match name.strip_prefix("blk.").and_then(|rest| rest.split_once('.')) {
        Some((layer, stem)) => (layer.parse().ok(), stem),
        None => (None, name),
    }
}

/// The format of a tensor that every file type leaves alone.
fn fixed_format(tensor: &Tensor) -> Option<Format> {
    if tensor.rows == 1 || matches!(tensor.role, Role::Router | Role::Norm) {
        Some(Format::F32)
    } else if tensor.name == EMBEDDING_PROJECTION {
        Some(Format::BF16)
    } else {
        // gpt-oss was trained with these, and the published files of every type keep them.
        (tensor.role == Role::Expert && tensor.format == Format::MXFP4).then_some(Format::MXFP4)
    }
}

/// Classifies a model's matrices as llama.cpp does, by their names in a GGUF file.
struct Classifier {
    has_tied_head: bool,
    /// The layers of Gated DeltaNet. A file stores their queries and keys with their values, and their output under
    /// another name than attention's.
    fused_layers: Vec<Option<usize>>,
}

impl Classifier {
    fn new(program: &Program) -> Self {
        let fused_layers = program.nodes().iter().filter_map(|node| match &node.op {
            Op::DeltaAttention { shape, weights } if !shape.channel_decay => {
                Some(layer_and_stem(&program[weights.rates]).0)
            }
            _ => None,
        });
        let has_tied_head = program.tensors().iter().all(|tensor| tensor.role != Role::Output);
        Classifier { has_tied_head, fused_layers: fused_layers.collect() }
    }

    fn kind(&self, tensor: &Tensor) -> MatrixKind {
        let (layer, stem) = layer_and_stem(tensor);
        let is_fused = self.fused_layers.contains(&layer);
        match stem {
            "token_embd" | "per_layer_token_embd" if !self.has_tied_head => MatrixKind::Embedding,
            "token_embd" | "per_layer_token_embd" | "output" => MatrixKind::Head,
            "attn_q" | "attn_k" if is_fused => MatrixKind::Value,
            "attn_q" => MatrixKind::Query,
            "attn_k" => MatrixKind::Key,
            "attn_v" => MatrixKind::Value,
            "attn_output" if !is_fused => MatrixKind::AttentionOutput,
            _ if stem.starts_with("ffn_down") => MatrixKind::Down,
            _ if stem.starts_with("ffn_gate") || stem.starts_with("ffn_up") => MatrixKind::GateOrUp,
            _ => MatrixKind::Other,
        }
    }

    /// The matrices of one kind, in the order of a file, by their layers and stems.
    fn in_file<'a>(&self, tensors: &'a [Tensor], kind: MatrixKind) -> Vec<(Option<usize>, &'a str)> {
        let of_kind = tensors.iter().filter(|tensor| fixed_format(tensor).is_none() && self.kind(tensor) == kind);
        let mut stored: Vec<_> = of_kind.map(|tensor| self.stored_as(tensor)).collect();
        stored.sort_unstable();
        stored.dedup();
        stored
    }

    fn stored_as<'a>(&self, tensor: &'a Tensor) -> (Option<usize>, &'a str) {
        let (layer, stem) = layer_and_stem(tensor);
        (layer, if self.kind(tensor) == MatrixKind::Value { "attn_v" } else { stem })
    }
}

fn shape(program: &Program) -> ModelShape {
    let layers = program.tensors().iter().filter_map(|tensor| layer_and_stem(tensor).0);
    let experts = program.tensors().iter().find(|tensor| tensor.role == Role::Expert && tensor.rows > 1);
    let group = program.nodes().iter().find_map(|node| match &node.op {
        Op::Attention { shape, .. } => Some(shape.heads / shape.kv_heads),
        _ => None,
    });
    ModelShape {
        layers: layers.max().map_or(0, |last| last + 1),
        experts: experts.map_or(0, |stack| stack.matrices),
        group: group.unwrap_or(1),
    }
}

/// Gives the tensors of `program` the formats that they would have in a file of this type.
pub(crate) fn predict_formats(program: &mut Program, file_type: FileType) {
    let (classifier, model) = (Classifier::new(program), shape(program));
    let [values, downs] = [MatrixKind::Value, MatrixKind::Down].map(|kind| classifier.in_file(program.tensors(), kind));
    let matrix = |tensor: &Tensor| {
        let kind = classifier.kind(tensor);
        let stored = classifier.stored_as(tensor);
        let peers = if kind == MatrixKind::Value { &values } else { &downs };
        MatrixInfo {
            kind,
            is_expert: tensor.role == Role::Expert,
            columns: tensor.columns,
            layer: stored.0.unwrap_or(0),
            rank: peers.partition_point(|peer| *peer < stored),
            peers: peers.len(),
            model,
        }
    };
    let format_of = |tensor| fixed_format(tensor).unwrap_or_else(|| file_type.format_of(matrix(tensor)));
    let formats: Vec<Format> = program.tensors().iter().map(format_of).collect();
    for (index, format) in formats.into_iter().enumerate() {
        program.set_format(TensorId(index), format, None);
    }
}
