//! Tests multi-token prediction (MTP) heads against transformers, or against llama.cpp where transformers lacks the
//! head.

use std::fs;

use offload::{
    DrafterChoice, KvFormat, Machine, Model, Phase, PlanOptions,
    internals::placement::{Hardware, Port},
    quantize::{Quantization, save},
};
use offload_backends::gpu::Api;
use serde_json::json;

use crate::{
    engine::disk::on_disk,
    gpu::{
        apis::on_both_apis,
        rig::{GpuFit, GpuRig, short_batches},
    },
    support::{
        command::assert_mentions,
        containers::{edited_gguf, rename_tensors},
        fixtures::{EXACT, copy, cpu, limits, load, path},
        heads::{self, MTP_FIXTURES, distance, first_drafts, network, open, reference_tensor},
        json::copy_with_config,
    },
};

on_both_apis!(heads_match_their_references_on_a_gpu);

#[test]
fn heads_match_their_references_from_safetensors_and_gguf() {
    for (name, is_gguf) in MTP_FIXTURES.into_iter().flat_map(|name| [(name, false), (name, true)]) {
        heads::check(name, &mut load(&network(&open(name, is_gguf)), &cpu(), &limits()));
    }
}

fn heads_match_their_references_on_a_gpu(api: Api) -> Option<()> {
    let rig = GpuRig::new(api)?;
    for (name, split) in [
        ("qwen3_5_moe-mtp", GpuFit::Pooled),
        ("deepseek_v4-mtp", GpuFit::Resident),
        ("qwen4_exp-mtp", GpuFit::Cached),
        ("gemma4-mtp", GpuFit::Resident),
    ] {
        heads::check(name, &mut rig.engine(&network(&open(name, true)), &short_batches(), split));
    }
    Some(())
}

#[test]
fn heads_run_from_disk() {
    for name in ["qwen3_5_moe-mtp", "deepseek_v4-mtp", "glm4_moe-mtp", "gemma4-mtp"] {
        heads::check(name, &mut on_disk("*", &network(&open(name, true)), limits(), 2));
    }
}

/// The wrong hidden states are those before the final norm, or with several residual streams, those after their mixer.
#[test]
fn giving_a_head_the_wrong_hidden_states_is_caught() {
    for name in MTP_FIXTURES {
        let mut engine = load(&network(&open(name, false)), &cpu(), &limits());
        let (sequence, wrong) = (engine.create_sequence(), reference_tensor(name, "wrong_hidden"));
        let [_, head] =
            first_drafts(&mut engine, (sequence, Phase::Prefill), &reference_tensor(name, "tokens"), Some(&wrong));
        assert!(distance(&reference_tensor(name, "draft_logits"), &head.logits) > 10.0 * EXACT, "{name}");
    }
}

fn with_head() -> PlanOptions {
    PlanOptions { drafter: DrafterChoice::On, kv_format: KvFormat::F32, ..PlanOptions::default() }
}

#[test]
fn a_head_is_found_beside_its_model_or_in_the_folder_above_but_not_under_another_name() {
    let (pair, machine) = (path("qwen3_5_moe-mtp-apart"), Machine::detect(&cpu()).unwrap());
    for (model, head, is_found) in [
        ("M-35B-UD-Q4_K_XL.gguf", "mtp-m-35B-Q8_0.gguf", true),
        ("Q4_K_M/M-35B-Q4_K_M.gguf", "mtp-M-35B.gguf", true),
        ("M-35B-Q4_K_M.gguf", "mtp-M-122B-Q4_K_M.gguf", false),
    ] {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("Q4_K_M")).unwrap();
        fs::copy(pair.join("model.gguf"), folder.path().join(model)).unwrap();
        fs::copy(pair.join("mtp-model.gguf"), folder.path().join(head)).unwrap();
        let model = Model::open(folder.path().join(model)).unwrap();
        assert_eq!(model.draft_kind().is_some(), is_found, "{head}");
        if is_found {
            heads::check("qwen3_5_moe-mtp", &mut model.load(&machine, &with_head()).unwrap());
        }
    }
}

