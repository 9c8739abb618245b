//! The planner: it decides which device holds and runs each part of a model, and predicts the speed of that.
//!
//! Everything here is a pure function of plain data: no I/O, no threads and no model families.

mod cost;
mod graph;
mod hardware;
mod plan;
mod schedule;
mod search;
mod targets;

pub use cost::{Bottleneck, DraftPrediction, Load, Prediction};
pub use graph::*;
pub use hardware::*;
pub use plan::{
    Limits, Pin, PipelineStage, Placement, Plan, PlanError, Pool, RankPlan, Residence, Share, Split, SplitKind,
    WindowPool, lower,
};
pub use schedule::{ALIGNMENT, Arena, GraphPass, Schedule, Segment, Transfer};
pub use search::plan;
pub use targets::{
    Footprint,
    cpu::{CpuWorkspace, Disk, DiskBlock, DiskTable, Lookahead, SlotPool},
    gpu::{
        Backlog, CachePool, CacheSlot, Corrections, Demand, ExpertCache, ExpertTimes, MAX_UPLOAD_THREADS, Ports,
        Region, STREAM_TABLES, Span, UPLOADER_BYTES, Workspace, gpu_regions, matrix_parts, slot_bytes, table_stride,
    },
    npu::{Bits, NpuLayout, NpuNode, NpuShape, NpuStack, NpuWorkspace},
};
