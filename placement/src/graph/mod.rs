//! A model's computation as plain data: graphs of coarse operations over rows of `f32` values.

mod expert_shards;
mod node;
mod op;
mod program;
mod slice;
mod tensor;
mod widths;

pub use expert_shards::{ExpertShard, ShardTensor};
pub use node::{Cache, Graph, Node, Port, Rows, Unit, UnitKind, Value};
pub use op::*;
pub use program::{CacheId, DraftKind, GraphId, NodeId, Program, RopeId, TensorId, ValueId};
pub(crate) use slice::SliceGraph;
pub use tensor::{Role, Tensor};
