//! Tests the prompt cache on disk, with every kind of KV cache and recurrent state.

use std::{
    fs,
    ops::ControlFlow,
    path::{Path, PathBuf},
};

use cuda_sim::{CardFault, CardModel};
use offload::{CacheFolder, KvFormat, Prompt, Request, Speculation, TokenLogprob};
use offload_backends::gpu::Api;
use offload_kernels::PAGE_TOKENS;

use crate::{
    gpu::{
        apis::{adapter, on_both_apis, simulator},
        rig::asking_for,
    },
    support::test_model::{TestModel, answer, greedy},
};

on_both_apis!(a_card_s_caches_come_back);

const TOKENS: usize = 300;
const AMPLE: u64 = 1 << 30;

fn prompt(seed: u64) -> Prompt {
    let mut rng = fastrand::Rng::with_seed(seed);
    Prompt::from_tokens((0..TOKENS).map(|_| rng.u32(5..90)).collect())
}

/// Starts a generator with the cache, and returns its answer and how many tokens were cached.
fn restart(test_model: TestModel<'_>, folder: &Path, most_bytes: u64, prompt: &Prompt) -> (Vec<TokenLogprob>, usize) {
    let mut generator = TestModel { cache: Some(CacheFolder::open(folder, most_bytes).unwrap()), ..test_model }.load();
    let answer = answer(&mut generator, prompt, &Request { logprobs: Some(0), ..greedy(6) });
    (answer.logprobs, answer.savings.cached_tokens)
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder.join("offload-prompts")).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| !path.ends_with("lock")).collect()
}

#[test]
fn every_kind_of_state_comes_back_to_the_bit() {
    let kinds = [
        "granitemoe",
        "deepseek_v32",
        "qwen3_5",
        "granite4-h",
        "ling",
        "gpt_oss",
        "gemma4",
        "qwen4_exp",
        "deepseek_v4",
    ];
    let folder = tempfile::tempdir().unwrap();
    for name in kinds {
        let [first, second] = [(); 2].map(|()| restart(TestModel::new(name), folder.path(), AMPLE, &prompt(0)));
        assert_eq!((&first.0, first.1), (&second.0, 0), "{name}");
        assert!(second.1 > TOKENS - PAGE_TOKENS, "{name} had {} tokens", second.1);
    }
}

#[test]
fn a_drafter_follows_a_prompt_from_the_disk() {
    for (name, draft) in [("qwen3_5-mtp", None), ("deepseek_v3-mtp", None), ("qwen3", Some("qwen3_5"))] {
        let folder = tempfile::tempdir().unwrap();
        let test_model = || TestModel { draft, speculation: Speculation::Fixed(2), ..TestModel::new(name) };
        let [first, second] = [(); 2].map(|()| restart(test_model(), folder.path(), AMPLE, &prompt(0)));
        assert!(first.0 == second.0 && second.1 > 0, "{name}");
    }
}

fn a_card_s_caches_come_back(api: Api) {
    let Some(_adapter) = adapter(api) else { return };
    for name in ["qwen3_5", "gpt_oss"] {
        let folder = tempfile::tempdir().unwrap();
        let test_model = || TestModel { devices: asking_for(api), pin: Some("*=gpu"), ..TestModel::new(name) };
        let [first, second] = [(); 2].map(|()| restart(test_model(), folder.path(), AMPLE, &prompt(0)));
        assert_eq!(second.1, TOKENS - 1, "{name}");
        for (before, after) in first.0.iter().zip(&second.0) {
            assert!(before.token == after.token && (before.logprob.unwrap() - after.logprob.unwrap()).abs() < 1e-3);
        }
    }
}

#[test]
fn a_card_that_is_lost_before_a_restore_gives_an_error() {
    let Some(card) = simulator(CardModel::default()) else { return };
    let folder = tempfile::tempdir().unwrap();
    let on_card = || TestModel { devices: asking_for(Api::Cuda), pin: Some("*=gpu"), ..TestModel::new("qwen3") };
    restart(on_card(), folder.path(), AMPLE, &prompt(0));
    let mut generator = TestModel { cache: Some(CacheFolder::open(folder.path(), AMPLE).unwrap()), ..on_card() }.load();
    card.inject(CardFault::Lost { after_calls: 0 });
    let error = generator.stream(&prompt(0), &greedy(6), |_| ControlFlow::Continue(())).unwrap_err();
    assert!(error.to_string().contains("gpu"), "{error}");
}

#[test]
fn a_damaged_or_foreign_entry_is_a_miss() {
    type Damage = fn(&mut Vec<u8>, &[u8]);
    let damages: [Damage; 5] = [
        |bytes, _| bytes.clear(),
        |bytes, _| bytes.truncate(bytes.len() / 2),
        |bytes, _| bytes[50] ^= 1,
        // The version of the format.
        |bytes, _| bytes[7] += 1,
        |bytes, other| other.clone_into(bytes),
    ];
    for name in ["granitemoe", "qwen3_5"] {
        let folder = tempfile::tempdir().unwrap();
        let run = |test_model| restart(test_model, folder.path(), AMPLE, &prompt(0));
        let (expected, _) = run(TestModel::new(name));
        let paths = entries(folder.path());
        let contents = Vec::from_iter(paths.iter().map(|path| fs::read(path).unwrap()));
        for damage in damages {
            for (index, path) in paths.iter().enumerate() {
                let mut bytes = contents[index].clone();
                damage(&mut bytes, &contents[(index + 1) % contents.len()]);
                fs::write(path, bytes).unwrap();
            }
            assert_eq!(run(TestModel::new(name)), (expected.clone(), 0), "{name}");
            assert!(run(TestModel::new(name)).1 > TOKENS - PAGE_TOKENS, "{name} was not written anew");
        }
        assert_eq!(run(TestModel { kv_format: KvFormat::F32, ..TestModel::new(name) }).1, 0);
    }
}

#[test]
fn the_folder_keeps_its_bound_and_the_latest_prompt() {
    let folder = tempfile::tempdir().unwrap();
    let run = |most_bytes, seed| restart(TestModel::new("granitemoe"), folder.path(), most_bytes, &prompt(seed)).1;
    let held = || entries(folder.path()).iter().map(|path| path.metadata().unwrap().len()).sum::<u64>();
    run(AMPLE, 0);
    let room = held() * 5 / 2;
    let whole = TOKENS / PAGE_TOKENS * PAGE_TOKENS;
    assert_eq!([1, 0, 2, 3, 3, 2, 1].map(|seed| run(room, seed)), [0, whole, 0, 0, whole, whole, 0]);
    assert!(held() <= room);
}
