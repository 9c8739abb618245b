//! Tests embedding tables on disk: they are spilled first, read a row at a time, and give the same bits as from RAM.

use std::{fs, os::unix::fs::FileExt, sync::Arc};

use offload::{
    DeviceOptions, Machine, Phase,
    engine::{Engine, Input, Logits},
    internals::placement::{DeviceId, Limits, Op, Port, Program, Tensor, Tier, plan},
};
use offload_backends::{Extent, MappedFile, Weights, gpu::Api};
use offload_kernels::{Format, NgramHash};
use offload_placement::Role;
use serde_json::Value;

use super::disk::on_disk;
use crate::{
    gpu::rig::{GpuRig, ROOMY, short_batches},
    support::{
        checkpoints::network_at,
        command::{assert_mentions, expect_exit, json_of, offload},
        fixtures::{Fixture, copy, cpu, load, path},
        rig::logits,
    },
};

const TABLE: &str = "per_layer_token_embd.weight";

#[test]
fn the_largest_table_leaves_ram_first_and_each_token_reads_only_its_rows() {
    for (name, largest) in [("qwen4_exp-fp8", "token_embd.weight"), ("gemma4.gguf", TABLE)] {
        let (fixture, limits) = (Fixture::named(name), Limits { saved_states: 0, ..short_batches() });
        let (network, tokens) = (fixture.network(), &fixture.reference().tokens[..30]);
        let mut in_ram = load(&network, &cpu(), &limits);
        let ram = Some(in_ram.plan().footprint(DeviceId::HOST).total_bytes() - 1);
        let mut engine = load(&network, &DeviceOptions { ram, ..cpu() }, &limits);
        let [table] = engine.plan().disk().tensors().collect::<Vec<_>>()[..] else { panic!("one table is enough") };
        assert_eq!(network.program[table].name, largest, "{name}");

        for (phase, chunk) in [(Phase::Prefill, 30), (Phase::Decode, 1)] {
            assert!(logits(&mut engine, tokens, phase, chunk) == logits(&mut in_ram, tokens, phase, chunk), "{name}");
        }
        assert_eq!(useful_bytes(&engine), (2 * tokens.len() * network.program[table].row_bytes()) as u64);
    }
}

fn useful_bytes(engine: &Engine) -> u64 {
    engine.timings().tiers().iter().find(|totals| totals.tier == Tier::Disk).unwrap().stats.disk.useful_bytes
}

#[test]
fn a_table_on_disk_feeds_a_gpu_with_several_batches_in_flight() {
    for api in [Api::Cuda, Api::Wgpu] {
        let Some(rig) = GpuRig::new(api) else { continue };
        let fixture = Fixture::named("qwen4_exp");
        let limits = Limits { pins: vec![format!("{TABLE}=disk").parse().unwrap()], ..short_batches() };
        let network = fixture.network();
        let mut engine = rig.load(&network, rig.plan_within(&network, &limits, ROOMY, false));
        assert!(engine.plan().schedule().batches_in_flight > 1);
        fixture.check_engine(&mut engine);
        // Both phases of 80 tokens, each of which reads four rows of six floats.
        assert_eq!(useful_bytes(&engine), 2 * 80 * 4 * 6 * 4);
    }
}

/// The file is sparse, and holds only the rows that are read.
#[test]
fn rows_and_offsets_may_pass_32_bits() {
    const SHARD_ROWS: usize = 3 << 30;
    const COLUMNS: usize = 3;
    let heads = vec![0..6_000_000_011, 6_000_000_011..2 * SHARD_ROWS as u64];
    let hash = NgramHash { multipliers: vec![23703573157769, 20109073645365], heads, separator: 0 };
    let tokens = [1, 2, 3, 4, 5, 1, 3, 5, 2];
    let file = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    file.as_file().set_len((2 * SHARD_ROWS * COLUMNS * 4) as u64).unwrap();
    let mut expected = vec![Vec::new(); tokens.len()];
    for (position, &token) in tokens.iter().enumerate() {
        let before = position.checked_sub(1).map_or(0, |before| tokens[before]);
        let mixed = (u64::from(token) * hash.multipliers[0]) ^ (u64::from(before) * hash.multipliers[1]);
        for (head, rows) in hash.heads.iter().enumerate() {
            let (row, values) = (rows.start + mixed % (rows.end - rows.start), [position as f32, head as f32, 0.5]);
            file.as_file().write_all_at(bytemuck::cast_slice(&values), row * 4 * COLUMNS as u64).unwrap();
            expected[position].extend(values.map(f32::to_bits));
        }
    }

    let (mut program, name) = (Program::default(), TABLE.to_owned());
    let (role, format) = (Role::Embedding, Format::F32);
    let shards = Tensor { name, role, format, matrices: 2, rows: SHARD_ROWS, columns: COLUMNS, scale_tile: None };
    let table = program.add_tensor(shards);
    let [rows] = program.push(Op::NgramEmbed { table, scale: None, hash }, &[]);
    let [wanted] = program.push(Op::KeepWanted, &[rows]);
    program.add_output(Port::Logits, wanted);
    let mapped = Arc::new(MappedFile::open(file.path()).unwrap());
    let weights = Weights(vec![[0, SHARD_ROWS * COLUMNS * 4].map(|offset| Extent::new(&mapped, offset)).into()]);

    let machine = Machine::detect(&DeviceOptions { ram: Some(1 << 20), ..cpu() }).unwrap();
    let mut engine = machine.load(plan(&program, machine.hardware(), &short_batches()).unwrap(), &weights).unwrap();
    assert_eq!(logits(&mut engine, &tokens, Phase::Prefill, 4), expected);
}

#[test]
fn a_table_whose_file_shrinks_ends_the_run_with_its_name() {
    let folder = copy("qwen4_exp");
    let network = network_at(folder.path());
    let mut engine = on_disk(TABLE, &network, short_batches(), 1);
    fs::File::options().write(true).open(folder.path().join("model.safetensors")).unwrap().set_len(100).unwrap();
    let input = Input { sequence: engine.create_sequence(), tokens: &[2], phase: Phase::Decode, logits: Logits::Last };
    let error = engine.step(&[input], |_| panic!("there are no logits")).unwrap_err();
    assert_mentions(&error.to_string(), &["model.safetensors"]);
}

#[test]
fn plans_and_reports_show_a_table_on_disk_and_a_saved_plan_keeps_it_there() {
    let (model, folder) = (path("qwen4_exp.gguf"), tempfile::tempdir().unwrap());
    let (flags, saved) = (format!("--gpu off --place {TABLE}=disk"), folder.path().join("plan.json"));
    let plan = json_of(offload("plan", &model, &flags).arg("--save").arg(&saved));
    let is_in_place = |tensor: &Value| (tensor["tier"] == "disk") == (tensor["name"] == TABLE);
    assert!(plan["tensors"].as_array().unwrap().iter().all(is_in_place));
    assert_eq!(plan["tiers"][1]["table_bytes"], 256 * 6 * 4);
    let (stdout, _) = expect_exit(0, offload("plan", &model, &flags).output().unwrap());
    assert_mentions(&stdout, &["6.0 KiB of lookup tables stay on disk", "reads 4 of their rows"]);

    let report = json_of(offload("bench", &model, "--gpu off -p 8 -n 8 -r 1").arg("--plan").arg(&saved));
    let disk = &report["decode_tiers"][1];
    assert!(disk["tier"] == "disk" && disk["useful_bytes"] == 8 * 4 * 6 * 4, "{disk}");
}
