//! The shapes and formats of weights.

use offload_kernels::Format;

/// The part of a model that a tensor belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Role {
    /// A table that is looked up. The token embedding may be the output head too.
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
    /// One for each expert, head or shard of a table, or else one.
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

    /// The stored size of one row.
    pub fn row_bytes(&self) -> usize {
        self.format.row_bytes(self.columns)
    }

    /// The stored size of one matrix.
    pub fn matrix_bytes(&self) -> u64 {
        self.rows as u64 * self.row_bytes() as u64
    }

    /// The stored size of all matrices.
    pub fn bytes(&self) -> u64 {
        self.matrices as u64 * self.matrix_bytes()
    }
}
