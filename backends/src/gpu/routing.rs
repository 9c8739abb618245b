//! Reads back the choices of a GPU's routers, for the expert cache and for the count of bytes read.

use bytemuck::{Zeroable, cast_slice_mut};
use offload_kernels::{ExpertChoice, Phase, gpu::MAX_EXPERTS};
use offload_placement::{GatedFfn, Op, Plan, Program};

use super::{
    GpuDevice, Staging,
    cache::{CachedExperts, real_experts},
    storage::GpuStorage,
};
use crate::{BackendError, Job, SegmentStats};

/// The stored size of one expert.
pub(super) fn expert_bytes(program: &Program, gated: GatedFfn) -> u64 {
    gated.tensors().map(|tensor| program[tensor].matrix_bytes()).sum()
}

/// How many different experts there are among these.
fn count_distinct(experts: impl Iterator<Item = usize>) -> u64 {
    let (mut is_seen, mut count) = ([false; MAX_EXPERTS], 0);
    for expert in experts {
        count += u64::from(!is_seen[expert]);
        is_seen[expert] = true;
    }
    count
}

/// The host's copy of the routers' latest choices.
pub(super) struct ChoiceReader {
    choices: Vec<ExpertChoice>,
    /// For each frame, the cached experts that its last claim took. A later segment multiplies them.
    claimed: Vec<u64>,
}

impl ChoiceReader {
    pub fn new(plan: &Plan) -> ChoiceReader {
        let program = plan.program();
        let mixtures = program.nodes().iter().filter(|node| matches!(node.op, Op::Experts(_)));
        let used = mixtures.map(|node| program.experts_used(node)).max().unwrap_or(0);
        ChoiceReader {
            choices: vec![ExpertChoice::zeroed(); plan.limits().batch_rows * used],
            claimed: vec![0; plan.schedule().batches_in_flight],
        }
    }

    fn read(
        &mut self,
        device: &mut dyn GpuDevice,
        from: Staging,
        count: usize,
    ) -> Result<&[ExpertChoice], BackendError> {
        device.read(from, 0, cast_slice_mut(&mut self.choices[..count]))?;
        Ok(&self.choices[..count])
    }

    /// The start of the choices that were read last.
    pub fn last_read(&self, count: usize) -> &[ExpertChoice] {
        &self.choices[..count]
    }

    /// Reads the choices of a job that has ended, and shows them to the cache. Streamed experts are not counted here.
    pub fn observe(
        &mut self,
        job: &Job,
        (plan, storage): (&Plan, &GpuStorage),
        device: &mut dyn GpuDevice,
        mut cache: Option<&mut CachedExperts>,
    ) -> Result<SegmentStats, BackendError> {
        let (program, frame, batch) = (plan.program(), job.frame.index, &job.frame.batch);
        let mut stats = SegmentStats::default();
        for &id in &plan.schedule().segments[job.segment].nodes {
            let node = &program[id];
            let rows = batch.count(program[node.outputs[0]].rows);
            match node.op {
                _ if rows == 0 => {}
                Op::Claim(gated) => {
                    let cache = cache.as_deref_mut().expect("a claim is for a cache");
                    let staging = storage.ports[frame].routing.expect("a plan with claims has this staging");
                    let used = program[node.inputs[0]].width / 2;
                    let choices = self.read(device, staging, rows * used)?;
                    let hits = real_experts(choices).filter(|&expert| cache.holds(gated, expert));
                    if batch.phase == Phase::Decode {
                        stats.expert_choices += real_experts(choices).count() as u64;
                        stats.cache_hits += hits.clone().count() as u64;
                    }
                    let claimed = count_distinct(hits);
                    cache.observe(gated, choices, used);
                    self.claimed[frame] = claimed;
                }
                Op::Experts(gated) => {
                    let used = program.experts_used(node);
                    let experts = if storage.cached.contains(&gated.gate) {
                        self.claimed[frame]
                    } else if let Some(staging) = storage.choices_staging(frame, id, rows) {
                        count_distinct(real_experts(self.read(device, staging, rows * used)?))
                    } else {
                        used as u64
                    };
                    stats.bytes_read += experts * expert_bytes(program, gated);
                }
                _ => {}
            }
        }
        Ok(stats)
    }
}
