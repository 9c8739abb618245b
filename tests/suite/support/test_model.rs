//! Loads a fixture model as a text generator, with a character-level tokenizer and a chat template that the test
//! chooses.

use std::{fs, num::NonZeroUsize, ops::ControlFlow};

use offload::{
    CacheFolder, Checkpoint, DeviceOptions, Generation, Generator, KvFormat, Model, Options, PlanOptions, Prompt,
    Request, Speculation, TextOptions,
    placement::SplitKind,
    text::{Sampling, Tokenizer},
};
use serde_json::{Map, Value, json};

use super::json::read_json;
use crate::support::fixtures::{cpu, path};

/// A ChatML template like Qwen3.5's: it opens `<think>`, and leaves out the thinking of earlier turns.
pub const THINKING_TEMPLATE: &str = "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\
    {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}";

/// The options with which a test loads a fixture model as a `Generator`.
pub struct TestModel<'a> {
    pub model: &'a str,
    pub draft: Option<&'a str>,
    pub devices: DeviceOptions,
    pub kv_format: KvFormat,
    pub pin: Option<&'a str>,
    pub template: &'a str,
    /// The control tokens beside ChatML's. With two, there are the 101 tokens of most fixtures.
    pub controls: &'a [&'a str],
    /// Further tokens that are matched whole, and have text.
    pub tags: &'a [&'a str],
    pub context: usize,
    pub speculation: Speculation,
    pub parallel: usize,
    /// How many contexts the cache holds.
    pub sequences: Option<usize>,
    pub split: Option<SplitKind>,
    pub cache: Option<CacheFolder>,
}

/// A token for each printable ASCII character, the space and the newline.
fn tokenizer(controls: &[&str], tags: &[&str]) -> Value {
    let controls = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"].iter().chain(controls).chain(tags);
    let spellings =
        controls.clone().map(|&control| control.to_owned()).chain(('!'..='~').chain(['Ġ', 'Ċ']).map(String::from));
    let vocab: Map<String, Value> = spellings.zip(0..).map(|(spelling, id)| (spelling, json!(id))).collect();
    let mut tokenizer = read_json(&path("llama/tokenizer.json"));
    let first_added = tokenizer["added_tokens"][0].clone();
    let added = controls.map(|&control| {
        let mut token = first_added.clone();
        (token["id"], token["content"]) = (vocab[control].clone(), control.into());
        token["special"] = json!(!tags.contains(&control));
        token
    });
    tokenizer["added_tokens"] = added.collect();
    (tokenizer["model"]["vocab"], tokenizer["model"]["merges"]) = (vocab.into(), json!([]));
    tokenizer
}

impl<'a> TestModel<'a> {
    pub fn new(model: &'a str) -> Self {
        TestModel {
            model,
            draft: None,
            devices: DeviceOptions { threads: Some(1), ..cpu() },
            kv_format: KvFormat::default(),
            pin: None,
            template: THINKING_TEMPLATE,
            controls: &["<think>", "</think>"],
            tags: &[],
            context: 1024,
            speculation: Speculation::Off,
            parallel: 0,
            sequences: None,
            split: None,
            cache: None,
        }
    }

    /// The tokenizer that [`TestModel::load`] gives the model.
    pub fn tokenizer(&self) -> Tokenizer {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("tokenizer.json"), tokenizer(self.controls, self.tags).to_string()).unwrap();
        Tokenizer::from_folder(folder.path()).unwrap()
    }

    pub fn open(&self) -> Model {
        let mut model = Model::open(path(self.model)).unwrap();
        if let Some(draft) = self.draft {
            model.set_drafter(Checkpoint::open(&path(draft)).unwrap()).unwrap();
        }
        model
    }

    pub fn load(&self) -> Generator {
        let folder = tempfile::tempdir().unwrap();
        let [tokens, template] = ["tokenizer.json", "template.jinja"].map(|name| folder.path().join(name));
        fs::write(&tokens, tokenizer(self.controls, self.tags).to_string()).unwrap();
        fs::write(folder.path().join("tokenizer_config.json"), r#"{ "eos_token": "<|im_end|>" }"#).unwrap();
        fs::write(&template, self.template).unwrap();
        let options = Options {
            devices: self.devices.clone(),
            plan: PlanOptions {
                context: Some(self.context),
                sequences: self.sequences,
                split: self.split,
                kv_format: self.kv_format,
                pins: Vec::from_iter(self.pin.map(|pin| pin.parse().unwrap())),
                ..PlanOptions::default()
            },
            text: TextOptions { tokenizer: Some(tokens), chat_template: Some(template) },
            speculation: self.speculation,
            parallel: NonZeroUsize::new(self.parallel),
            cache: self.cache.clone(),
        };
        let generator = Generator::load(&self.open(), &options).unwrap();
        // The template is read when it is first needed, and the folder will be gone by then.
        generator.prompter().dialect().unwrap();
        generator
    }
}

/// A request for exactly this many tokens, decoded greedily.
pub fn greedy(tokens: usize) -> Request {
    let sampling = Sampling { temperature: Some(0.0), ..Sampling::default() };
    Request { max_tokens: Some(tokens), sampling, ignore_eos: true, ..Request::default() }
}

pub fn answer(generator: &mut Generator, prompt: &Prompt, request: &Request) -> Generation {
    generator.generate(prompt, request, |_| ControlFlow::Continue(())).unwrap()
}
