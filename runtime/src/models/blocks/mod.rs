//! The graph builder, and the blocks that families write their forward passes in. Each block checks its sizes, binds
//! its tensors and appends its nodes.

mod attention;
pub mod checks;
mod draft_head;
mod drafter;
mod feed_forward;
mod latent;
mod layer;
mod mamba;
mod ngram;
mod ngram_hash;
mod rope;
mod sparse;
mod streams;
mod vision;

use std::{cell::RefCell, collections::HashMap, rc::Rc};

pub use attention::{Heads, check_delta};
use checks::{even_within, finite, shared_evenly, within};
pub use feed_forward::{Experts, Ffn};
pub use latent::LatentKind;
pub use layer::ATTENTION_TYPES;
pub use ngram::NgramEmbedding;
use offload_kernels::Attention;
use offload_placement::{
    CacheId, DraftKind, GraphId, Norm, Op, Port, Program, Projection, Role, Rows, TensorId, Unit, UnitKind, ValueId,
};
pub use rope::Rotation;
pub use sparse::IndexerSelection;
pub use streams::ResidualStreams;
pub use vision::{PatchHeads, axial_rope};

use super::{
    ModelSettings, Network, Result, TensorRewrite,
    tensors::{HEAD_EMBEDDING_NORM, HEAD_NORM, MatrixSpec, TensorBinder, TensorRequest},
};
use crate::checkpoint::{Checkpoint, Problem, limits::*};

/// Builds a model's program node by node. A clone from [`Builder::layer`] builds one layer of the same program.
#[derive(Clone)]
pub struct Builder<'a> {
    pub settings: &'a ModelSettings<'a>,
    pub vocabulary: usize,
    pub width: usize,
    pub eps: f32,
    pub layer_count: usize,
    layer: Option<usize>,
    /// The offset of this graph's layer numbers in the program, since a drafter's layers follow the model's.
    first_layer: usize,
    /// Input rows per image token, or zero without a vision tower.
    image_rows: usize,
    state: Rc<RefCell<BuilderState<'a>>>,
}

/// What all clones of a [`Builder`] share.
struct BuilderState<'a> {
    program: Program,
    binder: TensorBinder<'a>,
    embedding: Option<TensorId>,
    /// The input of the current layer.
    residual: Option<ValueId>,
    /// The results of [`Builder::keep_wanted`], by input.
    narrowed: HashMap<ValueId, ValueId>,
}

impl<'a> Builder<'a> {
    /// Runs the family's forward pass, and refuses any setting or tensor that it should have used.
    pub fn run(
        settings: &'a ModelSettings<'a>,
        checkpoint: &'a Checkpoint,
        image_rows: usize,
    ) -> Result<(Network, Vec<TensorRewrite>)> {
        if settings.is_only_a_head() {
            return Err(Problem::Invalid(
                "this only drafts for another model; name that, and pass this with --draft".into(),
            ));
        }
        Builder::run_on(settings, TensorBinder::new(settings, checkpoint)?, Program::default(), image_rows)
    }

    /// Like [`Builder::run`], into the last graph of `program`.
    fn run_on(
        settings: &'a ModelSettings<'a>,
        binder: TensorBinder<'a>,
        program: Program,
        image_rows: usize,
    ) -> Result<(Network, Vec<TensorRewrite>)> {
        let family = settings.family;
        let (layers, draft_layers) = settings.layer_counts()?;
        within("layer count", layers, MAX_LAYERS)?;
        let trained_context = settings.require("max_position_embeddings")?;
        within("context length", trained_context, usize::MAX)?;

        let vocabulary = match settings.gguf_tensor("token_embd.weight").and_then(|table| table.shape.first()) {
            Some(&rows) => rows,
            None if settings.is_gguf() => return Err(Problem::Invalid("tensor `token_embd.weight` is missing".into())),
            None => settings.require("vocab_size")?,
        };
        let first_tensor = program.tensors().len();
        let model = Builder::new(settings, binder, program, [vocabulary, layers * family.blocks_per_layer])?;
        let model = Builder { image_rows, ..model };
        let logits = (family.forward)(&model)?;
        let (program, binder) = model.end(logits);

        settings.refuse_unread(program.tensors()[first_tensor..].iter().any(|tensor| tensor.role == Role::Expert))?;
        let (weights, rewrites) = binder.finish(layers..layers.saturating_add(draft_layers))?;
        at_most("parameter count", program.parameters(), MAX_PARAMETERS)?;
        Ok((Network { family: family.name(), trained_context, program, weights }, rewrites))
    }

