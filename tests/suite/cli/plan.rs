//! Tests `offload plan` and `offload devices`.

use serde_json::{Value, json};

use crate::support::{
    command::{assert_mentions, assert_refused, expect_exit, json_of, offload},
    fixtures::{large_mixture_config, path},
    json::config_file,
};

#[test]
fn a_published_shape_is_planned_without_its_weights() {
    // Mixtral 8x7B, whose 46,702,792,704 parameters the Hugging Face hub lists.
    let config = json!({
        "model_type": "mixtral", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
        "num_attention_heads": 32, "num_key_value_heads": 8, "num_local_experts": 8, "num_experts_per_tok": 2,
        "max_position_embeddings": 32768, "vocab_size": 32000, "torch_dtype": "bfloat16",
    });
    let file = config_file(&config);
    let plan = json_of(&mut offload("plan", file.path(), "--gpu off --ram 128GiB"));
    assert_eq!(plan["parameters"], 46_702_792_704_u64);
    let tensors = plan["tensors"].as_array().unwrap();
    assert_eq!(tensors.iter().map(|tensor| tensor["bytes"].as_u64().unwrap()).sum::<u64>(), 2 * 46_702_792_704);
    let expert = json!({
        "name": "blk.3.ffn_up_exps.weight", "role": "expert", "tier": "cpu", "label": "cpu", "format": "BF16",
        "bytes": 2 * 8 * 14336 * 4096,
    });
    assert!(tensors.contains(&expert));
    // Keys and values of two bytes, for 32 layers of 8 heads of 128.
    assert_eq!(plan["tiers"][0]["kv_bytes"], 2 * 2 * 32 * 8 * 128 * 32768_u64);
    assert_eq!(plan["tiers"][0]["budget_bytes"], 128_u64 << 30);

    let deep = json_of(&mut offload("plan", file.path(), "--gpu off --ram 128GiB -d 30000"));
    for key in ["prefill_tokens_per_s", "decode_tokens_per_s"] {
        assert!(deep["predicted"][key].as_f64().unwrap() < plan["predicted"][key].as_f64().unwrap());
    }
}

#[test]
fn the_default_context_shrinks_to_the_budget_but_a_chosen_one_does_not() {
    let plan = |flags: &str| offload("plan", path("mixtral"), &format!("--gpu off -t 1 {flags}"));
    let used = json_of(&mut plan("-c 128"))["tiers"][0]["used_bytes"].as_u64().unwrap();
    let (stdout, stderr) = expect_exit(0, plan(&format!("--ram {used} --json")).output().unwrap());
    assert_eq!(serde_json::from_str::<Value>(&stdout).unwrap()["context"], 128);
    assert_mentions(&stderr, &["128 tokens", "256 do not fit"]);
    assert_refused(&mut plan(&format!("--ram {used} -c 192")), 1, &["budget"]);
}

#[test]
fn vram_without_a_gpu_plans_for_an_estimated_card_and_unused_flags_get_a_note() {
    let config = large_mixture_config(4);
    let plan = |flags: &str| {
        let mut command = offload("plan", config.path(), &format!("--hardware laptop-16g --json {flags}"));
        let (stdout, stderr) = expect_exit(0, command.output().unwrap());
        (serde_json::from_str::<Value>(&stdout).unwrap()["tiers"].clone(), stderr)
    };
    let (tiers, notes) = plan("--vram 12G");
    assert_mentions(&notes, &["no GPU", "11.2 GiB", "estimated"]);
    let card = &tiers[1];
    assert!(card["tier"] == "gpu" && card["budget_bytes"] == 12_000_000_000_u64 && card["rates"] == "estimated");
    assert!(card["weight_bytes"].as_u64().unwrap() > 0);
    for (flags, flag) in
        [("--vram 12G --gpu off", "--vram"), ("--gpu cuda", "--gpu"), ("--npu-memory 1G", "--npu-memory")]
    {
        let (tiers, notes) = plan(flags);
        assert_eq!(tiers.as_array().unwrap().len(), 1);
        assert_mentions(&notes, &[&format!("{flag} has no effect")]);
    }
    let run = offload("run", path("llama"), "Hi -n 1 --gpu off --vram 12G").output().unwrap();
    assert_mentions(&expect_exit(0, run).1, &["no GPU", "--vram has no effect"]);
}

