//! Tests `--gpu` and `--vram` with one GPU, on CUDA and on wgpu.

use std::process::Command;

use offload_backends::gpu::{Adapter, AdapterKind, Api};
use serde_json::Value;

use crate::{
    gpu::apis::{self, on_both_apis},
    support::{
        command::{assert_refused, json_of, offload},
        fixtures::path,
        reference_chat::{chat_arguments, reference_chat},
    },
};

on_both_apis!(a_split_model_answers_as_transformers_does, devices_shows_which_gpu_a_flag_picks);

/// Lets a command find the CUDA simulator.
pub fn with_simulator(mut command: Command) -> Command {
    // The folder is given separately, since a path in LD_PRELOAD cannot hold a space.
    let library = cuda_sim::library_path();
    command.env("LD_LIBRARY_PATH", library.parent().unwrap()).env("LD_PRELOAD", library.file_name().unwrap());
    command
}

/// Lets a command find the adapter.
fn with_adapter(adapter: &Adapter, command: Command) -> Command {
    if (adapter.api, adapter.kind) == (Api::Cuda, AdapterKind::Software) { with_simulator(command) } else { command }
}

fn gpu_tier(tiers: &Value) -> &Value {
    tiers.as_array().unwrap().iter().find(|tier| tier["tier"] == "gpu").unwrap()
}

fn a_split_model_answers_as_transformers_does(api: Api) -> Option<()> {
    let adapter = apis::adapter(api)?;
    let command = |name, flags: &str| {
        let flags = format!("--gpu {api}:{} --kv f32 -c 128 {flags}", adapter.index);
        with_adapter(&adapter, offload(name, path("llama.gguf"), &flags))
    };
    let used = |plan: &Value| gpu_tier(&plan["tiers"])["used_bytes"].as_u64().unwrap();
    let vram = used(&json_of(&mut command("plan", ""))) * 3 / 4;
    assert!((1..=vram).contains(&used(&json_of(&mut command("plan", &format!("--vram {vram}"))))));

    let mut run = command("run", &format!("--vram {vram} --temperature 0 -n 24"));
    let answer = json_of(run.args(chat_arguments()));
    assert_eq!(answer["token_ids"], reference_chat()["token_ids"]);
    let tiers = &answer["timing"]["tiers"];
    assert!(tiers.as_array().unwrap().iter().all(|tier| tier["busy_s"].as_f64().unwrap() > 0.0), "{tiers}");
    assert_eq!(gpu_tier(tiers)["software"], adapter.kind == AdapterKind::Software);
    Some(())
}

fn devices_shows_which_gpu_a_flag_picks(api: Api) -> Option<()> {
    let adapter = apis::adapter(api)?;
    let devices = |flag: &str| with_adapter(&adapter, offload("devices", "--gpu", flag));
    let is_used = |flag: &str| {
        let listing = json_of(&mut devices(flag));
        let mut own = listing["devices"].as_array().unwrap().iter().filter(|device| device["name"] == adapter.name);
        own.any(|device| device["unused_because"].is_null())
    };
    assert!(is_used(&format!("{api}:{}", adapter.index)) && !is_used("off"));
    assert!(adapter.kind != AdapterKind::Software || !is_used("auto"));
    assert_refused(&mut devices(&format!("{api}:99")), 1, &["no number 99"]);
    Some(())
}
