//! The small models that have a multi-token head, and what their references say that it gives.

use std::fs;

use offload::{
    Checkpoint, Model, Phase,
    engine::{Engine, Input, Logits, PortInput, SequenceId, StepOptions},
    internals::{
        models::Network,
        placement::{DraftKind, GraphId, Port},
    },
};
use safetensors::SafeTensors;

use super::fixtures::{EXACT, Reference, path};

/// The folders that transformers ran. Each has a GGUF twin too.
pub const HEADS: [&str; 14] = [
    "qwen3_5-mtp",
    "qwen3_5_moe-mtp",
    "qwen3_next-mtp",
    "qwen4_exp-mtp",
    "deepseek_v3-mtp",
    "deepseek_v32-mtp",
    "deepseek_v4-mtp",
    "glm4_moe-mtp",
    "glm4_moe_lite-mtp",
    "glm_moe_dsa-mtp",
    "glm5_next-mtp",
    "ling-mtp",
    "nemotron3-mtp",
    "gemma4-mtp",
];

/// The model with its head, from its folder or from its twin.
pub fn open(name: &str, is_gguf: bool) -> Model {
    let ending = match (name, is_gguf) {
        (_, false) => "",
        ("deepseek_v4-mtp", true) => "-apart/model.gguf",
        (_, true) => ".gguf",
    };
    let mut model = Model::open(path(&format!("{name}{ending}"))).unwrap();
    if name == "gemma4-mtp" {
        model.set_drafter(Checkpoint::open(&path(&format!("{name}-assistant{ending}"))).unwrap()).unwrap();
    }
    assert!(model.draft_kind().is_some(), "{name}{ending}: {:?}", model.head_problem());
    model
}

/// A model's program with its draft graph.
pub fn network(model: &Model) -> Network {
    Network {
        program: model.whole_program().clone(),
        weights: Some(model.weights().unwrap()),
        ..model.network().clone()
    }
}

/// What one step of a graph gives.
#[derive(Default)]
pub struct Outputs {
    pub logits: Vec<f32>,
    pub features: Vec<f32>,
}

pub fn step(engine: &mut Engine, graph: GraphId, input: Input<'_>, features: &[f32]) -> Outputs {
    let given = (graph == GraphId::DRAFT).then_some(PortInput { port: Port::Features, values: features });
    let mut outputs = Outputs::default();
    let stepped = engine.step_graph(graph, &[input], given.as_slice(), StepOptions::default(), |row| match row.port {
        Port::Logits => outputs.logits.extend(row.values),
        _ => outputs.features.extend(row.values),
    });
    stepped.map(|()| outputs).unwrap()
}

/// Takes all `tokens` but the last through the model, and then through its head, with each token after them.
/// Returns the model's outputs and the head's. `features` stand in for the model's own.
pub fn first_guesses(
    engine: &mut Engine,
    (sequence, phase): (SequenceId, Phase),
    tokens: &[u32],
    features: Option<&[f32]>,
) -> [Outputs; 2] {
    let (held, input) = (tokens.len() - 1, Input { sequence, tokens, phase, logits: Logits::All });
    let text = step(engine, GraphId::TEXT, Input { tokens: &tokens[..held], ..input }, &[]);
    let rows = if engine.plan().program().draft_kind() == Some(DraftKind::Assistant) { 1 } else { held };
    let features = features.unwrap_or(&text.features[text.features.len() / held * (held - rows)..]);
    let head = step(engine, GraphId::DRAFT, Input { tokens: &tokens[tokens.len() - rows..], ..input }, features);
    [text, head]
}

/// The head's next guess, from the features of the guess before it.
pub fn later_guess(engine: &mut Engine, sequence: SequenceId, token: u32, before: &Outputs) -> Outputs {
    let width = before.features.len() / (before.logits.len() / engine.vocabulary());
    let input = Input { sequence, tokens: &[token], phase: Phase::Decode, logits: Logits::Last };
    step(engine, GraphId::DRAFT, input, &before.features[before.features.len() - width..])
}

pub fn stored<T: bytemuck::Pod>(name: &str, tensor: &str) -> Vec<T> {
    let bytes = fs::read(path(&format!("{name}.logits.safetensors"))).unwrap();
    bytemuck::pod_collect_to_vec(SafeTensors::deserialize(&bytes).unwrap().tensor(tensor).unwrap().data())
}

/// The largest difference, as a share of the range of the `expected` logits.
pub fn distance(expected: &[f32], logits: &[f32]) -> f32 {
    Reference { tokens: Vec::new(), logits: expected.to_vec() }.distance(logits)
}

/// Fails unless the model and its head match their references in both phases, at the first guess and at two more.
pub fn check(name: &str, engine: &mut Engine) {
    let tokens: Vec<u32> = stored(name, "tokens");
    for phase in [Phase::Prefill, Phase::Decode] {
        let sequence = engine.create_sequence();
        let [text, mut head] = first_guesses(engine, (sequence, phase), &tokens, None);
        let mut found =
            vec![("logits", text.logits), ("draft_logits", head.logits.clone()), ("later_logits", Vec::new())];
        for token in stored(name, "later_tokens") {
            head = later_guess(engine, sequence, token, &head);
            found[2].1.extend(&head.logits);
        }
        for (tensor, logits) in found {
            let distance = distance(&stored(name, tensor)[..logits.len()], &logits);
            assert!(distance <= EXACT, "{name}'s {tensor} in {phase:?} are off by {distance} of the range");
        }
        engine.release(sequence).unwrap();
    }
}
