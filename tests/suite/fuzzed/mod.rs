//! Runs each fuzz target on a few seeded mutations of the fixtures. `tests/fuzz/run` starts from the same seeds.

mod generate;
pub mod mutate;
mod parsers;
mod prompts;

use std::{env, fs, panic, path::PathBuf, time::Duration};

use cpu_time::ProcessTime;
use offload::{
    Model, PlanOptions,
    internals::checkpoint::gguf::Gguf,
    placement::Hardware,
    stored::{plan_draft, profile_draft, write_profile},
};

use self::parsers::{FUZZ_TARGETS, PLANNED_CONFIG};
use crate::{
    support::fixtures::{FIXTURES, path},
    text::{histories, replies},
};

fn read(name: &str) -> Vec<u8> {
    fs::read(path(name)).unwrap()
}

fn gguf_header(name: &str) -> Vec<u8> {
    let (tensors, mut bytes) = (Gguf::open(&path(name)).unwrap().tensors, read(name));
    bytes.truncate(tensors.values().map(|tensor| tensor.start.offset).min().unwrap_or(bytes.len()));
    bytes
}

fn folder_headers(name: &str) -> Vec<u8> {
    let mut files = vec![read(&format!("{name}/config.json"))];
    files.push(fs::read(path(name).join("model.safetensors.index.json")).unwrap_or_default());
    let mut shards: Vec<_> = fs::read_dir(path(name)).unwrap().map(|entry| entry.unwrap().path()).collect();
    shards.retain(|file| file.extension().is_some_and(|extension| extension == "safetensors"));
    shards.sort();
    let header = |bytes: Vec<u8>| bytes[8..][..u64::from_le_bytes(*bytes.first_chunk().unwrap()) as usize].to_vec();
    files.extend(shards.iter().map(|shard| header(fs::read(shard).unwrap())));
    // The constants of an n-gram hash are checked, so no stand-in for the weights would do.
    if files.iter().any(|file| String::from_utf8_lossy(file).contains("layer_multipliers")) {
        files.truncate(1);
    }
    files.join(&0)
}

fn plans_and_profiles() -> Vec<Vec<u8>> {
    let folder = tempfile::tempdir().unwrap();
    let [config, plan_file, profile] = ["config", "plan", "profile"].map(|name| folder.path().join(name));
    fs::write(&config, PLANNED_CONFIG).unwrap();
    let (model, mut seeds) = (Model::open(config).unwrap(), vec![read("version-1/profile.json")]);
    for (preset, pin) in [("laptop-16g", "*_exps*=disk"), ("rtx3060-32g", "*attn*=gpu"), ("rk3588-16g", "output.*=cpu")]
    {
        let hardware = Hardware::preset(preset).unwrap();
        let plan = model.plan(&hardware, &PlanOptions { pins: vec![pin.parse().unwrap()], ..PlanOptions::default() });
        model.save_plan(&plan.unwrap(), plan_draft(&plan_file).unwrap()).unwrap();
        write_profile(profile_draft(&profile).unwrap(), &hardware).unwrap();
        seeds.extend([&plan_file, &profile].map(|file| fs::read(file).unwrap()));
    }
    seeds
}

/// Inputs that `parser` accepts.
fn seeds(parser: &str) -> Vec<Vec<u8>> {
    let models = FIXTURES.iter().map(|fixture| fixture.name);
    let tokenizer = |name: &str, file: &str| {
        ["tokenizer_config.json", file].map(|file| read(&format!("text/{name}/{file}"))).join(&0)
    };
    match parser {
        "gguf" => {
            let whole = models.filter(|name| name.ends_with(".gguf") && !name.contains("-of-"));
            let vocabularies = ["text/byte-level.gguf", "text/sentencepiece.gguf", "text/tiktoken.gguf"];
            whole.chain(vocabularies).map(gguf_header).collect()
        }
        "folder" => models.filter(|name| path(name).is_dir()).map(folder_headers).collect(),
        "llama2c" => vec![[&read("llama2c.bin")[..28], &read("text/tokenizer.bin")].concat()],
        "quantized" => ["version-1/llama.offload", "version-1/qwen3_moe.offload"].map(read).into(),
        "tokenizer" => vec![
            tokenizer("byte-level", "tokenizer.json"),
            tokenizer("sentencepiece", "tokenizer.json"),
            tokenizer("tiktoken", "tiktoken.model"),
            [b"{}".to_vec(), read("text/tekken-early.json")].join(&0),
        ],
        "stored" => plans_and_profiles(),
        "reply" => replies::samples().map(|(markers, reply)| format!("{markers}\0{reply}").into_bytes()).collect(),
        "template" => histories::templates::ALL.map(|(_, source)| source.into()).into(),
        "schema" => vec![generate::SCHEMA.into()],
        _ => panic!("`{parser}` has no seeds"),
    }
}