    fn new(
        settings: &'a ModelSettings<'a>,
        binder: TensorBinder<'a>,
        program: Program,
        [vocabulary, layer_count]: [usize; 2],
    ) -> Result<Self> {
        let width: usize = settings.require("hidden_size")?;
        let eps: f32 = settings.require("rms_norm_eps")?;
        within("vocabulary size", vocabulary, MAX_VOCABULARY)?;
        within("hidden size", width, MAX_WIDTH)?;
        finite("the norm's epsilon", &[eps.sqrt()])?;
        let first_layer = drafter::layers_of(&program);
        let state = BuilderState { program, binder, embedding: None, residual: None, narrowed: HashMap::new() };
        Ok(Builder {
            settings,
            vocabulary,
            width,
            eps,
            layer_count,
            layer: None,
            first_layer,
            image_rows: 0,
            state: Rc::new(state.into()),
        })
    }

    /// Ends the graph with its logits.
    fn end(self, logits: ValueId) -> (Program, TensorBinder<'a>) {
        let BuilderState { mut program, binder, .. } =
            Rc::into_inner(self.state).expect("the pass has ended").into_inner();
        program.add_output(Port::Logits, logits);
        (program, binder)
    }

    pub fn layer(&self, index: usize) -> Self {
        Builder { layer: Some(index), ..self.clone() }
    }

    pub fn layers(&self) -> impl Iterator<Item = Self> {
        (0..self.layer_count).map(|index| self.layer(index))
    }

    /// Starts a unit. The planner places the nodes of a unit together.
    pub fn enter(&self, kind: UnitKind) {
        let is_in_layer = !matches!(kind, UnitKind::Embedding | UnitKind::Head);
        let layer = self.layer.filter(|_| is_in_layer).map(|own| self.first_layer + own);
        self.state.borrow_mut().program.enter(Unit { layer, kind });
    }

    /// Each token's embedding times `scale`. At an image's positions, the vision tower's rows replace it.
    pub fn embed(&self, scale: f32) -> Result<ValueId> {
        self.enter(UnitKind::Embedding);
        let table = self.bind(self.matrix("token_embd", Role::Embedding, [self.vocabulary, self.width]))?;
        self.state.borrow_mut().embedding = Some(table);
        let x = self.node(Op::Embed { table, scale }, &[]);
        Ok(if self.takes_images() { self.node(Op::ImageRows(0..self.width), &[x]) } else { x })
    }

    /// The final norm and the LM head. The logits are multiplied by `scale`.
    pub fn head(&self, x: ValueId, scale: f32) -> Result<ValueId> {
        self.enter(UnitKind::Head);
        self.logits(self.norm("output_norm", x)?, scale)
    }

    /// The logits of rows that are normed already, times `scale`.
    fn logits(&self, hidden: ValueId, scale: f32) -> Result<ValueId> {
        self.output_features(hidden);
        if self.state.borrow().program.draft_kind().is_none() {
            self.state.borrow_mut().program.add_output(Port::Hidden, hidden);
        }
        let head = self.matrix("output", Role::Output, [self.vocabulary, self.width]);
        // A stored head wins over `tie_word_embeddings`, since the two may differ.
        let may_tie =
            self.settings.is_gguf() || self.settings.flag("tie_word_embeddings")? || self.settings.is_for_embeddings();
        let is_tied = may_tie && !self.is_stored(&head);
        let tied = self.state.borrow().embedding.filter(|_| is_tied);
        let weight = tied.map_or_else(|| self.bind(head), Ok)?;
        Ok(self.product(weight, scale, hidden))
    }

    /// Appends a node. If one input has only the rows that need logits, the other inputs are cut down to those too.
    pub fn push<const N: usize>(&self, op: Op, inputs: &[ValueId]) -> [ValueId; N] {
        let mut inputs = inputs.to_vec();
        if inputs.iter().any(|&input| self.is_narrowed(input)) {
            for input in &mut inputs {
                *input = self.keep_wanted(*input);
            }
        }
        self.state.borrow_mut().program.push(op, &inputs)
    }

    /// Like [`Builder::push`], for a node with one output.
    pub fn node(&self, op: Op, inputs: &[ValueId]) -> ValueId {
        let [output] = self.push(op, inputs);
        output
    }

    fn is_narrowed(&self, x: ValueId) -> bool {
        self.state.borrow().program[x].rows == Rows::Wanted
    }

    /// Drops the rows that need no logits. The result must not be written to a cache.
    pub fn keep_wanted(&self, x: ValueId) -> ValueId {
        if self.is_narrowed(x) {
            return x;
        }
        let BuilderState { program, narrowed, .. } = &mut *self.state.borrow_mut();
        *narrowed.entry(x).or_insert_with(|| program.push::<1>(Op::KeepWanted, &[x])[0])
    }

