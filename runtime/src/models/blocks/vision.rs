//! The blocks of vision towers, and the text model's inputs from one.

use offload_kernels::{Axis, Pairing, Rope};
use offload_placement::Cache;

use super::*;
use crate::{
    models::{TowerNetwork, families::towers::TowerFamily},
    vision::MAX_PATCH_SIDE,
};

/// The attention heads of a vision tower. All of its layers reuse one KV cache.
pub struct PatchHeads {
    pub shape: Attention,
    cache: CacheId,
}

/// Axial RoPE: `width` values are rotated by the position along each of `axes` in turn.
pub fn axial_rope(theta: f32, width: usize, axes: &[Axis]) -> Rope {
    let frequencies = (0..width / 2).map(|pair| 1.0 / theta.powf((2 * pair) as f32 / width as f32));
    Rope {
        pairing: Pairing::Halves,
        frequencies: axes.iter().flat_map(|_| frequencies.clone()).collect(),
        magnitude: 1.0,
        lag: 0,
        axes: axes.iter().flat_map(|&axis| vec![axis; width / 2]).collect(),
    }
}

impl<'a> Builder<'a> {
    /// Builds the vision tower of `checkpoint`, for a text model whose hidden size is `text_width`.
    pub fn run_tower(
        settings: &'a ModelSettings<'a>,
        tower: &TowerFamily,
        checkpoint: &'a Checkpoint,
        text_width: usize,
    ) -> Result<TowerNetwork> {
        let layers = settings.require("num_hidden_layers")?;
        within("layer count", layers, MAX_LAYERS)?;
        let binder = TensorBinder::for_tower(settings, checkpoint, tower)?;
        let builder = Builder::new(settings, binder, Program::default(), [1, layers])?;
        let (embeddings, preprocessing) = (tower.forward)(&builder, &settings.image_processor()?, text_width)?;
        preprocessing.check()?;
        let BuilderState { mut program, binder, .. } =
            Rc::into_inner(builder.state).expect("the pass has ended").into_inner();
        program.add_output(Port::Embeddings, embeddings);
        let (weights, rewrites) = binder.finish(0..0)?;
        let image_rows = program[embeddings].width / text_width;
        Ok(TowerNetwork { program, weights, rewrites, preprocessing, markup: tower.markup, image_rows })
    }

    pub fn takes_images(&self) -> bool {
        self.image_rows > 0
    }

    /// Qwen3-VL's DeepStack features, which are added to the outputs of the first layers.
    pub fn deep_image_features(&self) -> Vec<ValueId> {
        (1..self.image_rows)
            .map(|row| self.node(Op::ImageRows(row * self.width..(row + 1) * self.width), &[]))
            .collect()
    }

    /// The side of a patch, in pixels.
    pub fn patch_side(&self) -> Result<usize> {
        let side = self.settings.require("patch_size")?;
        within("patch size", side, MAX_PATCH_SIDE)?;
        Ok(side)
    }