#[test]
fn no_parser_panics_on_a_damaged_fixture() {
    const MUTATIONS: usize = 150;
    for (name, parser) in FUZZ_TARGETS {
        let seeds = seeds(name);
        let mut random = fastrand::Rng::with_seed(1);
        // The fuzzer would get nowhere from seeds that are refused.
        assert_eq!(seeds.iter().position(|seed| !parser(seed)), None, "a seed of {name} is refused");
        for (index, mut input) in seeds.into_iter().cycle().take(MUTATIONS).enumerate() {
            for _ in 0..=index % 2 {
                mutate::mutate(&mut input, &mut random);
            }
            assert!(panic::catch_unwind(|| parser(&input)).is_ok(), "mutation {index} of {name}");
        }
    }
}

#[test]
fn no_generated_schema_or_template_panics() {
    for (name, generate, parser) in generate::GENERATORS {
        let mut random = fastrand::Rng::with_seed(1);
        let mut accepted = 0;
        for _ in 0..40 {
            let input = generate(&mut random);
            accepted += usize::from(parser(input.as_bytes()));
        }
        assert!(accepted > 0, "every {name} is refused");
    }
}

#[test]
#[ignore = "tests/fuzz/generate calls it, under a limit on memory"]
fn generated_inputs_end_in_time() {
    const MAX_TIME: Duration = Duration::from_secs(10);
    let setting = |name: &str| env::var(name).unwrap_or_else(|_| panic!("{name} is not set"));
    let wanted = setting("OFFLOAD_PARSER");
    let (_, generate, parser) = generate::GENERATORS.into_iter().find(|(name, ..)| *name == wanted).unwrap();
    let mut random = fastrand::Rng::with_seed(setting("OFFLOAD_SEED").parse().unwrap());
    let end = Duration::from_secs(setting("OFFLOAD_SECONDS").parse().unwrap());
    let start = ProcessTime::now();
    let (mut count, mut accepted, mut longest) = (0, 0, Duration::ZERO);
    while start.elapsed() < end {
        let mut input = generate(&mut random).into_bytes();
        if random.u8(..4) == 0 {
            mutate::mutate(&mut input, &mut random);
        }
        // Written first, so that it survives an abort.
        fs::write(setting("OFFLOAD_INPUT"), &input).unwrap();
        let before = ProcessTime::now();
        accepted += usize::from(parser(&input));
        count += 1;
        longest = longest.max(before.elapsed());
        assert!(longest < MAX_TIME, "input {count} took {longest:?}");
    }
    println!("{count} inputs, of which {accepted} were accepted; the longest took {longest:.1?}");
}

#[test]
#[ignore = "tests/fuzz/run calls it, with a folder in OFFLOAD_CORPUS"]
fn write_the_fuzzer_s_seeds() {
    let corpus = PathBuf::from(env::var_os("OFFLOAD_CORPUS").expect("OFFLOAD_CORPUS is not set"));
    for (name, _) in FUZZ_TARGETS {
        fs::create_dir_all(corpus.join(name)).unwrap();
        for (index, seed) in seeds(name).iter().enumerate() {
            fs::write(corpus.join(name).join(format!("seed-{index}")), seed).unwrap();
        }
    }
}
