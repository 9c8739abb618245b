//! Tests Qwen3.8-Flash-Next and Qwen4: their n-gram tables, their indexers and their published size.

use offload::{
    Checkpoint, Model, PlanOptions,
    internals::{
        models::Network,
        placement::{DeviceId, Hardware, Limits, Op, Plan, Program},
    },
};
use offload_kernels::NgramHash;
use serde_json::json;

use super::mutations::{assert_caught, in_each_op, in_each_rope};
use crate::support::{
    command::assert_mentions,
    fixtures::{FIXTURES, Fixture, cpu, limits, load, path},
    json::{copy_with_config, open_config},
};

/// The sizes are those of Qwen/Qwen3.8-Flash-Next's `config.json`, as other runtimes' tests quote it.
fn flash_next(layers: usize) -> Model {
    let text = json!({
        "vocab_size": 248320, "max_position_embeddings": 262144, "num_hidden_layers": layers, "hidden_size": 2560,
        "num_attention_heads": 24, "num_key_value_heads": 2, "eos_token_id": 248044, "output_gate_type": "sigmoid",
        "rope_parameters": { "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10] },
        "linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_num_value_heads": 48, "linear_value_head_dim": 128,
        "num_experts": 512, "num_experts_per_tok": 10, "moe_intermediate_size": 640, "shared_expert_intermediate_size": 640,
        "indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128, "indexer_budget": 2048,
        "ple_layer_ids": [2], "split_ngram_parts": 128,
    });
    open_config(&json!({ "model_type": "qwen4_exp", "text_config": text }))
}

fn hash_of(program: &Program) -> &NgramHash {
    let mut ops = program.nodes().iter().map(|node| &node.op);
    ops.find_map(|op| if let Op::NgramEmbed { hash, .. } = op { Some(hash) } else { None }).unwrap()
}

/// The count is what llama.cpp's server reports for the published GGUF files, and the constants are their keys.
#[test]
fn flash_next_has_its_published_size_and_hash() {
    let model = flash_next(48);
    let plan = model.plan(&Hardware::preset("epyc-512g").unwrap(), &PlanOptions::default()).unwrap();
    assert_eq!(plan.program().parameters(), 176_943_899_520);
    let hash = hash_of(plan.program());
    assert_eq!(hash.multipliers, [23703573157769, 20109073645365, 8052911324071]);
    assert_eq!([&hash.heads[0], &hash.heads[15]], [&(0..20_000_003), &(300_001_275..320_001_446)]);
}

#[test]
fn a_card_takes_all_but_the_lookups_and_the_table_stays_on_disk() {
    let (model, hardware) = (flash_next(4), Hardware::preset("rtx5090-128g").unwrap());
    let plan = |pins: &[&str], ram: u64| {
        let (mut hardware, pins) = (hardware.clone(), pins.iter().map(|pin| pin.parse().unwrap()).collect());
        hardware.memory_mut(DeviceId::HOST).budget_bytes = ram;
        model.plan(&hardware, &PlanOptions { pins, ..PlanOptions::default() })
    };
    let on_disk = |plan: &Plan| Vec::from_iter(plan.disk().tensors().map(|id| plan.program()[id].name.clone()));
    for pins in [&[][..], &["*=gpu"]] {
        let plan = plan(pins, 16 << 30).unwrap();
        assert!(plan.nodes_on(DeviceId::HOST).all(|(_, node)| node.op.lookup().is_some()));
        assert_eq!(on_disk(&plan), ["per_layer_token_embd.weight"]);
        assert!(plan.footprint(DeviceId::HOST).total_bytes() < 2 << 30);
        assert_eq!(plan.limits().context, model.default_context());
    }
    assert!(!plan(&[], 120 << 30).unwrap().disk().is_used());
    assert!(plan(&["per_layer_token_embd*=gpu"], 120 << 30).is_err());
}

#[test]
fn each_model_matches_transformers_with_all_logits_and_with_only_the_last() {
    for fixture in FIXTURES.iter().filter(|fixture| fixture.name.starts_with("qwen4")) {
        let mut engine = load(&fixture.network(), &cpu(), &Limits { sequences: 2, ..limits() });
        fixture.check_engine(&mut engine);
        fixture.check_last_rows(&mut engine);
    }
}

#[test]
fn a_wrong_ngram_separator_hash_or_rope_lag_is_caught() {
    let hash = |edit: fn(&mut NgramHash)| {
        in_each_op(move |op| {
            if let Op::NgramEmbed { hash, .. } = op {
                edit(hash);
            }
        })
    };
    for name in ["qwen4_exp.gguf", "qwen4_moe"] {
        assert_caught(name, hash(|hash| hash.separator = 9));
        assert_caught(name, hash(|hash| hash.multipliers.swap(1, 2)));
    }
    for name in ["qwen4_exp", "qwen4"] {
        assert_caught(name, in_each_rope(|rope| rope.lag = 0));
    }
}

#[test]
fn the_table_is_read_in_place() {
    for name in ["qwen4_exp", "qwen4_exp-fp8", "qwen4_exp-fp8.gguf"] {
        let mut model = Model::open(path(name)).unwrap();
        let Network { program, weights, .. } = Fixture::named(name).network();
        let table = program.tensors().iter().position(|tensor| tensor.name == "per_layer_token_embd.weight").unwrap();
        assert!(weights.unwrap().0[table].iter().all(|shard| shard.file.is_on_disk()));
        model.quantize("q8_0".parse().unwrap()).unwrap();
        assert_eq!(model.network().program.tensors()[table], program.tensors()[table]);
    }
}

#[test]
fn settings_that_do_not_fit_the_table_or_the_indexer_are_refused() {
    for (changes, cause) in [
        (json!({ "seed": 6 }), "layer_multipliers` that does not follow"),
        (json!({ "ngram_vocab_size_base": 54 }), "ngram_heads_offsets` that does not follow"),
        (json!({ "split_ngram_parts": 5 }), "5 unequal shards"),
        (json!({ "ple_layer_ids": [0] }), "no layer 0"),
        (json!({ "ple_embed_dim": 19 }), "cannot share 19"),
        (json!({ "ngram_size": 9 }), "9 tokens"),
        (json!({ "eos_token_id": null }), "`eos_token_id` is missing"),
        (json!({ "indexer_budget": 15 }), "15 tokens in pools of 4"),
        (json!({ "indexer_kv_heads": 2 }), "`indexer_kv_heads` = 2"),
        (json!({ "output_gate_type": "relu" }), "`relu`"),
    ] {
        let folder = copy_with_config("qwen4_moe", &changes);
        let error = Network::build(&Checkpoint::open(folder.path()).unwrap()).unwrap_err();
        assert_mentions(&error.to_string(), &[cause]);
    }
}
