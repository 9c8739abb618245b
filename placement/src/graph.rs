//! A model's computation as plain data: a DAG of coarse operations over rows of `f32` values.

use std::ops::Index;

use offload_kernels::{Attention, Format, Rope, Routing};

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
    /// One for each expert, or else one.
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

/// An RMS norm.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norm {
    /// One weight for each value normed together.
    pub weight: TensorId,
    /// Added to the mean square.
    pub eps: f32,
}

/// One matrix product of a [`Op::Linear`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Projection {
    /// The matrix.
    pub weight: TensorId,
    /// Added to the product.
    pub bias: Option<TensorId>,
}

/// The matrices of `down(silu(gate(x)) * up(x))`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gated {
    /// Feeds the activation.
    pub gate: TensorId,
    /// Multiplies the activation.
    pub up: TensorId,
    /// Returns to the model's width.
    pub down: TensorId,
}

impl Gated {
    /// Gate, up and down.
    pub fn tensors(&self) -> [TensorId; 3] {
        [self.gate, self.up, self.down]
    }
}

/// What a node computes. Each has one output unless it says otherwise.
#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    /// No input. Each token's row of `table`, times `scale`.
    Embed {
        /// A row per token.
        table: TensorId,
        /// Multiplies the row.
        scale: f32,
    },
    /// `[x]`, normed.
    Norm(Norm),
    /// `[x]`. An output per projection: `scale * (weight x) + bias`.
    Linear {
        /// The matrices that read `x`.
        projections: Vec<Projection>,
        /// Multiplies each product.
        scale: f32,
    },
    /// `[q, k, v]`. Norms and rotates each head of `q` and `k`, caches `k` and `v`, and attends.
    Attention {
        /// Heads, scale and window.
        shape: Attention,
        /// The rotation.
        rope: RopeId,
        /// The norms of each query head and each key head.
        head_norms: Option<[Norm; 2]>,
    },
    /// `[x]`, through a dense feed-forward block.
    Ffn(Gated),
    /// `[x]`. Each row's [`offload_kernels::Choice`]s, two words each.
    Route {
        /// A row per expert.
        router: TensorId,
        /// How experts are chosen.
        routing: Routing,
    },
    /// `[x, choices]`. The weighted sum of the chosen experts, less those that run elsewhere.
    Experts(Gated),
    /// `[choices]`. Two outputs: the choices that this device takes, and those that it leaves.
    ///
    /// Only the planner adds this, in front of experts that a device caches or streams. Each
    /// output has [`offload_kernels::Choice::ELSEWHERE`] in the places of the other.
    Claim(Gated),
    /// `[a, b]`. `a + scale * b`.
    Add {
        /// Multiplies `b`.
        scale: f32,
    },
    /// `[x]`. The rows that want logits.
    KeepWanted,
}

impl Op {
    /// The tensors that the operation reads.
    pub fn tensors(&self) -> Vec<TensorId> {
        match self {
            Op::Embed { table: tensor, .. } | Op::Route { router: tensor, .. } => vec![*tensor],
            Op::Norm(norm) => vec![norm.weight],
            Op::Linear { projections, .. } => {
                projections.iter().flat_map(|each| [Some(each.weight), each.bias]).flatten().collect()
            }
            Op::Attention { head_norms, .. } => head_norms.iter().flatten().map(|norm| norm.weight).collect(),
            Op::Ffn(gated) | Op::Experts(gated) => gated.tensors().to_vec(),
            Op::Claim(_) | Op::Add { .. } | Op::KeepWanted => Vec::new(),
        }
    }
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
        match (op, inputs) {
            (Op::Embed { table, .. }, []) => Some(vec![self[*table].columns]),
            (Op::Norm(norm), &[x]) => reads(norm.weight, x).then(|| vec![x]),
            (Op::Linear { projections, .. }, &[x]) => {
                projections.iter().map(|each| reads(each.weight, x).then(|| self[each.weight].rows)).collect()
            }
            (Op::Attention { shape, .. }, &[q, k, v]) => {
                let kv = shape.kv_heads * shape.head_dim;
                ([q, k, v] == [shape.heads * shape.head_dim, kv, kv]).then(|| vec![q])
            }
            (Op::Ffn(gated), &[x]) | (Op::Experts(gated), &[x, _]) => {
                let [gate, up, down] = gated.tensors().map(|tensor| &self[tensor]);
                let fits = [gate.columns, up.columns, down.rows] == [x; 3] && [gate.rows, up.rows] == [down.columns; 2];
                fits.then(|| vec![x])
            }
            (Op::Route { router, routing }, &[x]) => reads(*router, x).then(|| vec![2 * routing.used]),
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

    /// How many experts each row of an [`Op::Experts`] node chooses.
    pub fn experts_used(&self, node: &Node) -> usize {
        self[node.inputs[1]].width / 2
    }
}
