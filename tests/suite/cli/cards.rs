//! Tests `--gpu` and `--vram` with several GPUs, and the plans, profiles and traces that name them.

use std::{fs, path::Path, process::Command};

use cuda_sim::CardModel;
use serde_json::{Value, json};

use super::gpu::with_simulator;
use crate::{
    gpu::apis,
    support::{
        command::{assert_mentions, assert_refused, expect_exit, json_of, offload},
        fixtures::{large_mixture_config, path},
        json::read_json,
        reference_chat::{chat_arguments, reference_chat},
    },
};

/// The command, on a machine with simulated cards of 64 and 32 MiB.
fn on_two_cards(subcommand: &str, model: impl AsRef<Path>, flags: &str) -> Command {
    let mut command = with_simulator(offload(subcommand, model.as_ref(), flags));
    command.env(cuda_sim::SIZES_VARIABLE, "64,32");
    command
}

/// One key of every card's entry.
fn of_cards(tiers: &Value, key: &str) -> Value {
    tiers.as_array().unwrap().iter().filter(|tier| tier["tier"] == "gpu").map(|tier| tier[key].clone()).collect()
}

#[test]
fn two_cards_match_transformers_and_are_both_listed() {
    let Some(_simulator) = apis::simulator(CardModel::default()) else { return };
    let mut run = on_two_cards("run", path("llama.gguf"), "--gpu cuda:1,cuda:0 --kv f32 -c 128 --temperature 0 -n 24");
    let answer = json_of(run.args(chat_arguments()));
    assert_eq!(answer["token_ids"], reference_chat()["token_ids"]);
    let busy = of_cards(&answer["timing"]["tiers"], "busy_s");
    assert!(matches!(&busy.as_array().unwrap()[..], [a, b] if a.as_f64() > Some(0.0) && b.as_f64() > Some(0.0)));

    let mut devices = on_two_cards("devices", "--gpu", "cuda:1,cuda:0 --vram 48MiB,16MiB");
    let (listing, notes) = expect_exit(0, devices.output().unwrap());
    assert_mentions(&listing, &["gpu:0, with a budget of 32.0 MiB", "gpu:1, with a budget of 16.0 MiB"]);
    assert_mentions(&notes, &["--vram is 48.0 MiB, but gpu:0 has only 32.0 MiB"]);
    assert_refused(&mut on_two_cards("devices", "--gpu", "cuda:0,cuda:2"), 1, &["cuda:2", "no number 2"]);
}

#[test]
fn invalid_gpu_and_vram_lists_are_refused() {
    let many = format!("--vram {}", ["1G"; 31].join(","));
    let cases = [
        ("--gpu cuda:0,cuda:1 --vram 1G,2G,3G", "3 budgets"),
        ("--gpu cuda --vram 1G,2G", "2 budgets"),
        ("--gpu cuda:0,off", "`off` is not a device"),
        ("--gpu cuda:0,", "is not a device"),
        ("--gpu cuda:0,vulkan:0", "use wgpu"),
        ("--vram 12G,", "give a size"),
        ("--vram 12,24", "add a unit"),
        (&many, "at most 30"),
    ];
    for (flags, part) in cases {
        for subcommand in ["plan", "bench"] {
            assert_refused(&mut offload(subcommand, path("llama"), flags), 2, &[part]);
        }
    }
}

#[test]
fn a_preset_gets_a_card_for_each_budget() {
    let config = large_mixture_config(8);
    let cards = |flags: &str, key| {
        of_cards(&json_of(&mut offload("plan", config.path(), &format!("-c 4096 --hardware {flags}")))["tiers"], key)
    };
    assert_eq!(cards("rtx3060-32g --vram 2G,4G", "device"), json!(["RTX 3060", "RTX 3060"]));
    assert_eq!(cards("rtx3060-32g --vram 2G,4G", "budget_bytes"), json!([2_000_000_000_u64, 4_000_000_000_u64]));
    assert_eq!(cards("rtx3090x2-64g --vram 1G", "budget_bytes"), json!([1_000_000_000, 1_000_000_000]));
    assert_eq!(cards("rtx3090x2-64g --gpu cuda:1", "label"), json!(["gpu"]));
    assert_eq!(cards("rtx3090x2-64g --gpu off", "label"), json!([]));
    let estimated = json!(["estimated, like an RTX 3060", "estimated, like an RTX 4090"]);
    assert_eq!(cards("laptop-16g --vram 12G,24G", "device"), estimated);
    assert_eq!(cards("laptop-16g --vram 0,12G", "budget_bytes"), json!([0, 12_000_000_000_u64]));
}

