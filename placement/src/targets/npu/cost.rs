//! The cost model of the RK3588's NPU. The figures are published measurements of one board with pinned clocks.

use crate::{
    Accelerator, BatchLoad, Device, DeviceId, Link, Memory, NodeId, NpuBits, NpuNode, NpuShape, Op, Plan, Tier,
    cost::active_share,
};

/// One core's weight streaming.
const CORE_BYTES_PER_S: f64 = 11.1e9;
/// One core's operations on 4 bits, and on 8.
const CORE_OPS_PER_S: [f64; 2] = [3.7e12, 1.5e12];
/// What the CPU and the NPU read together, from the memory that they share.
const SHARED_BYTES_PER_S: f64 = 30e9;
/// One thread's reading of one element of a result.
const GATHER_S: f64 = 1.2e-9;
/// An estimate of one thread's rotating, quantizing and packing of one input.
const PACK_S: f64 = 2e-9;
/// The weights decide where K is cut. Rotated 4-bit ones are expected to allow parts of about this length.
const USUAL_SPLIT: usize = 1536;

impl Accelerator {
    /// The RK3588's NPU, with IOMMU domains of `domain_bytes`. It is neither required nor software.
    pub fn rk3588_npu(budget_bytes: u64, domain_bytes: u64) -> Accelerator {
        let max_buffer_bytes = domain_bytes.min(NpuShape::DOMAIN_BYTES);
        let device = Device {
            name: "RK3588 NPU".into(),
            tier: Tier::Npu,
            read_bytes_per_s: 26.6e9,
            integer_ops_per_s: NpuShape::CORES as f64 * CORE_OPS_PER_S[0],
            float_ops_per_s: 0.0,
            launch_s: 33e-6,
            required: false,
            software: false,
            rates: Default::default(),
        };
        // There is no bus: values are copied, and threads are woken.
        let link = Link { bytes_per_s: 8e9, latency_s: 100e-6 };
        Accelerator { device, memory: Memory { budget_bytes, max_buffer_bytes, shares_ram: true }, link }
    }
}

/// One matrix times `rows` rows, shared by `cores` while the other cores are as busy.
fn product_seconds(npu: &Device, shape: NpuShape, rows: f64, cores: usize) -> f64 {
    let (splits, ops_per_s) = match shape.bits {
        NpuBits::Four => (shape.k.div_ceil(USUAL_SPLIT), CORE_OPS_PER_S[0]),
        NpuBits::Eight => (shape.least_splits(), CORE_OPS_PER_S[1]),
    };
    let blocks = (rows / NpuShape::RUN_ROWS as f64).ceil();
    let padded = ((rows / blocks).ceil() as usize).next_power_of_two() * shape.bits.rows_per_input();
    let (bytes, outputs) = (shape.bytes() as f64 / cores as f64, shape.n as f64 / cores as f64);
    let working = (bytes / CORE_BYTES_PER_S).max(2.0 * (padded * shape.k) as f64 * outputs / ops_per_s);
    let runs = (splits * shape.panels(0, cores).count()) as f64;
    let block = (runs * npu.launch_s + working).max(NpuShape::CORES as f64 * bytes / npu.read_bytes_per_s);
    let gathered = (splits * shape.bits.rows_per_input()) as f64 * outputs;
    blocks * block + rows * (gathered * GATHER_S + shape.k as f64 / cores as f64 * PACK_S)
}

impl Plan {
    /// The time of a node on the NPU. This allocates nothing, as every timing record asks for it.
    pub(crate) fn npu_seconds(&self, id: NodeId, npu: DeviceId, load: &BatchLoad) -> f64 {
        let node = &self.program[id];
        let rows = load.rows_of(self.program[node.outputs[0]].rows);
        let Some(on_npu) = self.npu.node(id).filter(|_| rows > 0.0) else { return 0.0 };
        let NpuNode { stacks, matrices, expert_per_core, .. } = on_npu;
        let each = |rows: f64| -> f64 {
            stacks.iter().map(|stack| product_seconds(&self.hardware[npu], stack.shape, rows, on_npu.cores())).sum()
        };
        let Op::Experts(gated) = node.op else { return each(rows) };
        let (experts, used) = (self.program[gated.gate].matrices as f64, self.program.experts_multiplied(id));
        let active_fraction = active_share(experts, used, rows);
        let active = *matrices as f64 * active_fraction;
        let turns = if *expert_per_core { (active / NpuShape::CORES as f64).ceil().min(active) } else { active };
        turns * each((rows * used / experts / active_fraction).max(1.0))
    }

    /// The least time for either half of a shared block, since both read from one memory at once.
    pub(crate) fn contended_seconds(&self, id: NodeId, load: &BatchLoad) -> f64 {
        let node = &self.program[id];
        let Op::Experts(gated) = node.op else { return 0.0 };
        if self.npu.share_of(gated.gate).is_none() {
            return 0.0;
        }
        let (experts, used) = (self.program[gated.gate].matrices as f64, self.program.experts_multiplied(id));
        let active_fraction = active_share(experts, used, load.rows_of(self.program[node.outputs[0]].rows));
        gated.tensors().map(|tensor| active_fraction * self.program[tensor].bytes() as f64).sum::<f64>()
            / SHARED_BYTES_PER_S
    }
}
