//! Tests every method of `DynamicW4Linear`, the NPU's linear layer, against the CPU's kernels.

use std::thread;

use fastrand::Rng;
use offload_backends::npu::{DynamicW4Linear, Npu, NpuError, W4LinearConfig, W4RunTimings};
use offload_kernels::{
    Format, Phase, Weight,
    cpu::{Isa, quantize_row},
};
use proptest::prelude::*;
use rknn_sim::{NpuFault, SimulatedNpu};

use super::assert_left_clean;
use crate::{ops::cpu_kernels::product, support::command::assert_mentions, support::seeded::seeded};

/// A matrix of 4-bit or 8-bit weights with a scale for each row, which can run on the NPU and on the CPU.
struct IntegerMatrix {
    format: Format,
    k: usize,
    scales: Vec<f32>,
    weights: Vec<i8>,
}

impl IntegerMatrix {
    fn new(format: Format, [k, n]: [usize; 2], rng: &mut Rng, weight: impl Fn(&mut Rng) -> i8) -> IntegerMatrix {
        let scales = (0..n).map(|_| rng.f32() - 0.3).collect();
        IntegerMatrix { format, k, scales, weights: (0..k * n).map(|_| weight(rng)).collect() }
    }

    fn random(shape: [usize; 2], rng: &mut Rng) -> IntegerMatrix {
        IntegerMatrix::new(Format::W4Plain, shape, rng, |rng| rng.i8(-8..8))
    }

    /// A row's bytes, padded to `k` weights.
    fn pack(&self, row: &[i8], k: usize) -> Vec<u8> {
        let weight = |index: usize| row.get(index).map_or(0, |&weight| weight as u8);
        match self.format {
            Format::W4Plain => (0..k).step_by(2).map(|index| weight(index) & 15 | weight(index + 1) << 4).collect(),
            _ => (0..k).map(weight).collect(),
        }
    }

    fn stored(&self, k: usize) -> Vec<u8> {
        let rows = self.scales.iter().zip(self.weights.chunks(self.k));
        rows.flat_map(|(scale, row)| [&scale.to_le_bytes()[..], &self.pack(row, k)].concat()).collect()
    }

    fn config(&self) -> W4LinearConfig {
        W4LinearConfig::new(self.k, self.scales.len())
    }

    fn on(&self, npu: &Npu, config: W4LinearConfig) -> Result<DynamicW4Linear, NpuError> {
        if self.format == Format::W8Plain {
            let stored = self.stored(self.k);
            return DynamicW4Linear::from_weight(
                npu,
                config,
                Weight::new(self.format, self.scales.len(), self.k, &stored),
            );
        }
        let rows = self.weights.chunks(self.k);
        let packed: Vec<u8> = rows.clone().flat_map(|row| self.pack(row, self.k)).collect();
        let corrections: Vec<i32> = rows.map(|row| row.iter().map(|&weight| 8 * i32::from(weight)).sum()).collect();
        DynamicW4Linear::new(npu, config, &packed, &self.scales, &corrections)
    }

    /// The CPU's results, whose rows must be whole blocks.
    fn on_cpu(&self, x: &[f32]) -> Vec<u32> {
        let k = self.k.next_multiple_of(32);
        let (stored, rows) = (self.stored(k), padded(x, self.k));
        let (weight, rows) = (Weight::new(self.format, self.scales.len(), k, &stored), Vec::from_iter(rows.chunks(k)));
        bits(&product(Isa::available()[0], Phase::Prefill, weight, &rows).concat())
    }
}

