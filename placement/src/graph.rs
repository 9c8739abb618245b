//! A model's computation as plain data: a DAG of coarse operations over rows of `f32` values.

use std::ops::Index;

use offload_kernels::{Delta, Format, Rope};

use crate::Op;

macro_rules! ids {
    ($($(#[$doc:meta])* $id:ident indexes $field:ident: $item:ty;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub struct $id(pub usize);

        impl Index<$id> for Graph {
            type Output = $item;

            fn index(&self, id: $id) -> &$item {
                &self.$field[id.0]
            }
        }
    )*};
}

ids! {
    /// An index into [`Graph::tensors`].
    TensorId indexes tensors: Tensor;
    /// An index into [`Graph::values`].
    ValueId indexes values: Value;
    /// An index into [`Graph::nodes`].
    NodeId indexes nodes: Node;
    /// An index into [`Graph::ropes`].
    RopeId indexes ropes: Rope;
}

/// What a tensor is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Role {
    /// The token embedding, which may be the output head too.
    Embedding,
    /// The weights of a norm.
    Norm,
    /// An attention block's projections and their biases.
    Attention,
    /// A dense feed-forward block.
    Ffn,
    /// The matrix that scores experts.
    Router,
    /// Routed experts.
    Expert,
    /// The output head.
    Output,
}

impl Role {
    /// The name shown to users.
    pub fn name(self) -> &'static str {
        match self {
            Role::Embedding => "embedding",
            Role::Norm => "norm",
            Role::Attention => "attention",
            Role::Ffn => "ffn",
            Role::Router => "router",
            Role::Expert => "expert",
            Role::Output => "output",
        }
    }
}

/// The shape and format of a stack of matrices. A vector is one matrix of one row.
#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    /// The name shown to users, unique in its graph.
    pub name: String,
    /// What it is for.
    pub role: Role,
    /// How it is stored.
    pub format: Format,
    /// One for each expert or head, or else one.
    pub matrices: usize,
    /// Outputs of each matrix.
    pub rows: usize,
    /// Inputs of each matrix.
    pub columns: usize,
    /// The rows and columns that share an `f32` scale, if such scales are stored beside the weights.
    pub scale_tile: Option<[usize; 2]>,
}

impl Tensor {
    /// The number of weights in one matrix.
    pub fn matrix_parameters(&self) -> u64 {
        self.rows as u64 * self.columns as u64
    }

    /// The stored size of one matrix.
    pub fn matrix_bytes(&self) -> u64 {
        self.rows as u64 * self.format.row_bytes(self.columns) as u64
    }

    /// The stored size of all matrices.
    pub fn bytes(&self) -> u64 {
        self.matrices as u64 * self.matrix_bytes()
    }
}

/// Which rows of a batch a value has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rows {
    /// Every row.
    All,
    /// The rows that want logits.
    Wanted,
}

/// An intermediate result: `width` 32-bit words per row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Value {
    /// Words per row.
    pub width: usize,
    /// Which rows it has.
    pub rows: Rows,
}

/// An operation with its inputs and outputs.
#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    /// What it computes.
    pub op: Op,
    /// In the order that the operation lists.
    pub inputs: Vec<ValueId>,
    /// Written by this node alone.
    pub outputs: Vec<ValueId>,
}

/// A whole model. Every node follows those it reads, and the last one yields the logits.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Graph {
    /// The weights, each listed once however many nodes read it.
    pub tensors: Vec<Tensor>,
    /// The intermediate results.
    pub values: Vec<Value>,
    /// The operations.
    pub nodes: Vec<Node>,
    /// The rotations, shared between attention blocks.
    pub ropes: Vec<Rope>,
}

impl Graph {
    /// Lists a tensor.
    pub fn add_tensor(&mut self, tensor: Tensor) -> TensorId {
        self.tensors.push(tensor);
        TensorId(self.tensors.len() - 1)
    }

    /// Lists a rotation.
    pub fn add_rope(&mut self, rope: Rope) -> RopeId {
        self.ropes.push(rope);
        RopeId(self.ropes.len() - 1)
    }

    /// Appends a node and returns its `N` outputs.
    ///
    /// # Panics
    /// If the inputs do not fit the operation. Shapes from files must be checked before.
    pub fn push<const N: usize>(&mut self, op: Op, inputs: &[ValueId]) -> [ValueId; N] {
        let rows = match (&op, inputs) {
            (Op::KeepWanted, _) => Rows::Wanted,
            (_, []) => Rows::All,
            (_, [first, rest @ ..]) => {
                assert!(rest.iter().all(|&other| self[other].rows == self[*first].rows), "rows differ");
                self[*first].rows
            }
        };
        let input_widths: Vec<usize> = inputs.iter().map(|&input| self[input].width).collect();
        let widths = self.output_widths(&op, &input_widths);
        let widths: [usize; N] = widths
            .and_then(|widths| widths.try_into().ok())
            .unwrap_or_else(|| panic!("{op:?} cannot turn widths {input_widths:?} into {N} outputs"));
        let outputs = widths.map(|width| {
            self.values.push(Value { width, rows });
            ValueId(self.values.len() - 1)
        });
        self.nodes.push(Node { op, inputs: inputs.to_vec(), outputs: outputs.to_vec() });
        outputs
    }

