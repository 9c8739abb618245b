//! Fuzz targets: each parses untrusted bytes and then uses the result. Any input may be refused; none may panic.
//!
//! `tests/fuzz` includes this file, so it uses nothing of the suite outside this folder.
//! Where an input holds several files, a zero byte separates them.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    sync::{LazyLock, Mutex},
};

use offload::{
    Checkpoint, DeviceOptions, Machine, Model, Phase, PlanOptions, TextOptions, TextSource,
    engine::{Input, Logits},
    internals::{
        checkpoint::limits::MAX_TOKEN_BYTES,
        placement::{Hardware, TensorId},
    },
    stored,
    text::{ChatTemplate, Conversation, Dialect, Tokenizer, Tool},
};
use serde_json::json;
use tempfile::TempDir;

use super::prompts;

/// A fuzz target: takes an input, and says whether it was accepted.
pub type FuzzTarget = fn(&[u8]) -> bool;

pub const FUZZ_TARGETS: [(&str, FuzzTarget); 9] = [
    ("gguf", gguf),
    ("folder", folder),
    ("llama2c", llama2c),
    ("quantized", quantized),
    ("tokenizer", tokenizer),
    ("stored", stored),
    ("reply", reply),
    ("template", prompts::template),
    ("schema", prompts::schema),
];

/// Inputs are headers alone, and this stands in for their weights. In every float format it is an ordinary number.
static FILLER_WEIGHTS: [u8; 512 << 10] = [0x3c; _];

/// The model that the plans of [`stored`] are for.
pub const PLANNED_CONFIG: &str = r#"{
    "model_type": "mixtral", "vocab_size": 32000, "max_position_embeddings": 4096, "num_hidden_layers": 2,
    "hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 8, "num_local_experts": 8,
    "num_experts_per_tok": 2
}"#;

/// A temporary folder for the files of one input.
struct InputFolder(TempDir);

impl InputFolder {
    fn new() -> InputFolder {
        InputFolder(TempDir::new().unwrap())
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        let path = self.0.path().join(name);
        fs::write(&path, bytes).unwrap();
        path
    }
}

/// Splits an input into its files.
fn files_of<const N: usize>(input: &[u8]) -> [&[u8]; N] {
    let mut files = input.splitn(N, |&byte| byte == 0);
    std::array::from_fn(|_| files.next().unwrap_or_default())
}

/// A GGUF header, with its model and its tokenizer.
fn gguf(input: &[u8]) -> bool {
    let scratch = InputFolder::new();
    let Ok(checkpoint) = Checkpoint::open(&scratch.write("model.gguf", [input, &FILLER_WEIGHTS].concat())) else {
        return false;
    };
    use_text(&checkpoint) | use_model(checkpoint, input)
}

/// `config.json`, an index, and the headers of three shards. Without an index, the first header is the whole model's.
fn folder(input: &[u8]) -> bool {
    let (scratch, [config, index, headers @ ..]) = (InputFolder::new(), files_of::<5>(input));
    let alone = Checkpoint::open(&scratch.write("config.json", config)).is_ok_and(|bare| use_model(bare, input));
    if !alone || headers[0].is_empty() {
        return alone;
    }
    let shard = |header: &[u8]| [&(header.len() as u64).to_le_bytes(), header, &FILLER_WEIGHTS].concat();
    if index.is_empty() {
        scratch.write("model.safetensors", shard(headers[0]));
    } else {
        scratch.write("model.safetensors.index.json", index);
        for (number, header) in (1..).zip(headers) {
            scratch.write(&format!("model-0000{number}-of-00003.safetensors"), shard(header));
        }
    }
    Checkpoint::open(scratch.0.path()).is_ok_and(|checkpoint| use_model(checkpoint, input))
}

/// The header of a llama2.c checkpoint, and then its `tokenizer.bin`.
fn llama2c(input: &[u8]) -> bool {
    let (scratch, (header, tokens)) = (InputFolder::new(), input.split_at(input.len().min(28)));
    let with_weights =
        |bytes: usize| Checkpoint::open(&scratch.write("model.bin", [header, &FILLER_WEIGHTS[..bytes]].concat()));
    // The file must have just the size that its header calls for, which the refusal tells.
    let opened = with_weights(0).or_else(|error| match error.problem {
        offload::internals::checkpoint::Problem::Truncated { needed, .. } if needed <= FILLER_WEIGHTS.len() as u64 => {
            with_weights(needed as usize - header.len())
        }
        _ => Err(error),
    });
    use_tokenizer_at(&scratch.write("tokenizer.bin", tokens)) & opened.is_ok_and(|opened| use_model(opened, input))
}

/// A whole file from `offload quantize`.
fn quantized(input: &[u8]) -> bool {
    let scratch = InputFolder::new();
    let Ok(checkpoint) = Checkpoint::open(&scratch.write("model.offload", input)) else { return false };
    use_text(&checkpoint) | use_model(checkpoint, input)
}

/// `tokenizer_config.json`, and then a `tokenizer.json`, a `tekken.json` or a `tiktoken.model`.
fn tokenizer(input: &[u8]) -> bool {
    let (scratch, [config, tokens]) = (InputFolder::new(), files_of(input));
    scratch.write("tokenizer_config.json", config);
    let name = match tokens {
        _ if tokens.starts_with(b"{\"config\"") => "tekken.json",
        [b'{', ..] => "tokenizer.json",
        _ => "tiktoken.model",
    };
    use_tokenizer_at(&scratch.write(name, tokens))
}