    /// Projects each patch's pixel `values` through the matrices `stems`, and adds its position embedding.
    pub fn embed_patches(&self, stems: &[&'static str], values: usize, has_bias: bool) -> Result<ValueId> {
        self.enter(UnitKind::Embedding);
        let pixels = self.node(Op::ImageRows(0..values), &[]);
        let mut x = self.node(Op::ImageRows(values..values + self.width), &[]);
        self.layer(0).enter(UnitKind::Attention);
        for (index, &stem) in stems.iter().enumerate() {
            x = self.add(x, self.affine(stem, self.width, has_bias && index == 0, pixels)?);
        }
        Ok(x)
    }

    /// Binds the tables of position embeddings, which only the host reads.
    pub fn position_tables(&self, matrices: usize, rows: usize) -> Result<TensorId> {
        within("number of positions", rows, MAX_VOCABULARY)?;
        self.bind(TensorRequest { matrices, ..self.matrix("position_embd", Role::Embedding, [rows, self.width]) })
    }

    /// A linear layer with an optional bias.
    pub fn affine(&self, stem: &'static str, outputs: usize, has_bias: bool, x: ValueId) -> Result<ValueId> {
        let [output] = self.project([(stem, outputs)], has_bias, x)?;
        Ok(output)
    }

    /// Clamps `x` to the bounds that are stored beside the matrix `stem` under these two `endings`, if there are any.
    pub fn clamp(&self, stem: &'static str, endings: [&str; 2], x: ValueId) -> Result<ValueId> {
        let [low, high] = endings.map(|ending| {
            self.state.borrow_mut().binder.scalar_beside(&self.matrix(stem, Role::Attention, [1, 1]), ending)
        });
        match (low?, high?) {
            (None, None) => Ok(x),
            (Some(low), Some(high)) if low <= high => {
                Ok(self.node(Op::Clamp { low: low.max(f32::MIN), high: high.min(f32::MAX) }, &[x]))
            }
            _ => Err(Problem::Invalid(format!("the bounds of `{stem}` in layer {} are no range", self.index()))),
        }
    }

    /// Without a `scale`, scores are divided by the root of a head's size.
    pub fn patch_heads(&self, scale: Option<f32>) -> Result<PatchHeads> {
        let heads: usize = self.settings.require("num_attention_heads")?;
        let kv_heads = self.settings.get("num_key_value_heads")?.unwrap_or(heads);
        shared_evenly(heads, "KV", kv_heads)?;
        let head_dim = self.settings.get("head_dim")?.unwrap_or(self.width / heads);
        even_within("half of head_dim", head_dim / 2, Attention::MAX_HEAD_DIM / 2)?;
        even_within("head_dim", head_dim, Attention::MAX_HEAD_DIM)?;
        let scale = scale.unwrap_or((head_dim as f32).sqrt().recip());
        let shape = Attention { heads, kv_heads, head_dim, value_dim: head_dim, scale, window: None, is_causal: false };
        let cache = Cache::paged(shape.kv_shape(Default::default()), None);
        Ok(PatchHeads { shape, cache: self.state.borrow_mut().program.add_cache(cache) })
    }

    /// Lets every patch attend to all, after any rotation.
    pub fn attend_patches(&self, heads: &PatchHeads, rope: Option<Rope>, qkv: [ValueId; 3]) -> ValueId {
        // The kernels rotate at least one pair, here by an angle of zero.
        let still = || Rope { frequencies: vec![0.0], ..axial_rope(1.0, 0, &[]) };
        let rope = self.intern_rope(rope.unwrap_or_else(still));
        let op = Op::Attention { shape: heads.shape, rope, head_norms: [None; 2], sinks: None };
        self.state.borrow_mut().program.push_with(op, &qkv, vec![heads.cache])[0]
    }

    /// A layer of the usual vision transformer: layer norms, biases, and a GELU network of these `stems`.
    pub fn vit_layer(
        &self,
        heads: &PatchHeads,
        rope: Option<Rope>,
        stems: &[&'static str; 3],
        x: ValueId,
    ) -> Result<ValueId> {
        self.enter(UnitKind::Attention);
        let qkv = self.project(heads.qkv(), true, self.layer_norm("ln1", self.eps, x)?)?;
        let x = self.add(x, self.affine("attn_out", self.width, true, self.attend_patches(heads, rope, qkv))?);
        self.enter(UnitKind::FeedForward);
        Ok(self.add(x, self.biased_gelu(stems, self.layer_norm("ln2", self.eps, x)?)?))
    }

    /// Concatenates each square of `side` by `side` patches into one row.
    pub fn join_patches(&self, side: usize, x: ValueId) -> Result<ValueId> {
        within("side of the patches that make a token", side, MAX_PATCH_SIDE)?;
        within("width of the patches that make a token", side * side * self.width, MAX_WIDTH)?;
        Ok(self.node(Op::JoinRows(side * side), &[x]))
    }
}

impl PatchHeads {
    /// The query, key and value matrices.
    pub fn qkv(&self) -> [MatrixSpec; 3] {
        let Attention { heads, kv_heads, head_dim, .. } = self.shape;
        [("attn_q", heads * head_dim), ("attn_k", kv_heads * head_dim), ("attn_v", kv_heads * head_dim)]
    }
}
