//! The input and output blocks of multi-token prediction (MTP) heads.

use super::*;

impl Builder<'_> {
    /// A head's inputs: the next token's embedding times `scale`, and the model's hidden state (its "features"), which
    /// must be `feature_width` wide.
    pub fn head_inputs(&self, feature_width: usize, scale: f32) -> Result<[ValueId; 2]> {
        let (table, found) = {
            let program = &self.state.borrow().program;
            let features = program.output(GraphId::TEXT, Port::Features).expect("a text graph has features");
            (self.model_tensor(EMBEDDING).expect("a model has an embedding"), program[features].width)
        };
        if found != feature_width {
            return Err(Problem::Invalid(format!("it is a head for rows of {feature_width} values, not of {found}")));
        }
        let features = self.state.borrow_mut().program.add_input(Port::Features, feature_width);
        self.enter(UnitKind::Embedding);
        let embedded = self.node(Op::Embed { table, scale }, &[]);
        self.enter(UnitKind::Attention);
        Ok([embedded, features])
    }

    /// The input of a head's layer, in a model with one residual stream.
    pub fn head_input(&self) -> Result<ValueId> {
        let [embedded, features] = self.head_inputs(self.width, 1.0)?;
        let normed = [self.norm(HEAD_EMBEDDING_NORM, embedded)?, self.norm("nextn.hnorm", features)?];
        self.linear("nextn.eh_proj", Role::Attention, self.width, self.join(normed))
    }

    /// Like [`Builder::head_input`], for `count` residual streams. Each gets the token and its own part of the normed
    /// features.
    pub fn head_streams(&self, count: usize, norm: impl FnOnce(ValueId) -> Result<ValueId>) -> Result<ValueId> {
        let width = self.width;
        let [embedded, features] = self.head_inputs(count * self.width, 1.0)?;
        let embedded = self.norm(HEAD_EMBEDDING_NORM, embedded)?;
        let features = norm(features)?;
        let streams = (0..count).map(|index| self.chunk(index, width, features));
        let bind = |stem, inputs| self.bind(self.matrix(stem, Role::Attention, [width, inputs]));
        // GGUF has the two matrices side by side.
        let projected: Vec<ValueId> = if self.settings.is_gguf() {
            let both = bind("nextn.eh_proj", 2 * width)?;
            streams.map(|stream| self.product(both, 1.0, self.join([embedded, stream]))).collect()
        } else {
            let token = self.product(bind("nextn.e_proj", width)?, 1.0, embedded);
            let of_features = bind("nextn.h_proj", width)?;
            streams.map(|stream| self.add(self.product(of_features, 1.0, stream), token)).collect()
        };
        Ok(projected.into_iter().reduce(|earlier, stream| self.join([earlier, stream])).expect("there are streams"))
    }

    /// Concatenates two rows.
    pub fn join(&self, parts: [ValueId; 2]) -> ValueId {
        self.node(Op::Join { parts: 1 }, &parts)
    }

    /// A head's final norm and logits. The normed row is also the input of its next draft.
    pub fn head_output(&self, x: ValueId) -> Result<ValueId> {
        self.enter(UnitKind::Head);
        let normed = self.norm(HEAD_NORM, x)?;
        self.output_features(normed);
        self.logits_of_head(normed)
    }

    /// The logits of a head's normed rows, by the model's own output matrix.
    pub fn logits_of_head(&self, normed: ValueId) -> Result<ValueId> {
        let weight = self.model_tensor(OUTPUT).or(self.model_tensor(EMBEDDING)).expect("a model has an embedding");
        if self.state.borrow().program[weight].columns != self.width_of(normed) {
            return Err(Problem::Invalid("it is a head for a model of another width".into()));
        }
        Ok(self.product(weight, 1.0, normed))
    }

    /// Makes `x` the graph's `Features` output, which a draft head reads, unless it has one already.
    pub fn output_features(&self, x: ValueId) {
        let program = &mut self.state.borrow_mut().program;
        let graph = GraphId(program.graphs().len() - 1);
        if program.draft_kind() != Some(DraftKind::Model) && program.output(graph, Port::Features).is_none() {
            program.add_output(Port::Features, x);
        }
    }

    /// The model's last cache with a sliding window, or its last without one.
    pub fn last_model_cache(&self, has_window: bool) -> Option<CacheId> {
        let caches = self.state.borrow().program.caches().to_vec();
        caches.iter().rposition(|cache| cache.window().is_some() == has_window).map(CacheId)
    }

    fn model_tensor(&self, name: &str) -> Option<TensorId> {
        self.state.borrow().program.tensors().iter().position(|tensor| tensor.name == name).map(TensorId)
    }
}

const EMBEDDING: &str = "token_embd.weight";
const OUTPUT: &str = "output.weight";