/// A profile or a saved plan.
fn stored(input: &[u8]) -> bool {
    static MODEL: LazyLock<Model> =
        LazyLock::new(|| Model::open(InputFolder::new().write("config.json", PLANNED_CONFIG)).unwrap());
    let scratch = InputFolder::new();
    let path = scratch.write("stored.json", input);
    if let Ok(hardware) = stored::read_profile(&path) {
        return plan(&MODEL, &hardware, &PlanOptions::default());
    }
    let [mut every_tier, board] = ["rtx4090-64g", "rk3588-16g"].map(|name| Hardware::preset(name).unwrap());
    every_tier.attach(board.accelerator(board.ids().next_back().unwrap()));
    plan(&MODEL, &every_tier, &PlanOptions { saved: Some(path), ..PlanOptions::default() })
}

/// A template's markers, and then a model's reply. The parsed parts must not depend on how the reply is chunked.
fn reply(input: &[u8]) -> bool {
    static TOKENIZER: LazyLock<Tokenizer> = LazyLock::new(|| {
        let vocab: serde_json::Map<_, _> =
            (' '..='~').zip(0..).map(|(letter, id)| (letter.into(), json!(id))).collect();
        let file = json!({ "version": "1.0", "model": { "type": "BPE", "vocab": vocab, "merges": [] } });
        Tokenizer::from_file(&InputFolder::new().write("tokenizer.json", file.to_string())).unwrap()
    });
    // Trying a template takes far longer than parsing a reply.
    static DIALECTS: Mutex<BTreeMap<String, Dialect>> = Mutex::new(BTreeMap::new());
    let ([markers, reply], mut dialects) = (files_of(input).map(String::from_utf8_lossy), DIALECTS.lock().unwrap());
    if dialects.len() > 1000 {
        dialects.clear();
    }
    let dialect = dialects.entry(markers.replace('#', "")).or_insert_with_key(|markers| {
        Dialect::new(ChatTemplate::new(&format!("{{# {markers} #}}")).unwrap(), &TOKENIZER)
    });
    let properties = json!({ "text": { "type": "string" }, "count": { "type": ["integer", "null"] } });
    let tool = |name: &str| Tool {
        name: name.into(),
        description: String::new(),
        parameters: json!({ "type": "object", "properties": properties }),
    };
    let tools = if markers.contains('!') { Vec::new() } else { vec![tool("note"), tool("ring")] };
    let conversation = Conversation { tools, has_one_call: markers.contains('1'), ..Conversation::default() };
    // If the markers end with the tag that opens thinking, the reply starts inside it.
    let prompt = TOKENIZER.encode_bare(&markers).unwrap();
    let format = dialect.reply_format(&conversation, &prompt).unwrap();
    assert_eq!(format.parse([&*reply]), format.parse(reply.split_inclusive(|_| true)), "{markers:?}: {reply:?}");
    true
}

fn use_text(checkpoint: &Checkpoint) -> bool {
    let source = TextSource::new(checkpoint, &TextOptions::default());
    let _ = (source.sampling(), source.chat_template());
    source.tokenizer().is_ok_and(|tokenizer| use_tokenizer(&tokenizer) && source.end_tokens(&tokenizer).is_ok())
}

fn use_tokenizer_at(path: &Path) -> bool {
    Tokenizer::from_file(path).is_ok_and(|tokenizer| use_tokenizer(&tokenizer))
}

fn use_tokenizer(tokenizer: &Tokenizer) -> bool {
    // Text made of its own tokens exercises its merges and its added tokens.
    let own = tokenizer.decode(&Vec::from_iter((0..600).step_by(3)));
    let text = format!(" The sky's 12 é空🦙\r\n\t<s><|eot_id|>  {}", &own[..own.floor_char_boundary(MAX_TOKEN_BYTES)]);
    tokenizer.encode(&text).map(|tokens| tokenizer.decode(&tokens)).is_ok()
}

fn plan(model: &Model, hardware: &Hardware, options: &PlanOptions) -> bool {
    let Ok(plan) = model.plan(hardware, options) else { return false };
    let _ = plan.predict(plan.limits().context);
    true
}

/// Plans a model for the preset that `input` picks. If it has weights, reads every matrix, and runs it.
fn use_model(checkpoint: Checkpoint, input: &[u8]) -> bool {
    /// A search for a deeper model takes too long for a fuzzer.
    const MAX_PLANNED_TENSORS: usize = 200;
    static MACHINE: LazyLock<Machine> = LazyLock::new(|| {
        let (gpu, npu) = ("off".parse().unwrap(), "off".parse().unwrap());
        let options = DeviceOptions { gpu, npu, threads: Some(1), ram: Some(256 << 20), ..DeviceOptions::default() };
        Machine::detect(&options).unwrap()
    });
    let Ok(model) = Model::new(checkpoint) else { return false };
    let program = &model.network().program;
    if program.tensors().len() <= MAX_PLANNED_TENSORS {
        let presets = Vec::from_iter(Hardware::preset_names());
        let pick = input.iter().map(|&byte| usize::from(byte)).sum::<usize>() % presets.len();
        plan(&model, &Hardware::preset(presets[pick]).unwrap(), &PlanOptions::default());
    }
    let Ok(weights) = model.weights() else { return true };
    for (id, tensor) in program.tensors().iter().enumerate() {
        (0..tensor.matrices).for_each(|matrix| _ = weights.matrix(program, TensorId(id), matrix));
    }
    if let Ok(mut engine) = model.load(&MACHINE, &PlanOptions { context: Some(4), ..PlanOptions::default() }) {
        let sequence = engine.create_sequence();
        for phase in [Phase::Prefill, Phase::Decode] {
            engine.step(&[Input { sequence, tokens: &[0], phase, logits: Logits::All }], |_| {}).unwrap();
        }
    }
    true
}
