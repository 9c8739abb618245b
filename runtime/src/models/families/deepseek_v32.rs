//! DeepSeek V3.2 and GLM-5: DeepSeek V3, whose attention sees only the tokens that an indexer chooses.

use super::*;

pub const V32: Family = Family {
    names: &["deepseek_v32"],
    architecture: Some("deepseek32"),
    gguf_mark: None,
    forward: |model| forward(model, Pairing::Halves),
    head: Some(DraftHead::new(|layer| head(layer, Pairing::Halves))),
    aliases: &[deepseek::YARN_TENTH, INDEX_HEADS, INDEX_HEAD_DIM, INDEX_BUDGET],
    safetensors: INDEXER_TENSORS,
    ..deepseek::V3
};
pub const GLM5: Family = Family {
    names: &["glm_moe_dsa"],
    architecture: Some("glm-dsa"),
    forward: |model| forward(model, Pairing::Neighbours),
    head: Some(DraftHead::new(|layer| head(layer, Pairing::Neighbours))),
    defaults: || {
        json!({
            "rms_norm_eps": 1e-5, "first_k_dense_replace": 3,
            "norm_topk_prob": true, "routed_scaling_factor": 2.5, "n_shared_experts": 1,
        })
    },
    ..V32
};

pub const INDEX_HEADS: (&str, &[&str]) = ("index_n_heads", &["{arch}.attention.indexer.head_count"]);
pub const INDEX_HEAD_DIM: (&str, &[&str]) = ("index_head_dim", &["{arch}.attention.indexer.key_length"]);
pub const INDEX_BUDGET: (&str, &[&str]) = ("index_topk", &["{arch}.attention.indexer.top_k"]);

const INDEXER_TENSORS: &[TensorMapping] = &[
    plain(&["indexer.attn_q_b"], "{attention}.indexer.wq_b.weight"),
    plain(&["indexer.attn_k"], "{attention}.indexer.wk.weight"),
    plain(&["indexer.k_norm"], "{attention}.indexer.k_norm.{kind}"),
    plain(&["indexer.proj"], "{attention}.indexer.weights_proj.weight"),
];

/// The keys' norm ignores the model's own epsilon.
pub const KEY_EPS: f32 = 1e-6;

/// `pairing` is that of the indexer's RoPE. Attention rotates neighbouring values in both families.
fn forward(model: &Builder, pairing: Pairing) -> Result<ValueId> {
    let settings = model.settings;
    settings.allow_only("moe_layer_freq", 1)?;
    settings.allow_only("rope_interleave", true)?;
    settings.allow_only("indexer_rope_interleave", pairing == Pairing::Neighbours)?;
    settings.ignore(&["n_shared_experts"]);
    let rotation = Rotation::read(settings, Pairing::Neighbours)?;

    let mut x = model.embed(1.0)?;
    let mut latest = None;
    for layer in model.layers() {
        let mut shared = None;
        if shares_selection(&layer)? {
            skip_indexer(&layer);
            shared = Some(latest.ok_or_else(|| Problem::Invalid("the first layer has no indexer".into()))?);
        }
        let selection;
        (x, selection) = decoder_layer(&layer, &rotation, pairing, shared, x)?;
        latest = Some(selection);
    }
    model.head(x, 1.0)
}

fn head(layer: &Builder, pairing: Pairing) -> Result<ValueId> {
    let rotation = Rotation::read(layer.settings, Pairing::Neighbours)?;
    let x = layer.head_input()?;
    // llama.cpp's head attends to the whole context, so a file may lack its indexer.
    if layer.has_in_gguf("indexer.attn_k.weight") == Some(false) {
        return layer.head_output(deepseek::decoder_layer(layer, &rotation, true, x)?);
    }
    layer.head_output(decoder_layer(layer, &rotation, pairing, None, x)?.0)
}

/// Also returns the tokens that it has attended to: the `shared` ones, or else its own indexer's.
fn decoder_layer(
    layer: &Builder,
    rotation: &Rotation,
    pairing: Pairing,
    shared: Option<IndexerSelection>,
    x: ValueId,
) -> Result<(ValueId, IndexerSelection)> {
    let normed = layer.attention_norm(x)?;
    let block = layer.latent_block(LatentKind::Plain, Some(rotation), normed)?;
    let selection = match shared {
        Some(selection) => selection,
        None => {
            let query_latent = block.query_latent.ok_or_else(|| layer.settings.missing("q_lora_rank"))?;
            select(layer, &Rotation { pairing, ..rotation.clone() }, query_latent, normed)?
        }
    };
    let x = layer.add(x, block.attend_to(selection, Some(rotation))?);
    Ok((deepseek::add_feed_forward(layer, true, x)?, selection))
}

/// Lets the checkpoint hold an indexer for a layer that does not use one.
pub fn skip_indexer(layer: &Builder) {
    for mapping in INDEXER_TENSORS {
        layer.skip(mapping.stems[0]);
    }
}

fn select(layer: &Builder, rotation: &Rotation, query_latent: ValueId, x: ValueId) -> Result<IndexerSelection> {
    let settings = layer.settings;
    let [heads, head_dim] = [settings.require("index_n_heads")?, settings.require("index_head_dim")?];
    let indexer = layer.indexer([heads, head_dim], 1, settings.require("index_topk")?)?;
    let rotated = |x| layer.rotate(rotation.rope(settings.require("qk_rope_head_dim")?)?, [head_dim, 0], x);

    let q = layer.linear("indexer.attn_q_b", Role::Attention, heads * head_dim, query_latent)?;
    let [k, weights] = layer.project([("indexer.attn_k", head_dim), ("indexer.proj", heads)], false, x)?;
    let k = layer.layer_norm("indexer.k_norm", KEY_EPS, k)?;
    Ok(layer.select(indexer, &[rotated(q)?, rotated(k)?, weights]))
}

/// Whether a layer reuses the selection of the last layer with an indexer, as most do from GLM-5.2 on.
pub fn shares_selection(layer: &Builder) -> Result<bool> {
    let (settings, index) = (layer.settings, layer.index());
    let by_period = |period: usize, offset: usize| !(index + 1).saturating_sub(offset).is_multiple_of(period.max(1));
    if settings.is_gguf() {
        // As llama.cpp does, take a file that lists nothing for GLM-5.2 if it has that model's context.
        let is_glm_5_2 =
            settings.family.name() == GLM5.name() && settings.require::<usize>("max_position_embeddings")? >= 1 << 20;
        let has_indexer: Option<bool> = settings.item("{arch}.attention.indexer.types", index)?;
        return Ok(has_indexer.map_or(is_glm_5_2 && by_period(4, 3), |has_indexer| !has_indexer));
    }
    if let Some(is_shared) = layer.is_listed_as("indexer_types", ["full", "shared"])? {
        return Ok(is_shared);
    }
    match settings.get::<Value>("index_topk_pattern")? {
        None => {
            let period = settings.get("index_topk_freq")?.unwrap_or(1);
            Ok(by_period(period, settings.get("index_skip_topk_offset")?.unwrap_or(2)))
        }
        Some(Value::String(letters)) => match letters.as_bytes().get(index) {
            Some(letter @ (b'F' | b'S')) => Ok(*letter == b'S'),
            _ => Err(Problem::Invalid(format!("`index_topk_pattern` has no F or S for layer {index}"))),
        },
        Some(_) => Ok(layer.is_listed_as("index_topk_pattern", ["full", "shared"])? == Some(true)),
    }
}
