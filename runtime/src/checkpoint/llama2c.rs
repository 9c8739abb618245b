//! Reads llama2.c's version 0 checkpoints: seven integers, then every tensor in F32.
//!
//! The settings and tensors get the names that they would have in a Hugging Face folder.

use std::sync::Arc;

use offload_backends::{Extent, MappedFile};
use offload_kernels::Format;
use serde_json::json;

use super::{
    Config, Problem, StoredTensor, StoredTensors,
    file::expect_size,
    limits::{MAX_CONTEXT, MAX_HEADS, MAX_LAYERS, MAX_VOCABULARY, MAX_WIDTH},
};

/// The `model_type` that such a checkpoint is given.
pub(crate) const MODEL_TYPE: &str = "llama2.c";
/// The tokenizer's file, beside the checkpoint.
pub(crate) const TOKENIZER: &str = "tokenizer.bin";
/// The magic number of later versions.
const MAGIC: &[u8] = b"24ka";
const HEADER_BYTES: usize = 28;
/// The limit of each header field. Version 0 has no magic number, so these tell it from other files.
const FIELD_LIMITS: [usize; 7] = [MAX_WIDTH, MAX_WIDTH, MAX_LAYERS, MAX_HEADS, MAX_HEADS, MAX_VOCABULARY, MAX_CONTEXT];

/// The hyperparameters at the start of a llama2.c checkpoint.
struct Llama2cHeader {
    width: usize,
    ffn_width: usize,
    layers: usize,
    heads: usize,
    kv_heads: usize,
    vocabulary: usize,
    context: usize,
    tied: bool,
}

impl Llama2cHeader {
    fn read(bytes: &[u8]) -> Option<Llama2cHeader> {
        let mut fields: [i32; 7] = bytemuck::pod_read_unaligned(bytes.get(..HEADER_BYTES)?);
        // A negative vocabulary says that an output matrix follows.
        let tied = fields[5] > 0;
        fields[5] = fields[5].checked_abs()?;
        let sizes = fields.map(|field| field as usize);
        let [width, ffn_width, layers, heads, kv_heads, vocabulary, context] = sizes;
        let plausible = sizes.iter().zip(FIELD_LIMITS).all(|(size, most)| (1..=most).contains(size))
            && width.is_multiple_of(heads)
            && heads.is_multiple_of(kv_heads);
        plausible.then_some(Llama2cHeader { width, ffn_width, layers, heads, kv_heads, vocabulary, context, tied })
    }

    /// The name and shape of each tensor, in the file's order.
    fn tensors(&self) -> Vec<(String, Vec<usize>)> {
        let Llama2cHeader { width, ffn_width, vocabulary, .. } = *self;
        let head_dim = width / self.heads;
        let kinds = [
            ("input_layernorm", vec![width]),
            ("self_attn.q_proj", vec![width, width]),
            ("self_attn.k_proj", vec![self.kv_heads * head_dim, width]),
            ("self_attn.v_proj", vec![self.kv_heads * head_dim, width]),
            ("self_attn.o_proj", vec![width, width]),
            ("post_attention_layernorm", vec![width]),
            ("mlp.gate_proj", vec![ffn_width, width]),
            ("mlp.down_proj", vec![width, ffn_width]),
            ("mlp.up_proj", vec![ffn_width, width]),
        ];
        let mut tensors = vec![("model.embed_tokens.weight".into(), vec![vocabulary, width])];
        for (kind, shape) in kinds {
            for layer in 0..self.layers {
                tensors.push((format!("model.layers.{layer}.{kind}.weight"), shape.clone()));
            }
        }
        tensors.push(("model.norm.weight".into(), vec![width]));
        tensors.push(("rotary_emb.inv_freq".into(), vec![2, self.context, head_dim / 2]));
        if !self.tied {
            tensors.push(("lm_head.weight".into(), vec![vocabulary, width]));
        }
        tensors
    }
}

/// `None` if the file is of another kind.
pub(super) fn read(file: &Arc<MappedFile>) -> Result<Option<(Config, StoredTensors)>, Problem> {
    if let Some(version) = file.bytes().strip_prefix(MAGIC).and_then(<[u8]>::first_chunk) {
        let version = i32::from_le_bytes(*version);
        return Err(Problem::Unsupported(format!("version {version} of llama2.c's format (only version 0 is)")));
    }
    let Some(header) = Llama2cHeader::read(file.bytes()) else { return Ok(None) };
    let (mut tensors, mut offset) = (StoredTensors::new(), HEADER_BYTES);
    for (name, shape) in header.tensors() {
        let start = Extent::new(file, offset);
        offset += Format::F32.row_bytes(shape.iter().product());
        tensors.insert(name, StoredTensor { shape, format: Ok(Format::F32), start });
    }
    let (actual, needed) = (file.bytes().len(), offset);
    expect_size(file.bytes(), needed as u64)?;
    if actual > needed {
        return Err(Problem::Invalid(format!(
            "the llama2.c header calls for {needed} bytes, but the file has {actual}"
        )));
    }
    let fields = [
        ("model_type", json!(MODEL_TYPE)),
        ("hidden_size", json!(header.width)),
        ("intermediate_size", json!(header.ffn_width)),
        ("num_hidden_layers", json!(header.layers)),
        ("num_attention_heads", json!(header.heads)),
        ("num_key_value_heads", json!(header.kv_heads)),
        ("vocab_size", json!(header.vocabulary)),
        ("max_position_embeddings", json!(header.context)),
        ("tie_word_embeddings", json!(header.tied)),
    ];
    let fields = fields.into_iter().map(|(key, value)| (key.to_owned(), value)).collect();
    Ok(Some((Config::new(file.path(), fields), tensors)))
}