#[test]
fn a_plan_shows_each_card_and_the_hit_rate_that_it_assumes() {
    let (config, page) = (large_mixture_config(8), tempfile::NamedTempFile::new().unwrap());
    let plan = || offload("plan", config.path(), "-c 4096 --hardware rtx3060-32g --vram 2G,4G --gpu cuda:0,cuda:1");
    let fields = json_of(&mut plan());
    assert_eq!(of_cards(&fields["tiers"], "label"), json!(["gpu:0", "gpu:1"]));
    let (text, _) = expect_exit(0, plan().arg("--html").arg(page.path()).output().unwrap());
    assert!(text.lines().all(|line| line.len() <= 80), "{text}");
    assert_mentions(&text, &["attention 00", "11\nexpert    aa", "b partly gpu:1", "it works on layers 0 to"]);
    assert_mentions(&fs::read_to_string(&page).unwrap(), &["<b>gpu:1</b> RTX 3060", r#"class="partly gpu card1""#]);
    for card in &fields["tiers"].as_array().unwrap()[1..] {
        let [share, rate] = ["cached_expert_share", "assumed_hit_rate"].map(|key| card[key].as_f64().unwrap());
        assert!(0.0 < share && share < rate && rate < 1.0, "{card}");
        assert_mentions(&text, &[&format!("a cache hit rate of {:.0}%", 100.0 * rate)]);
        assert!(card["used_bytes"].as_u64() <= card["budget_bytes"].as_u64());
    }
}

#[test]
fn a_saved_plan_is_restored_onto_the_same_cards() {
    let Some(_simulator) = apis::simulator(CardModel::default()) else { return };
    let file = tempfile::NamedTempFile::new().unwrap();
    let command = |subcommand, flags: &str| {
        let mut command = on_two_cards(subcommand, path("llama"), flags);
        command.arg(file.path());
        command
    };
    let made = json_of(&mut command("plan", "--gpu cuda:0,cuda:1 --ram 1G -c 128 --save"));
    let mut saved = read_json(file.path());
    assert!(saved["offload_plan"] == 2 && saved["tensors"]["blk.1.attn_q.weight"] == "gpu:1", "{saved}");
    let used = json_of(&mut command("plan", "--gpu cuda:1,cuda:0 --plan"));
    assert_eq!([&used["tensors"], &used["tiers"]], [&made["tensors"], &made["tiers"]]);
    assert_refused(&mut command("plan", "--gpu cuda:0 --plan"), 1, &["needs 2 devices of the gpu tier"]);

    saved["tensors"]["output.weight"] = "gpu:0".into();
    fs::write(&file, saved.to_string()).unwrap();
    let edited = json_of(&mut command("plan", "--gpu cuda:0,cuda:1 --plan"));
    let head = edited["tensors"].as_array().unwrap().iter().find(|tensor| tensor["name"] == "output.weight");
    assert_eq!(head.unwrap()["label"], "gpu:0");

    // A plan that uses one of the cards records only that, in the form that earlier releases read.
    json_of(&mut command("plan", "--gpu cuda:0,cuda:1 -c 128 --place *=gpu:1 --save"));
    let saved = read_json(file.path());
    assert!(saved["offload_plan"] == 1 && saved["place"] == json!(["*=gpu"]), "{saved}");
    let used = json_of(&mut command("plan", "--gpu cuda:0,cuda:1 --plan"));
    assert_eq!(of_cards(&used["tiers"], "device"), json!(["CUDA simulator (cuda:1)"]));
    json_of(&mut command("bench", "--gpu cuda:0,cuda:1 -p 4 -n 1 -r 1 --plan"));
}

#[test]
fn a_profile_holds_several_cards() {
    let Some(_simulator) = apis::simulator(CardModel::default()) else { return };
    let file = tempfile::NamedTempFile::new().unwrap();
    json_of(on_two_cards("devices", "--gpu", "cuda:0,cuda:1 --save").arg(file.path()));
    assert_eq!(read_json(file.path())["offload_profile"], 2);
    let budgets = |flags: &str| {
        let plan = json_of(offload("plan", path("llama"), flags).arg("--hardware").arg(file.path()));
        of_cards(&plan["tiers"], "budget_bytes")
    };
    assert_eq!(budgets(""), json!([64 << 20, 32 << 20]));
    assert_eq!(budgets("--gpu cuda:1"), json!([32 << 20]));
}

#[test]
fn a_saved_plan_keeps_each_cache_with_its_layers_when_a_card_has_less_memory() {
    let (config, file) = (large_mixture_config(8), tempfile::NamedTempFile::new().unwrap());
    let plan = |flags: &str| {
        let mut command = offload("plan", config.path(), &format!("--hardware rtx3060-32g {flags}"));
        expect_exit(0, command.arg(file.path()).output().unwrap()).0
    };
    let map = "attention 00001111\nexpert    aaaabbbb";
    assert_mentions(&plan("--vram 4G,5G -c 4096 --save"), &[map]);
    assert_mentions(&plan("--vram 2G,5G --plan"), &[map, "of 1.9 GiB"]);
}

#[test]
fn the_timings_the_report_and_the_trace_show_each_card() {
    let Some(_simulator) = apis::simulator(CardModel::default()) else { return };
    let folder = tempfile::tempdir().unwrap();
    let trace = folder.path().join("trace.json");
    let flags = "--gpu cuda:0,cuda:1 -c 128 -n 3 --place blk.0.*=gpu:0 --place blk.1.*=gpu:1 question";
    let answer = json_of(on_two_cards("run", path("llama.gguf"), flags).arg("--trace").arg(&trace));
    let tiers = &answer["timing"]["tiers"];
    assert_eq!(of_cards(tiers, "label"), json!(["gpu:0", "gpu:1"]));

    // Each card's slices add up to its own totals.
    let trace = read_json(&trace);
    let events = trace["traceEvents"].as_array().unwrap();
    for (card, bytes_read) in of_cards(tiers, "bytes_read").as_array().unwrap().iter().enumerate() {
        let name = format!("gpu:{card}: ");
        let track =
            events.iter().find(|event| event["args"]["name"].as_str().is_some_and(|own| own.starts_with(&name)));
        let slices = events.iter().filter(|event| event["ph"] == "X" && event["tid"] == track.unwrap()["tid"]);
        let traced: u64 = slices.map(|slice| slice["args"]["bytes_read"].as_u64().unwrap()).sum();
        assert!(traced > 0 && *bytes_read == traced, "{name}{traced} of {bytes_read}");
    }

    let report = on_two_cards("run", path("llama.gguf"), flags).arg("--report").output().unwrap();
    assert_mentions(&String::from_utf8_lossy(&report.stderr), &["prefill  gpu:0", "prefill  gpu:1", "decode   gpu:1"]);
}