fn padded(x: &[f32], k: usize) -> Vec<f32> {
    x.chunks(k).flat_map(|row| [row, &[0.0; 32][..k.next_multiple_of(32) - k]].concat()).collect()
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

fn result_of(count: usize, run: impl FnOnce(&mut [f32]) -> Result<W4RunTimings, NpuError>) -> Vec<u32> {
    let mut out = vec![f32::NAN; count];
    run(&mut out).unwrap();
    bits(&out)
}

fn with_npu(test: impl FnOnce(&SimulatedNpu, &Npu)) {
    let simulator = SimulatedNpu::new();
    test(&simulator, &Npu::open(simulator.path()).unwrap());
    assert_left_clean(&simulator);
}

#[track_caller]
fn assert_fails<T>(outcome: Result<T, NpuError>, parts: &[&str]) {
    assert_mentions(&outcome.err().expect("it was not refused").to_string(), parts);
}

/// Split into nibbles, these give H = -13 and L = -101, and the correction is 56.
#[test]
fn the_worked_example_gives_minus_253() {
    with_npu(|_, npu| {
        let linear = DynamicW4Linear::new(npu, W4LinearConfig::new(4, 1), &[0x87, 0x53], &[1.0], &[56]).unwrap();
        let result =
            result_of(1, |out| linear.run_batch_quantized_rows(&linear, &[-128, -1, 0, 127], &[1.0], &[0], out));
        assert_eq!(result, bits(&[-253.0]));
    });
}

fn check_every_method(
    npu: &Npu,
    [ours, theirs]: &[IntegerMatrix; 2],
    config: W4LinearConfig,
    rows: usize,
    rng: &mut Rng,
) {
    let (k, n) = (config.k, config.n);
    let mut x: Vec<f32> = (0..rows.max(32) * k).map(|_| rng.f32() - 0.5).collect();
    x.chunks_mut(k).for_each(|row| {
        let scale = [0.0, 1e-30, 1.0, 1.0, 1e30][rng.usize(..5)];
        row.iter_mut().for_each(|value| *value *= scale);
    });
    let [expected, borrowed] = [ours, theirs].map(|matrix| matrix.on_cpu(&x));
    let mut other = theirs.on(npu, W4LinearConfig { cores: vec![0, 1, 2], ..config.clone() }).unwrap();
    let mut linear = ours.on(npu, W4LinearConfig { k_splits: other.config().k_splits, ..config }).unwrap();
    let (input, count) = (&x[..rows * k], rows * n);

    assert_eq!(result_of(n, |out| linear.run(&x[..k], out)), expected[..n]);
    assert_eq!(result_of(32 * n, |out| linear.run_batch32(&x[..32 * k], out)), expected[..32 * n]);
    assert_eq!(result_of(count, |out| linear.run_batch(input, out)), expected[..count]);
    assert_eq!(result_of(count, |out| linear.run_batch_with_weights(&other, input, out)), borrowed[..count]);

    let (mut table, mut scales, mut codes) = (Vec::new(), Vec::new(), vec![0; k.next_multiple_of(32)]);
    for row in padded(input, k).chunks(codes.len()) {
        scales.push(quantize_row(Isa::available()[0], row, &mut codes));
        table.extend(&codes[..k]);
    }
    let indices: Vec<u32> = (0..rng.usize(1..2 * rows)).map(|_| rng.u32(..rows as u32)).collect();
    let picked: Vec<u32> = indices.iter().flat_map(|&row| borrowed[row as usize * n..][..n].to_vec()).collect();
    assert_eq!(
        result_of(picked.len(), |out| linear.run_batch_quantized_rows(&other, &table, &scales, &indices, out)),
        picked
    );

    other.share_input_from(&linear).unwrap();
    linear.set_single_core(rng.usize(..3)).unwrap();
    assert_eq!(linear.prepare_input(input).unwrap().input_scale, scales[0]);
    assert_eq!(result_of(count, |out| linear.run_prepared(out)), expected[..count]);
    assert_eq!(result_of(count, |out| other.run_prepared(out)), borrowed[..count]);
}

proptest! {
    #![proptest_config(seeded(12))]

    #[test]
    fn every_method_is_bit_identical_to_the_cpu(
        k in 1..1500usize, n in 1..280usize, rows in 1..150usize, wide: bool, seed: u64,
    ) {
        let rng = &mut Rng::with_seed(seed);
        let matrices = [(); 2].map(|()| match wide {
            true => IntegerMatrix::new(Format::W8Plain, [k.next_multiple_of(32), n], rng, |rng| rng.i8(-127..)),
            false => IntegerMatrix::random([k, n], rng),
        });
        let cores = [vec![2], vec![2, 0], vec![0, 1, 2]][rng.usize(..3)].clone();
        let config = W4LinearConfig { k_splits: rng.usize(1..=k.min(3)), cores, iommu_domain_id: rng.usize(..16), ..matrices[0].config() };
        with_npu(|_, npu| check_every_method(npu, &matrices, config, rows, rng));
    }
}

#[test]
fn a_k_or_n_too_large_for_one_run_is_split() {
    let rng = &mut Rng::with_seed(1);
    for (format, shape) in [(Format::W4Plain, [8300, 3]), (Format::W8Plain, [8320, 3]), (Format::W4Plain, [32, 8300])] {
        let matrices = [(); 2].map(|()| IntegerMatrix::new(format, shape, rng, |rng| rng.i8(-1..=1) * rng.i8(0..=1)));
        with_npu(|_, npu| {
            check_every_method(npu, &matrices, W4LinearConfig { cores: vec![1], ..matrices[0].config() }, 2, rng)
        });
    }
}

/// Rows of every constant value, against weights that are all alike, reach the largest sums that there can be.
#[test]
fn no_input_saturates_the_sums() {
    let (rng, k) = (&mut Rng::with_seed(1), 1536);
    let table: Vec<i8> = (-128..=127).flat_map(|value| vec![value; k]).collect();
    let indices: Vec<u32> = (0..256).collect();
    // A part of 512 would reach 64 * 512, one too many. One of 1,536 allows magnitudes that add up to 4,095.
    with_npu(|_, npu| {
        for (weight, k_splits) in [(-8, 4), (7, 3), (-7, 3), (3, 2), (-2, 1)] {
            let matrix =
                IntegerMatrix { scales: vec![1.0], ..IntegerMatrix::new(Format::W4Plain, [k, 1], rng, |_| weight) };
            let linear = matrix.on(npu, matrix.config()).unwrap();
            assert_eq!(linear.config().k_splits, k_splits, "{weight}");
            let expected: Vec<f32> = (-128..=127).map(|value| (value * i32::from(weight) * k as i32) as f32).collect();
            let result =
                result_of(256, |out| linear.run_batch_quantized_rows(&linear, &table, &[1.0; 256], &indices, out));
            assert_eq!(result, bits(&expected), "{weight}");
        }
    });
}

#[test]
fn many_matrices_share_contexts_and_allocations() {
    let rng = &mut Rng::with_seed(1);
    with_npu(|simulator, npu| {
        let (matrix, before) = (IntegerMatrix::random([100, 200], rng), simulator.counters());
        let experts: Vec<_> = (0..300).map(|_| matrix.on(npu, matrix.config()).unwrap()).collect();
        assert!(simulator.counters().allocations - before.allocations < 30);
        assert_eq!(experts[0].resident_weight_bytes(), 128 * 256 / 2);

        experts[0].prepare_batch(40, false).unwrap();
        let prepared = simulator.counters();
        for (expert, rows) in experts.iter().step_by(7).zip(0..=40) {
            let timings =
                experts[0].run_batch_with_weights(expert, &vec![254.0; rows * 100], &mut vec![0.0; rows * 200]);
            let W4RunTimings { quantize_pack_ms, input_sync_ms, npu_ms, gather_ms, total_ms, input_scale } =
                timings.unwrap();
            assert!(quantize_pack_ms + input_sync_ms + npu_ms + gather_ms <= total_ms);
            assert_eq!((npu_ms > 0.0, input_scale), if rows > 0 { (true, 2.0) } else { (false, 0.0) });
        }
        let after = simulator.counters();
        assert_eq!([after.contexts, after.allocations], [prepared.contexts, prepared.allocations]);
        assert_eq!([0, 1, 2].map(|core| after.runs[core] - before.runs[core]), [40; 3]);
    });
}

#[test]
fn threads_in_different_domains_take_turns() {
    let matrix = &IntegerMatrix::random([512, 128], &mut Rng::with_seed(1));
    let x = &Vec::from_iter((0..8 * 512).map(|index| (index % 17) as f32));
    with_npu(|_, npu| {
        thread::scope(|scope| {
            for (core, iommu_domain_id) in [(0, 0), (1, 0), (2, 5), (1, 9)] {
                scope.spawn(move || {
                    let linear =
                        matrix.on(npu, W4LinearConfig { cores: vec![core], iommu_domain_id, ..matrix.config() });
                    let (linear, expected) = (linear.unwrap(), matrix.on_cpu(x));
                    (0..20).for_each(|_| assert_eq!(result_of(8 * 128, |out| linear.run_batch(x, out)), expected));
                });
            }
        });
    });
}

#[test]
fn bad_arguments_are_refused() {
    let rng = &mut Rng::with_seed(1);
    with_npu(|_, npu| {
        let [mild, harsh] = [1, -8].map(|weight| IntegerMatrix::new(Format::W4Plain, [1024, 2], rng, |_| weight));
        let usual = || mild.config();
        assert_fails(mild.on(npu, W4LinearConfig { k: 0, ..usual() }), &["k is 0"]);
        assert_fails(mild.on(npu, W4LinearConfig { n: 3, ..usual() }), &["[1536, 3, 3]", "[1024, 2, 2]"]);
        assert_fails(mild.on(npu, W4LinearConfig { k_splits: 0, ..usual() }), &["k_splits is 0"]);
        assert_fails(mild.on(npu, W4LinearConfig { iommu_domain_id: 16, ..usual() }), &["domain is 16"]);
        for cores in [vec![], vec![3], vec![1, 1]] {
            assert_fails(mild.on(npu, W4LinearConfig { cores, ..usual() }), &["the cores are"]);
        }
        let tiny = |k, correction| DynamicW4Linear::new(npu, W4LinearConfig::new(k, 1), &[0x21], &[1.0], &[correction]);
        assert_fails(tiny(2, 3), &["correction of row 0 is 3", "24"]);
        assert_fails(tiny(1, 8), &["zero nibble"]);

        let (mut linear, x, out) = (mild.on(npu, usual()).unwrap(), [1.0; 1024], &mut [0.0; 2]);
        assert_fails(
            linear.run_batch_with_weights(&harsh.on(npu, usual()).unwrap(), &x, out),
            &["need 3 k_splits", "has 1"],
        );
        let elsewhere = mild.on(npu, W4LinearConfig { iommu_domain_id: 1, ..usual() }).unwrap();
        assert_fails(linear.run_batch_with_weights(&elsewhere, &x, out), &["domain"]);
        assert_fails(linear.run(&x[1..], out), &["1023 values, not 1024"]);
        assert_fails(linear.run_batch32(&x, out), &["not 32768"]);
        assert_fails(linear.run_batch(&x[1..], out), &["not whole rows"]);
        assert_fails(linear.run(&x, &mut [0.0]), &["the output has 1"]);
        assert_fails(linear.run_batch_quantized_rows(&linear, &[0; 1024], &[1.0], &[1], out), &["no row 1"]);
        assert_fails(linear.run_batch_quantized_rows(&linear, &[0; 1024], &[], &[0], out), &["0 scales"]);
        assert_fails(linear.set_single_core(3), &["core is 3"]);
        assert_fails(linear.share_input_from(&tiny(2, 24).unwrap()), &["cannot serve"]);
        assert_fails(linear.run_prepared(out), &["no input is prepared"]);
        linear.prepare_input(&x).and_then(|_| linear.run(&x, out)).unwrap();
        assert_fails(linear.run_prepared(out), &["replaced"]);
    });
}

#[test]
fn a_broken_npu_does_not_open() {
    assert_fails(Npu::open("/no/such/librknnrt.so"), &["does not load", "/no/such/librknnrt.so"]);
    assert_fails(Npu::open(SimulatedNpu::with_old_sdk().path()), &["rknn_matmul_create_dynamic_shape", "2.1.0"]);
    for (fault, part) in [
        (NpuFault::NoDevice, "is the rknpu driver loaded"),
        (NpuFault::OldDriver, "version 0.8.2"),
        (NpuFault::WrongResults, "differs from the CPU's"),
        (NpuFault::WrongAfterReshape, "differs from the CPU's"),
        (NpuFault::WrongInOtherDomains, "differs from the CPU's"),
        (NpuFault::OtherTiles, "lays out B"),
        (NpuFault::RunsFail(4), "rknn_matmul_run failed with -2 (timeout)"),
        (NpuFault::AllocationsFail(2), "could not be allocated"),
    ] {
        let simulator = SimulatedNpu::new();
        simulator.inject(fault);
        assert_fails(Npu::open(simulator.path()), &[part]);
        assert_left_clean(&simulator);
    }
}
