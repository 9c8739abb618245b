//! Builds engines on one or more CPU devices with a placement that the test chooses, and collects their logits.

use std::{num::NonZero, sync::Arc};

use offload::{
    engine::{Engine, Input, Logits, SequenceId},
    internals::models::Network,
};
use offload_backends::{
    Backend,
    cpu::{CpuBackend, Processor},
};
use offload_kernels::Phase;
use offload_placement::{Accelerator, Device, DeviceId, Hardware, Limits, Link, Memory, Node, Placement, lower};

use super::checkpoints::network_at;
use crate::{ops::case::GraphCase, support::fixtures};

/// Each token's logits as raw bits, so that equal means bit-identical.
pub type LogitBits = Vec<Vec<u32>>;

/// A model with its limits and a CPU, from which a test builds engines.
pub struct CpuRig {
    pub network: Network,
    pub limits: Limits,
    pub processor: Processor,
}

impl CpuRig {
    pub fn new(fixture: &str) -> CpuRig {
        let limits = Limits { logit_rows: 512, ..Limits::new(700) };
        CpuRig {
            network: network_at(&fixtures::path(fixture)),
            limits,
            processor: Processor::detect(NonZero::new(1), None, &Default::default()),
        }
    }

    /// A rig for the graph of an operation test.
    pub fn of_case(case: &GraphCase, limits: Limits) -> CpuRig {
        let (program, weights) = (case.program.clone(), Some(case.weights()));
        let network = Network { family: "test", trained_context: limits.context, weights, program };
        CpuRig { network, limits, processor: Processor::detect(NonZero::new(1), None, &Default::default()) }
    }

    /// Arbitrary tokens, the same for the same seed.
    pub fn tokens(&self, count: usize, seed: u64) -> Vec<u32> {
        let (program, mut rng) = (&self.network.program, fastrand::Rng::with_seed(seed));
        (0..count).map(|_| rng.u32(..program[program.logits()].width as u32)).collect()
    }

    pub fn engine(&self) -> Engine {
        self.engine_on(1, |_| 0, |_, backend| Box::new(backend))
    }

    /// An engine on `workers` CPU devices, named `worker 0` and so on, with each node where `home` says.
    pub fn engine_on(
        &self,
        workers: usize,
        home: impl FnMut(&Node) -> usize,
        wrap: impl Fn(usize, CpuBackend) -> Box<dyn Backend>,
    ) -> Engine {
        let homes = self.network.program.nodes().iter().map(home).map(DeviceId).collect();
        self.engine_for(workers, &Placement::new(homes), wrap)
    }

    /// The same, for any placement.
    pub fn engine_for(
        &self,
        workers: usize,
        placement: &Placement,
        wrap: impl Fn(usize, CpuBackend) -> Box<dyn Backend>,
    ) -> Engine {
        let worker = |index| Device { name: format!("worker {index}"), ..self.processor.profile() };
        let mut hardware = Hardware::new(worker(0), u64::MAX);
        for device in (1..workers).map(worker) {
            let link = Link { bytes_per_s: 1e10, latency_s: 0.0 };
            hardware.attach(Accelerator { device, memory: Memory::new(u64::MAX), link });
        }
        let (program, weights) = (&self.network.program, self.network.weights.as_ref().unwrap());
        let plan = Arc::new(lower(program, &hardware, &self.limits, placement).unwrap());
        let load = |id| CpuBackend::load(&self.processor, Arc::clone(&plan), id, weights).unwrap();
        let backends = plan.devices().map(|id| wrap(id.0, load(id))).collect();
        Engine::new(plan, backends).unwrap()
    }
}

/// Appends `tokens` in steps of `chunk`, and returns every row of logits.
pub fn append(engine: &mut Engine, sequence: SequenceId, tokens: &[u32], phase: Phase, chunk: usize) -> LogitBits {
    let mut rows = LogitBits::new();
    for tokens in tokens.chunks(chunk) {
        let input = Input { sequence, tokens, phase, logits: Logits::All };
        engine.step(&[input], |row| rows.push(bytemuck::cast_slice(row.values).to_vec())).unwrap();
    }
    rows
}

/// The logits of `tokens` in a sequence of their own.
pub fn logits(engine: &mut Engine, tokens: &[u32], phase: Phase, chunk: usize) -> LogitBits {
    let sequence = engine.create_sequence();
    let rows = append(engine, sequence, tokens, phase, chunk);
    engine.release(sequence).unwrap();
    assert_eq!(rows.len(), tokens.len());
    rows
}