    fn output_widths(&self, op: &Op, inputs: &[usize]) -> Option<Vec<usize>> {
        let reads = |tensor: TensorId, width: usize| self[tensor].columns == width;
        let holds = |vector: Option<TensorId>, width: usize| vector.is_none_or(|vector| reads(vector, width));
        match (op, inputs) {
            (Op::Embed { table, .. }, []) => Some(vec![self[*table].columns]),
            (Op::Norm(norm), &[x]) => reads(norm.weight, x).then(|| vec![x]),
            (Op::Linear { projections, .. }, &[x]) => {
                projections.iter().map(|each| reads(each.weight, x).then(|| self[each.weight].rows)).collect()
            }
            (&Op::HeadLinear { weight, .. }, &[x]) => {
                let stack = &self[weight];
                (x == stack.matrices * stack.columns).then(|| vec![stack.matrices * stack.rows])
            }
            (&Op::Split { parts, first }, &[x]) => (x.is_multiple_of(parts) && (1..x).contains(&(parts * first)))
                .then(|| vec![parts * first, x - parts * first]),
            (Op::Gate, &[x, gates]) => x.is_multiple_of(gates).then(|| vec![x]),
            (&Op::Attention { shape, rope, sinks, .. }, &[q, k, v]) => {
                let kv = shape.kv_heads * shape.head_dim;
                let fits = [q, k, v] == [shape.heads * shape.head_dim, kv, kv] && self[rope].width() <= shape.head_dim;
                (fits && holds(sinks, shape.heads)).then(|| vec![q])
            }
            (&Op::LatentAttention { shape, rope }, _) => {
                let widths = [shape.heads * shape.rank, shape.heads * shape.rotary, shape.rank, shape.rotary];
                (shape.is_valid() && inputs == widths && self[rope].width() == shape.rotary).then(|| vec![widths[0]])
            }
            (Op::DeltaAttention { shape, weights }, _) => {
                let ([q, k, v], decays) = (shape.widths(), shape.heads * shape.decays());
                let convolves = weights
                    .convolutions
                    .into_iter()
                    .zip([q, k, v])
                    .all(|(taps, width)| reads(taps, Delta::TAPS * width));
                let vectors_fit = reads(weights.rates, shape.heads)
                    && reads(weights.decay_bias, decays)
                    && reads(weights.norm.weight, shape.value_dim);
                (shape.is_valid() && inputs == [q, k, v, decays, shape.heads, v] && convolves && vectors_fit)
                    .then(|| vec![v])
            }
            (Op::Ffn(gated), &[x]) | (Op::Experts(gated), &[x, _]) => {
                let stacks @ [gate, up, down] = gated.tensors().map(|tensor| &self[tensor]);
                let fits = [gate.columns, up.columns, down.rows] == [x; 3] && [gate.rows, up.rows] == [down.columns; 2];
                let mut biases = gated.biases.into_iter().flatten().zip(stacks);
                (fits && biases.all(|(bias, stack)| reads(bias, stack.matrices * stack.rows))).then(|| vec![x])
            }
            (&Op::Route { router, bias, selection_bias, routing }, &[x]) => {
                let fits = reads(router, x) && holds(bias, routing.experts) && holds(selection_bias, routing.experts);
                let identities = (routing.identities > 0).then_some(x);
                (fits && routing.is_valid()).then(|| [2 * routing.used].into_iter().chain(identities).collect())
            }
            (Op::Claim(_), &[choices]) => Some(vec![choices; 2]),
            (Op::Add { .. }, &[a, b]) => (a == b).then(|| vec![a]),
            (Op::KeepWanted, &[x]) => Some(vec![x]),
            _ => None,
        }
    }

    /// The value that holds the logits.
    pub fn logits(&self) -> ValueId {
        self.nodes.last().expect("a graph has nodes").outputs[0]
    }

    /// The number of weights in the model.
    pub fn parameters(&self) -> u64 {
        self.tensors.iter().map(|tensor| tensor.matrices as u64 * tensor.matrix_parameters()).sum()
    }

    /// The size of one sequence's recurrent state, in all nodes together.
    pub fn state_bytes(&self) -> usize {
        self.nodes.iter().map(|node| node.op.state_bytes()).sum()
    }

    /// The node that makes one of `reader`'s inputs. It is seldom far back.
    pub(crate) fn maker(&self, reader: NodeId, input: usize) -> NodeId {
        let value = self[reader].inputs[input];
        let earlier = self.nodes[..reader.0].iter().rposition(|node| node.outputs.contains(&value));
        NodeId(earlier.expect("every node follows those it reads"))
    }

    /// The node that chooses for an [`Op::Experts`] node, past any claim.
    pub(crate) fn chooser(&self, experts: NodeId) -> NodeId {
        let maker = self.maker(experts, 1);
        if matches!(self[maker].op, Op::Claim(_)) { self.maker(maker, 0) } else { maker }
    }

    /// How many of a row's choices an [`Op::Experts`] node multiplies, on average: identities take their share.
    pub(crate) fn experts_multiplied(&self, experts: NodeId) -> f64 {
        let share = match self[self.chooser(experts)].op {
            Op::Route { routing, .. } => routing.stored_experts() as f64 / routing.experts as f64,
            _ => 1.0,
        };
        share * self.experts_used(&self[experts]) as f64
    }

    /// How many experts each row of an [`Op::Experts`] node chooses.
    pub fn experts_used(&self, node: &Node) -> usize {
        self[node.inputs[1]].width / 2
    }
}
