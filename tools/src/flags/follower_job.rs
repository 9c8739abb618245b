//! What the ranks other than 0 do in a cluster, in place of the command.

use std::path::Path;

use anyhow::Result;
use offload::internals::Cluster;

use super::{ModelFlags, PlacementFlags};

/// The flags that tell a follower rank which model to open, and on which devices.
#[derive(Clone, Copy)]
pub struct FollowerJob<'a> {
    pub model: &'a ModelFlags,
    pub placement: &'a PlacementFlags,
    pub draft: Option<&'a Path>,
    /// Whether the model is loaded, and not only planned.
    pub is_loaded: bool,
}

impl FollowerJob<'_> {
    /// What a rank other than 0 does instead of the command.
    pub fn follow(self, cluster: &Cluster) -> Result<()> {
        let FollowerJob { model, placement, draft, is_loaded } = self;
        if is_loaded {
            let (model, _) = model.open_parts(placement, draft, cluster)?;
            return Ok(cluster.follow(&placement.devices.detect()?, Some(&model))?);
        }
        // Rank 0 can plan without this rank's rates for the model's formats.
        if let Ok(Ok((model, _))) = offload::outline(&model.model).map(|outline| placement.model(outline, None, None)) {
            placement.probe_ahead(&model)?;
        }
        Ok(cluster.follow(&placement.devices.detect()?, None)?)
    }
}
