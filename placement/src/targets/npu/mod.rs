//! The RK3588's NPU as a target of the planner. It multiplies 4-bit and 8-bit matrices for the host.

mod cost;
mod layout;
mod shape;

pub use layout::{NpuLayout, NpuNode, NpuStack, NpuWorkspace};
pub use shape::{NpuBits, NpuShape};

use super::Target;
use crate::{BatchLoad, DeviceId, Footprint, Node, NodeId, Plan, PlanError, Program, Residence, Tier};

/// The [`Target`] of the NPU.
pub(super) struct NpuTarget;

impl Target for NpuTarget {
    fn supports(&self, program: &Program, node: &Node) -> Result<(), PlanError> {
        if NpuStack::of(program, &node.op).is_some() {
            return Ok(());
        }
        let mut matrices = node.op.matrices().into_iter().map(|tensor| &program[tensor]);
        let first = matrices.next().ok_or(PlanError::NoKernel(Tier::Npu))?;
        let unlike = matrices.find(|other| NpuBits::of(first.format).is_some() && other.format != first.format);
        let tensor = unlike.unwrap_or(first);
        Err(PlanError::NotForNpu(tensor.name.clone(), tensor.format))
    }

    fn footprint(&self, plan: &Plan, device: DeviceId) -> Footprint {
        plan.npu.footprint(plan, device)
    }

    fn check_buffers(&self, plan: &Plan, _: DeviceId, _: &Footprint) -> Result<(), PlanError> {
        plan.npu.check()
    }

    fn seconds(&self, plan: &Plan, device: DeviceId, node: NodeId, load: &BatchLoad) -> f64 {
        plan.npu_seconds(node, device, load)
    }

    fn residence(&self) -> Option<Residence> {
        Some(Residence::Held)
    }

    fn runs_units(&self) -> bool {
        false
    }
}
