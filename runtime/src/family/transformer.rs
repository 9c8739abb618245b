//! The graph of a pre-norm decoder with dense or routed feed-forward blocks.

use offload_backends::Weights;
use offload_placement::{Gated, Graph, Norm, Op, Projection, Role, RopeId, ValueId};

use super::{
    binder::{Binder, Wanted},
    spec::Spec,
};
use crate::checkpoint::Problem;

/// Builds the graph of a spec that has passed its check.
pub(super) fn build(spec: &Spec, mut binder: Binder<'_>) -> Result<(Graph, Option<Weights>), Problem> {
    let rope = binder.graph.add_rope(spec.rotation.rope(spec.head_dim, spec.pairing)?);
    let mut blocks = Blocks { spec, binder, rope };
    let table_shape = [spec.vocabulary, spec.width];

    let table = blocks.binder.bind(Wanted::matrix(None, "token_embd", Role::Embedding, table_shape))?;
    let mut hidden = blocks.node(Op::Embed { table, scale: spec.multipliers.embedding }, &[]);
    for layer in 0..spec.layers.len() {
        let mut attended = blocks.attention(layer, hidden)?;
        if layer + 1 == spec.layers.len() {
            // The cache is written, and nothing later mixes rows.
            [attended, hidden] = [attended, hidden].map(|value| blocks.node(Op::KeepWanted, &[value]));
        }
        hidden = blocks.add_attention_output(layer, hidden, attended)?;
        hidden = blocks.add_feed_forward(layer, hidden)?;
    }
    let normed = blocks.normed(None, "output_norm", hidden)?;

    // A stored head wins over `tie_word_embeddings`, since the two may differ.
    let head = Wanted::matrix(None, "output", Role::Output, table_shape);
    let weight = if spec.tied && !blocks.binder.is_stored(&head) { table } else { blocks.binder.bind(head)? };
    let projections = vec![Projection { weight, bias: None }];
    blocks.node(Op::Linear { projections, scale: spec.multipliers.logits }, &[normed]);
    blocks.binder.finish(spec.layers.len()..spec.layers.len().saturating_add(spec.draft_layers))
}

struct Blocks<'a> {
    spec: &'a Spec,
    binder: Binder<'a>,
    rope: RopeId,
}

impl Blocks<'_> {
    fn node(&mut self, op: Op, inputs: &[ValueId]) -> ValueId {
        let [output] = self.binder.graph.push(op, inputs);
        output
    }

    fn norm(&mut self, layer: Option<usize>, stem: &'static str, width: usize) -> Result<Norm, Problem> {
        Ok(Norm { weight: self.binder.bind(Wanted::vector(layer, stem, Role::Norm, width))?, eps: self.spec.eps })
    }

    fn normed(&mut self, layer: Option<usize>, stem: &'static str, input: ValueId) -> Result<ValueId, Problem> {
        let norm = self.norm(layer, stem, self.spec.width)?;
        Ok(self.node(Op::Norm(norm), &[input]))
    }

    fn projection(&mut self, matrix: Wanted, has_bias: bool) -> Result<Projection, Problem> {
        let weight = self.binder.bind(matrix)?;
        Ok(Projection { weight, bias: has_bias.then(|| self.binder.bind(matrix.bias())).transpose()? })
    }

    fn add_residual(&mut self, hidden: ValueId, update: ValueId) -> ValueId {
        self.node(Op::Add { scale: self.spec.multipliers.residual }, &[hidden, update])
    }

    /// Every head's result, before the output projection.
    fn attention(&mut self, layer: usize, hidden: ValueId) -> Result<ValueId, Problem> {
        let (spec, shape) = (self.spec, self.spec.attention(&self.spec.layers[layer]));
        let normed = self.normed(Some(layer), "attn_norm", hidden)?;
        let (q, kv) = (spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim);
        let parts = [("attn_q", q, [0, 2 * kv]), ("attn_k", kv, [q, kv]), ("attn_v", kv, [q + kv, 0])];
        let projections = parts.into_iter().map(|(stem, outputs, neighbours)| {
            let matrix = Wanted::matrix(Some(layer), stem, Role::Attention, [outputs, spec.width]);
            self.projection(Wanted { neighbours, ..matrix }, spec.input_biases)
        });
        let projections = projections.collect::<Result<_, _>>()?;
        let qkv: [ValueId; 3] = self.binder.graph.push(Op::Linear { projections, scale: 1.0 }, &[normed]);
        let mut head_norm = |stem| self.norm(Some(layer), stem, spec.head_dim);
        let head_norms =
            if spec.family.head_norms { Some([head_norm("attn_q_norm")?, head_norm("attn_k_norm")?]) } else { None };
        Ok(self.node(Op::Attention { shape, rope: self.rope, head_norms, sinks: None }, &qkv))
    }

    fn add_attention_output(&mut self, layer: usize, hidden: ValueId, attended: ValueId) -> Result<ValueId, Problem> {
        let shape = [self.spec.width, self.spec.heads * self.spec.head_dim];
        let matrix = Wanted::matrix(Some(layer), "attn_output", Role::Attention, shape);
        let projections = vec![self.projection(matrix, self.spec.output_bias)?];
        let update = self.node(Op::Linear { projections, scale: 1.0 }, &[attended]);
        Ok(self.add_residual(hidden, update))
    }

    fn add_feed_forward(&mut self, layer: usize, hidden: ValueId) -> Result<ValueId, Problem> {
        let normed = self.normed(Some(layer), "ffn_norm", hidden)?;
        let update = match self.spec.layers[layer].routing {
            None => {
                let gated = self.gated(layer, ["ffn_gate", "ffn_up", "ffn_down"], Role::Ffn, None)?;
                self.node(Op::Ffn(gated), &[normed])
            }
            Some(routing) => {
                let shape = [routing.experts, self.spec.width];
                let router = self.binder.bind(Wanted::matrix(Some(layer), "ffn_gate_inp", Role::Router, shape))?;
                let choices = self.node(Op::Route { router, bias: None, selection_bias: None, routing }, &[normed]);
                let stems = ["ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"];
                let gated = self.gated(layer, stems, Role::Expert, Some(routing.experts))?;
                self.node(Op::Experts(gated), &[normed, choices])
            }
        };
        Ok(self.add_residual(hidden, update))
    }

    fn gated(
        &mut self,
        layer: usize,
        [gate, up, down]: [&'static str; 3],
        role: Role,
        experts: Option<usize>,
    ) -> Result<Gated, Problem> {
        let (width, inner) = (self.spec.width, self.spec.layers[layer].ffn_width);
        let mut bind = |stem, shape, neighbours| {
            self.binder.bind(Wanted { experts, neighbours, ..Wanted::matrix(Some(layer), stem, role, shape) })
        };
        Ok(Gated::plain(
            bind(gate, [inner, width], [0, inner])?,
            bind(up, [inner, width], [inner, 0])?,
            bind(down, [width, inner], [0, 0])?,
        ))
    }
}
