//! Synthetic hardware for the planner's tests, and models that are about as large as its memory.

use std::ops::RangeInclusive;

use offload::internals::placement::{Accelerator, Device, DeviceId, Hardware, Link, Memory, Program, TensorId, Tier};
use offload_kernels::Format;
use proptest::prelude::*;
use serde_json::json;

use crate::{gpu::rig::GPU, support::json::open_config};

pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

/// A Qwen3 in BF16, 2,048 wide. With `hidden` at 6,144, a dense layer takes 92 MiB. A layer with experts takes 212 MiB.
pub fn model(layers: usize, hidden: usize, is_mixture: bool) -> Program {
    let mut config = json!({
        "model_type": "qwen3", "hidden_size": 2048, "intermediate_size": hidden, "num_hidden_layers": layers,
        "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 128, "max_position_embeddings": 32768,
        "vocab_size": 32000, "tie_word_embeddings": false, "torch_dtype": "bfloat16",
    });
    if is_mixture {
        config["model_type"] = "qwen3_moe".into();
        [config["num_experts"], config["num_experts_per_tok"], config["moe_intermediate_size"]] =
            [32, 4, 512].map(Into::into);
    }
    open_config(&config).network().program.clone()
}

/// A CPU with 64 GiB and a GPU that the user asked for, both with round rates that no preset affects.
pub fn cpu_and_gpu(vram: u64) -> Hardware {
    let device = |tier: Tier, read_bytes_per_s, ops_per_s| Device {
        name: tier.to_string(),
        tier,
        read_bytes_per_s,
        integer_ops_per_s: ops_per_s,
        float_ops_per_s: ops_per_s,
        launch_s: 4e-6,
        required: true,
        software: false,
        rates: Default::default(),
    };
    let mut hardware = Hardware::new(device(Tier::Cpu, 5e10, 5e11), 64 * GIB);
    let link = Link { bytes_per_s: 2e10, latency_s: 2e-5 };
    hardware.attach(Accelerator { device: device(Tier::Gpu, 4e11, 3e13), memory: Memory::new(vram), link });
    hardware
}

/// The preset `rtx3060-32g`, with these budgets.
pub fn desktop(ram: u64, vram: u64) -> Hardware {
    let mut hardware = Hardware::preset("rtx3060-32g").unwrap();
    hardware.memory_mut(DeviceId::HOST).budget_bytes = ram;
    hardware.memory_mut(GPU).budget_bytes = vram;
    hardware
}

/// An RTX 3060 with this budget and `speed` times its rates.
pub fn card(vram: u64, speed: f64) -> Accelerator {
    let mut card = desktop(0, vram).accelerator(GPU);
    card.device.read_bytes_per_s *= speed;
    card.device.integer_ops_per_s *= speed;
    card.device.float_ops_per_s *= speed;
    card
}

/// A random machine and model for property tests. Its RAM may be too small for the model, so that the disk is used too.
#[derive(Clone, Debug)]
pub struct RandomMachine {
    is_mixture: bool,
    ram_mib: u64,
    /// Each GPU's budget in MiB, and its speed relative to an RTX 3060.
    pub cards: Vec<(u64, f64)>,
    npu_mib: Option<u64>,
}

impl RandomMachine {
    pub fn any(cards: RangeInclusive<usize>) -> impl Strategy<Value = RandomMachine> {
        let cards = prop::collection::vec((0..1200u64, 0.1..3.0f64), cards);
        (any::<bool>(), 500..2000u64, cards, prop::option::weighted(0.4, 0..600u64))
            .prop_map(|(is_mixture, ram_mib, cards, npu_mib)| RandomMachine { is_mixture, ram_mib, cards, npu_mib })
    }

    /// Beside an NPU, its matrices are in a format that the NPU multiplies, and the processor is as slow as a board's.
    pub fn hardware(&self) -> Hardware {
        let preset = if self.npu_mib.is_some() { "rk3588-16g" } else { "rtx3060-32g" };
        let mut hardware = Hardware::preset(preset).unwrap().filtered(|_| false);
        hardware.memory_mut(DeviceId::HOST).budget_bytes = self.ram_mib * MIB;
        let cards = self.cards.iter().map(|&(mib, speed)| card(mib * MIB, speed));
        for accelerator in cards.chain(self.npu_mib.map(|mib| Accelerator::rk3588_npu(mib * MIB, u64::MAX))) {
            hardware.attach(accelerator);
        }
        hardware
    }

    pub fn model(&self) -> Program {
        let mut program = model(4, 6144, self.is_mixture);
        let matrices: Vec<TensorId> = program.nodes().iter().flat_map(|node| node.op.matrices()).collect();
        for tensor in matrices.into_iter().filter(|_| self.npu_mib.is_some()) {
            program.set_format(tensor, Format::W8, None);
        }
        program
    }
}
