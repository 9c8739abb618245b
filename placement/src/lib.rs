//! Model graphs, hardware profiles and the planner that joins them.
//!
//! Everything here is a pure function of plain data: no I/O, no threads and no model families.

mod bottleneck;
mod choices;
mod cost;
mod cpu_workspace;
pub mod disk;
mod disk_search;
mod error;
mod expert_cache;
mod gpu_order;
mod gpu_regions;
mod gpu_search;
mod gpu_support;
mod graph;
mod hardware;
mod knapsack;
mod layout;
mod limits;
mod memory;
mod npu_cost;
mod npu_layout;
mod npu_search;
mod npu_shape;
mod op;
mod plan;
mod pools;
mod presets;
mod rates;
mod schedule;
mod search;
mod streaming;

pub use bottleneck::Bottleneck;
pub use cost::{Load, Prediction};
pub use cpu_workspace::CpuWorkspace;
pub use disk::Disk;
pub use error::PlanError;
pub use expert_cache::{ExpertCache, slot_bytes};
pub use gpu_regions::{Region, gpu_regions, matrix_parts, table_stride};
pub use graph::{Graph, Node, NodeId, Role, RopeId, Rows, Tensor, TensorId, Value, ValueId};
pub use hardware::{Device, DeviceId, Hardware, Link, Tier};
pub use layout::ALIGNMENT;
pub use limits::{Limits, Pin};
pub use memory::Memory;
pub use npu_layout::{NpuLayout, NpuNode, NpuStack, NpuWorkspace};
pub use npu_shape::{Bits, NpuShape};
pub use op::{DeltaWeights, Gated, Norm, Op, Projection};
pub use plan::Plan;
pub use pools::{Pool, WindowPool};
pub use rates::{AttentionRates, FormatRates, Origin, Rates};
pub use schedule::{Arena, Schedule, Segment, Transfer};
pub use search::plan;
