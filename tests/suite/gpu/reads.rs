//! Tests that the bytes that GPUs report as read agree with the CPU's count of the same work.

use offload::{
    Phase,
    engine::{Engine, Input, Logits},
};
use offload_backends::gpu::Api;

use crate::{
    gpu::{
        apis::on_both_apis,
        rig::{GpuFit, GpuRig, short_batches},
    },
    support::fixtures::{self, Fixture},
};

on_both_apis!(all_devices_together_read_what_the_cpu_alone_does);

/// The bytes that all devices have read after each of some steps, in which two sequences share batches.
fn bytes_read(engine: &mut Engine, tokens: &[u32]) -> Vec<u64> {
    let sequences = [(); 2].map(|()| engine.create_sequence());
    // Rows of each sequence. A short prompt leaves some experts unused, and so do generated rows.
    let steps = [([2, 0], Phase::Prefill), ([14, 5], Phase::Prefill), ([1, 0], Phase::Decode), ([2, 1], Phase::Decode)];
    let mut totals = Vec::new();
    for (rows, phase) in steps {
        let inputs = [0, 1].map(|index| Input {
            sequence: sequences[index],
            tokens: &tokens[index..][..rows[index]],
            phase,
            logits: Logits::Last,
        });
        engine.step(&inputs, |_| {}).unwrap();
        totals.push(engine.timings().tiers().iter().map(|totals| totals.stats.bytes_read).sum());
    }
    totals
}

fn all_devices_together_read_what_the_cpu_alone_does(api: Api) -> Option<()> {
    let rig = GpuRig::new(api)?;
    for name in ["qwen3_moe", "longcat_flash", "ling", "nemotron3-latent", "gpt_oss", "gemma4-moe", "glm_moe_dsa"] {
        let (network, tokens) = (Fixture::named(name).network(), Fixture::named(name).reference().tokens);
        let expected = bytes_read(&mut fixtures::load(&network, &fixtures::cpu(), &short_batches()), &tokens);
        for split in [GpuFit::Resident, GpuFit::Cached, GpuFit::Streamed] {
            let mut engine = rig.engine(&network, &short_batches(), split);
            assert_eq!(bytes_read(&mut engine, &tokens), expected, "{name}, {split:?}");
        }
    }
    Some(())
}
