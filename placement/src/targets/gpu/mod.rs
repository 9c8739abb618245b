//! A GPU as a target of the planner, for CUDA and wgpu alike.

mod expert_cache;
mod pool;
mod regions;
mod shortlist;
mod staging;
mod streaming;

pub(crate) use expert_cache::BorrowableBytes;
pub use expert_cache::{ExpertCache, slot_bytes};
use offload_kernels::gpu::MAX_EXPERTS;
pub use pool::{CachePool, CacheSlot, GpuWorkspace, PoolDemand, PoolSpan};
pub use regions::{Region, STREAM_TABLES, gpu_regions, matrix_parts, table_stride};
pub use staging::{MAX_UPLOAD_THREADS, StagingBuffers, UPLOADER_BYTES};
pub use streaming::{ExpertTimes, GpuBacklog, TimeCorrections};

use super::Target;
use crate::{DeviceId, Footprint, Node, Op, Plan, PlanError, Program, Residence, Tier};

/// The [`Target`] of a GPU.
pub(super) struct GpuTarget;

/// Whether GPUs implement an operation. Any other runs on the CPU alone.
fn has_kernels(op: &Op) -> bool {
    use Op::*;
    matches!(op, Embed { .. } | Norm(_) | Add { .. } | Split { .. } | Gate | SoftplusGate | KeepWanted)
        || matches!(op, NgramGate { .. } | DilatedConvolution { .. })
        || matches!(op, HeadNorm { .. } | Columns(_) | Activate(_) | Scale(_) | ScaleByPosition(_) | SoftCap(_))
        || matches!(op, Clamp { .. } | LayerNorm { .. } | Join { .. } | Rotate { .. })
        || matches!(op, Compress { .. } | Index(_) | SparseAttention { .. })
        || matches!(op, Repeat(_) | MeanOfStreams(_) | HyperConnection { .. } | AddToStreams)
        || matches!(op, Linear { .. } | HeadLinear { .. } | Ffn(_) | Route { .. } | Claim(_) | Experts(_))
        || matches!(op, Attention { .. } | LatentAttention { .. } | DeltaAttention { .. })
}

impl Target for GpuTarget {
    fn supports(&self, program: &Program, node: &Node) -> Result<(), PlanError> {
        if !has_kernels(&node.op) {
            return Err(PlanError::NoKernel(Tier::Gpu));
        }
        for tensor in node.op.tensors().into_iter().map(|tensor| &program[tensor]) {
            let choices = if matches!(node.op, Op::Route { .. }) { tensor.rows } else { tensor.matrices };
            if choices > MAX_EXPERTS {
                return Err(PlanError::TooManyExperts(choices));
            }
        }
        Ok(())
    }

    fn footprint(&self, plan: &Plan, device: DeviceId) -> Footprint {
        let mut footprint = Footprint::default();
        for (region, bytes) in gpu_regions(plan, device) {
            let sum = match region {
                Region::Matrix(_) | Region::Vector(_) | Region::Stack(_) => &mut footprint.weight_bytes,
                Region::Slots(_) => &mut footprint.expert_cache_bytes,
                Region::Keys(_) | Region::Values(_) | Region::States(_) => &mut footprint.kv_bytes,
                _ => &mut footprint.scratch_bytes,
            };
            *sum = sum.saturating_add(bytes as u64);
            if !matches!(region, Region::Matrix(_)) {
                footprint.largest_buffer_bytes = footprint.largest_buffer_bytes.max(bytes as u64);
            }
        }
        footprint
    }

    fn check_buffers(&self, plan: &Plan, device: DeviceId, footprint: &Footprint) -> Result<(), PlanError> {
        let (bytes, limit_bytes) = (footprint.largest_buffer_bytes, plan.hardware.memory(device).max_buffer_bytes);
        if bytes <= limit_bytes {
            return Ok(());
        }
        Err(PlanError::OversizedBuffer { device: plan.hardware.label(device), bytes, limit_bytes })
    }

    fn residence(&self) -> Option<Residence> {
        Some(Residence::Cached)
    }
}
