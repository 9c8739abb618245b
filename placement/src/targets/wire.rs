//! The network to other ranks as a target of the planner.
//!
//! Those ranks' own plans account for the memory and the time of its nodes.

use super::Target;
use crate::{BatchLoad, DeviceId, Footprint, Node, NodeId, Plan, PlanError, Program, Residence};

/// The [`Target`] that stands for all other ranks.
pub(super) struct WireTarget;

impl Target for WireTarget {
    fn supports(&self, _: &Program, _: &Node) -> Result<(), PlanError> {
        Ok(())
    }

    fn footprint(&self, _: &Plan, _: DeviceId) -> Footprint {
        Footprint::default()
    }

    fn seconds(&self, _: &Plan, _: DeviceId, _: NodeId, _: &BatchLoad) -> f64 {
        0.0
    }

    fn residence(&self) -> Option<Residence> {
        None
    }
}
