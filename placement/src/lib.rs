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

pub use cost::{BatchLoad, Bottleneck, DraftPrediction, Prediction};
pub use graph::*;
pub use hardware::*;
pub use plan::{
    ExpertShare, KvPool, Limits, Pin, PipelineStage, Placement, Plan, PlanError, RankPlan, RankSplit, Residence,
    SplitKind, WindowPool, lower,
};
pub use schedule::{ALIGNMENT, Arena, GraphPass, Schedule, Segment, Transfer};
pub use search::plan;
pub use targets::{
    Footprint,
    cpu::{CpuWorkspace, DiskBlock, DiskLayout, DiskTable, RouterLookahead, SlotPool},
    gpu::{
        CachePool, CacheSlot, ExpertCache, ExpertTimes, GpuBacklog, GpuWorkspace, MAX_UPLOAD_THREADS, PoolDemand,
        PoolSpan, Region, STREAM_TABLES, StagingBuffers, TimeCorrections, UPLOADER_BYTES, gpu_regions, matrix_parts,
        slot_bytes, table_stride,
    },
    npu::{NpuBits, NpuLayout, NpuNode, NpuShape, NpuStack, NpuWorkspace},
};