#[test]
fn notes_on_disk_reads_agree_with_the_predicted_speed_and_advice_for_ram_frees_nothing() {
    // 9 GiB of experts.
    let config = large_mixture_config(8);
    let plan = |flags: &str| {
        let mut command = offload("plan", config.path(), &format!("--hardware rtx4090-64g --json {flags}"));
        let (stdout, stderr) = expect_exit(0, command.output().unwrap());
        let plan: Value = serde_json::from_str(&stdout).unwrap();
        for advice in plan["advice"].as_array().unwrap() {
            assert!(!advice["change"].as_str().unwrap().ends_with("RAM") || advice["freed_bytes"] == 0, "{advice}");
        }
        (
            plan["predicted"]["decode_tokens_per_s"].as_f64().unwrap(),
            plan["tiers"][2]["uncached_bytes"].as_u64(),
            stderr,
        )
    };
    // Even the most RAM is too little to lock the experts, so the three differ only in the disk.
    let [ample, cached, short] = [11, 7, 2].map(|ram| plan(&format!("-c 4096 --vram 6GiB --ram {ram}GiB")));
    assert_eq!((ample.1, &*ample.2), (None, ""));
    assert_mentions(&cached.2, &["VRAM and RAM can cache them all"]);
    assert!(cached.1 == Some(0) && cached.0 >= 0.99 * ample.0, "{cached:?} against {ample:?}");
    assert_mentions(&short.2, &["can cache all but", "read throughout"]);
    assert!(short.1 > Some(0) && short.0 < 0.9 * ample.0, "{short:?} against {ample:?}");
}

#[test]
fn a_plan_that_run_would_refuse_says_so() {
    let notes = |flags: &str| {
        let mut plan = offload("plan", path("qwen3_moe"), &format!("--gpu off --quantize q8_0 {flags}"));
        expect_exit(0, plan.output().unwrap()).1
    };
    assert_mentions(&notes("--place *_exps.*=disk"), &["`offload quantize`"]);
    assert!(!notes("").contains("`offload quantize`"));
}

#[test]
fn place_patterns_must_match_a_tensor_and_a_device() {
    let place = |pin: &str| offload("plan", path("mixtral"), &format!("--gpu off --place {pin}"));
    assert_eq!(json_of(&mut place("blk.*.ffn_*_exps.weight=cpu"))["family"], "mixtral");
    assert_refused(&mut place("*.experts.*=cpu"), 1, &["*.experts.*"]);
    assert_refused(&mut place("*=gpu"), 1, &["gpu"]);
}

#[test]
fn tables_fit_80_columns() {
    for (flags, part) in [("", "expert"), ("--tensors", "blk.1.ffn_down_exps.weight")] {
        let mut command = offload("plan", path("qwen3_moe.gguf"), &format!("--gpu off {flags}"));
        let (stdout, _) = expect_exit(0, command.output().unwrap());
        assert_mentions(&stdout, &["qwen3_moe", part, "budget", "predicted"]);
        assert!(stdout.lines().all(|line| line.len() <= 80), "{stdout}");
    }
}

#[test]
fn devices_lists_the_cpu() {
    let cpu = &json_of(&mut offload("devices", "--gpu", "off"))["devices"][0];
    assert!(cpu["tier"] == "cpu" && cpu["unused_because"].is_null());
    let (stdout, _) = expect_exit(0, offload("devices", "--gpu", "off").output().unwrap());
    assert_mentions(&stdout, &[cpu["name"].as_str().unwrap()]);
}

#[test]
fn help_fits_80_columns() {
    for command in ["run", "plan", "bench", "eval", "quantize", "tokenize", "devices"] {
        let (stdout, _) = expect_exit(0, offload(command, "--help", "").output().unwrap());
        assert!(stdout.lines().all(|line| line.len() <= 80), "{stdout}");
    }
}