    pub fn width_of(&self, x: ValueId) -> usize {
        self.state.borrow().program[x].width
    }

    /// A request for a weight matrix, whose `shape` is outputs by inputs.
    pub fn matrix(&self, stem: &'static str, role: Role, shape: [usize; 2]) -> TensorRequest<'static> {
        let (layer, [outputs, inputs]) = (self.layer, shape);
        TensorRequest { layer, stem, kind: "weight", role, matrices: 1, outputs, inputs, flat: false, siblings: &[] }
    }

    pub fn vector(&self, stem: &'static str, role: Role, length: usize) -> TensorRequest<'static> {
        TensorRequest { flat: true, ..self.matrix(stem, role, [length, 1]) }
    }

    /// Finds a tensor in the checkpoint, and lists it in the program.
    pub fn bind(&self, request: TensorRequest<'_>) -> Result<TensorId> {
        let BuilderState { program, binder, .. } = &mut *self.state.borrow_mut();
        binder.bind(program, request)
    }

    /// Like [`Builder::bind`], with another `name` in the program.
    fn bind_as(&self, name: &str, request: TensorRequest<'_>) -> Result<TensorId> {
        let BuilderState { program, binder, .. } = &mut *self.state.borrow_mut();
        binder.bind_as(program, name.to_owned(), request)
    }

    pub fn bind_if(&self, is_needed: bool, request: TensorRequest<'_>) -> Result<Option<TensorId>> {
        is_needed.then(|| self.bind(request)).transpose()
    }

    /// Whether the checkpoint's files hold a tensor.
    fn is_stored(&self, request: &TensorRequest<'_>) -> bool {
        self.state.borrow().binder.is_stored(request)
    }

    /// Whether [`Builder::bind`] would find a tensor. A converted file may lack one that its original had.
    pub fn can_bind(&self, request: &TensorRequest<'_>) -> bool {
        self.state.borrow().binder.can_bind(request)
    }

    /// Lets the checkpoint hold a tensor that is not used.
    pub fn skip(&self, stem: &'static str) {
        self.state.borrow_mut().binder.skip(&self.vector(stem, Role::Attention, 1));
    }

    pub fn norm_weights(&self, stem: &'static str, width: usize) -> Result<Norm> {
        Ok(Norm { weight: self.bind(self.vector(stem, Role::Norm, width))?, eps: self.eps })
    }

    /// RMSNorm.
    pub fn norm(&self, stem: &'static str, x: ValueId) -> Result<ValueId> {
        Ok(self.node(Op::Norm(self.norm_weights(stem, self.width_of(x))?), &[x]))
    }

    /// RMSNorm of each head of `width` values, with the weights `stem` if there are any.
    pub fn head_norm(&self, stem: Option<&'static str>, width: usize, x: ValueId) -> Result<ValueId> {
        let weight = stem.map(|stem| self.bind(self.vector(stem, Role::Norm, width))).transpose()?;
        Ok(self.node(Op::HeadNorm { width, weight, eps: self.eps }, &[x]))
    }

    /// LayerNorm with a bias.
    pub fn layer_norm(&self, stem: &'static str, eps: f32, x: ValueId) -> Result<ValueId> {
        let weight = self.vector(stem, Role::Norm, self.width_of(x));
        let norm = Norm { weight: self.bind(weight)?, eps };
        let bias = self.bind(weight.bias())?;
        Ok(self.node(Op::LayerNorm { norm, bias }, &[x]))
    }

    /// `scale * (weight x)`.
    pub fn product(&self, weight: TensorId, scale: f32, x: ValueId) -> ValueId {
        self.node(Op::Linear { projections: vec![Projection { weight, bias: None }], scale }, &[x])
    }

    /// A linear layer without a bias.
    pub fn linear(&self, stem: &'static str, role: Role, outputs: usize, x: ValueId) -> Result<ValueId> {
        Ok(self.product(self.bind(self.matrix(stem, role, [outputs, self.width_of(x)]))?, 1.0, x))
    }

    /// Chunk number `index` of a row that is cut into chunks of `width` values.
    pub fn chunk(&self, index: usize, width: usize, x: ValueId) -> ValueId {
        self.node(Op::Columns(index * width..(index + 1) * width), &[x])
    }

    pub fn add(&self, x: ValueId, update: ValueId) -> ValueId {
        self.node(Op::Add { scale: 1.0 }, &[x, update])
    }
}
