//! Qwen4's n-gram embedding: a hashed table whose rows a layer adds to its residual streams.

use std::collections::BTreeSet;

use offload_kernels::{DilatedConvolution, Format, NgramHash};

use super::{ngram_hash, *};

/// One layer's n-gram embedding table and its hash.
pub struct NgramEmbedding {
    pub layer: usize,
    /// How many earlier layers have one.
    number: usize,
    hash: NgramHash,
}

impl NgramEmbedding {
    /// The tables of all layers that have one.
    pub fn read(model: &Builder) -> Result<Vec<NgramEmbedding>> {
        let settings = model.settings;
        // A `config.json` counts layers from one.
        let (key, first, most) =
            if settings.is_gguf() { ("{arch}.ple.layers", 0, 1) } else { ("ple_layer_ids", 1, MAX_NGRAM_TABLES) };
        let listed: BTreeSet<usize> = settings.get(key)?.unwrap_or_default();
        at_most("number of n-gram tables", listed.len(), most)?;
        let table = |(number, id): (usize, usize)| {
            let layer = id.checked_sub(first).filter(|&layer| layer < model.layer_count);
            let layer = layer.ok_or_else(|| Problem::Invalid(format!("there is no layer {id} for an n-gram table")))?;
            Ok(NgramEmbedding { layer, number, hash: ngram_hash::read(&model.layer(layer), number)? })
        };
        listed.into_iter().enumerate().map(table).collect()
    }

    /// `streams`, plus the gated embedding and its convolution.
    pub fn add_to(&self, layer: &Builder, streams: ValueId) -> Result<ValueId> {
        // The lookup is a unit of its own, which stays on the host wherever its layer goes.
        layer.enter(UnitKind::Embedding);
        let (table, scale) = self.bind_table(layer)?;
        let embedded = layer.node(Op::NgramEmbed { table, scale, hash: self.hash.clone() }, &[]);

        layer.enter(UnitKind::Attention);
        let channels = layer.width_of(streams);
        let [keys, value] = layer.project([("ple_key", channels), ("ple_value", layer.width)], false, embedded)?;
        let norm = |stem| layer.bind(layer.vector(stem, Role::Norm, channels));
        let norms = [norm("ple_norm_query")?, norm("ple_norm_key")?, norm("ple_norm_conv")?];
        let [sum, normed] = layer.push(Op::NgramGate { norms, eps: layer.eps }, &[streams, keys, value]);

        let taps = layer.settings.require("ple_conv_kernel_size")?;
        let shape = DilatedConvolution { channels, taps, dilation: self.hash.multipliers.len() };
        if !shape.is_valid() {
            return Err(Problem::Unsupported(format!("an n-gram convolution of {taps} taps")));
        }
        let weights = TensorRequest { flat: true, ..layer.matrix("ple_taps", Role::Attention, [taps, channels]) };
        let weights = layer.bind_as(&format!("blk.{}.ple_conv1d.weight", self.layer), weights)?;
        Ok(layer.node(Op::DilatedConvolution { shape, weights }, &[normed, sum]))
    }

    /// Binds the table and any scale. The scale is a separate tensor, so that the huge table is never converted.
    fn bind_table(&self, layer: &Builder) -> Result<(TensorId, Option<TensorId>)> {
        let settings = layer.settings;
        // GGUF keeps its one table outside the layers.
        let holder = Builder { layer: layer.layer.filter(|_| !settings.is_gguf()), ..layer.clone() };
        let [rows, columns] = self.table_shape(layer)?;
        let mut request = holder.matrix("ngram_table", Role::Embedding, [rows, columns]);
        if !settings.is_gguf() && !holder.is_stored(&request) {
            let shards = settings.require("split_ngram_parts")?;
            within("number of shards of the n-gram table", shards, MAX_PARTS)?;
            if !rows.is_multiple_of(shards) {
                return Err(Problem::Unsupported(format!("an n-gram table of {rows} rows in {shards} unequal shards")));
            }
            request = TensorRequest { stem: "ngram_shards", matrices: shards, outputs: rows / shards, ..request };
        }
        let prefix = if self.number == 0 { String::new() } else { format!("blk.{}.", self.layer) };
        let table = holder.bind_as(&format!("{prefix}per_layer_token_embd.weight"), request)?;

        let scale = holder.vector("ngram_scale", Role::Embedding, 1);
        // GGUF leaves out a scale of one.
        let needs_scale = !settings.is_gguf() && layer.state.borrow().program[table].format == Format::F8_E4M3;
        let has_scale = needs_scale || holder.is_stored(&scale);
        let scale = has_scale.then(|| holder.bind_as(&format!("{prefix}per_layer_token_embd.scale"), scale));
        Ok((table, scale.transpose()?))
    }

    /// The rows of all heads with their padding, and the values in a row.
    fn table_shape(&self, layer: &Builder) -> Result<[usize; 2]> {
        let (settings, heads) = (layer.settings, self.hash.heads.len());
        let needed = self.hash.heads.iter().map(|head| head.end).fold(0, u64::max);
        at_most("n-gram table's length", needed, MAX_NGRAM_ROWS)?;
        let [rows, columns] = if settings.is_gguf() {
            let stored = settings.gguf_tensor("per_layer_token_embd.weight").map(|table| &table.shape[..]);
            let Some(&[rows, columns]) = stored else {
                return Err(Problem::Invalid("tensor `per_layer_token_embd.weight` is missing, or no matrix".into()));
            };
            settings.allow_only("{arch}.embedding_length_per_layer_input", columns)?;
            [rows, columns]
        } else {
            let width = settings.get("ple_embed_dim")?.unwrap_or(layer.width);
            if !width.is_multiple_of(heads) {
                return Err(Problem::Invalid(format!("{heads} n-gram heads cannot share {width} values")));
            }
            let unit = settings.require("make_ngram_vocab_size_divisible_by")?;
            within("n-gram table's padding", unit, MAX_VOCABULARY)?;
            [(needed as usize).next_multiple_of(unit), width / heads]
        };
        within("n-gram embedding's size", heads.saturating_mul(columns), MAX_WIDTH)?;
        if !self.hash.is_valid(rows as u64) {
            return Err(Problem::Invalid(format!("an n-gram head is empty, or lies outside the table's {rows} rows")));
        }
        Ok([rows, columns])
    }
}