#[test]
fn a_model_opens_without_its_head_if_that_is_damaged_or_for_another_model() {
    let lacking = edited_gguf("glm4_moe-mtp.gguf", |gguf| gguf.tensors.retain(|name, _| !name.contains("nextn.hnorm")));
    let [cut, foreign] = [(); 2].map(|()| copy("deepseek_v4-mtp-apart"));
    fs::write(cut.path().join("mtp-model.gguf"), b"GGUF\x03").unwrap();
    fs::copy(path("qwen3_5_moe-mtp-apart/mtp-model.gguf"), foreign.path().join("mtp-model.gguf")).unwrap();
    for (file, cause) in
        [(lacking.path(), "nextn.hnorm"), (cut.path(), "cut short"), (foreign.path(), "head for rows of")]
    {
        let model = Model::open(file).unwrap();
        assert_eq!(model.draft_kind(), None);
        assert_mentions(model.head_problem().unwrap(), &[cause]);
    }
    for alone in ["gemma4-mtp-assistant", "gemma4-mtp-assistant.gguf", "deepseek_v4-mtp-apart/mtp-model.gguf"] {
        assert_mentions(&Model::open(path(alone)).unwrap_err().to_string(), &["only drafts", "--draft"]);
    }
}

#[test]
fn a_head_without_tensors_is_ignored_but_one_in_a_bare_config_is_planned() {
    let folder = copy("qwen3_5_moe-mtp");
    rename_tensors(folder.path(), |name| Vec::from_iter((!name.starts_with("mtp.")).then(|| name.to_owned())));
    let model = Model::open(folder.path()).unwrap();
    assert_eq!((model.draft_kind(), model.head_problem()), (None, None));

    let laptop = Hardware::preset("laptop-16g").unwrap();
    for name in MTP_FIXTURES.into_iter().filter(|&name| name != "gemma4-mtp") {
        let [bare, whole] = [path(name).join("config.json"), path(name)].map(|path| Model::open(path).unwrap());
        let [bare, whole] = [bare, whole].map(|model| model.plan(&laptop, &with_head()).unwrap());
        assert_eq!(bare.program().parameters(), whole.program().parameters(), "{name}");
    }
    let folder = copy_with_config("deepseek_v3-mtp", &json!({ "num_nextn_predict_layers": 0, "num_mtp_layers": 0 }));
    assert_eq!(Model::open(folder.path().join("config.json")).unwrap().draft_kind(), None);
}

#[test]
fn a_quantized_file_keeps_its_head() {
    let (folder, machine) = (tempfile::tempdir().unwrap(), Machine::detect(&cpu()).unwrap());
    for name in ["qwen3_5_moe-mtp", "deepseek_v4-mtp"] {
        let (out, tokens) = (folder.path().join(name), reference_tensor(name, "tokens"));
        save(&path(name), &out, Quantization::W8, &mut |_| ()).unwrap();
        let mut at_load = open(name, false);
        at_load.quantize(Quantization::W8).unwrap();
        let [saved, at_load] = [Model::open(out).unwrap(), at_load].map(|model| {
            let mut engine = model.load(&machine, &with_head()).unwrap();
            let sequence = engine.create_sequence();
            let [_, head] = first_drafts(&mut engine, (sequence, Phase::Prefill), &tokens, None);
            head.logits
        });
        assert!(saved == at_load, "{name}");
    }
}

#[test]
fn a_plan_without_the_head_is_that_of_a_model_that_has_none() {
    let (model, laptop) = (open("qwen3_5_moe-mtp", true), Hardware::preset("laptop-16g").unwrap());
    let plan = model.plan(&laptop, &PlanOptions::default()).unwrap();
    assert_eq!(plan.program().tensors(), model.network().program.tensors());
    assert_eq!(plan.schedule().output(offload::placement::GraphId::TEXT, Port::Features), None);
    assert_eq!((plan.drafting(0), plan.limits().draft_states), (None, 0));
}
