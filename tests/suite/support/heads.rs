//! The fixtures that have a multi-token prediction (MTP) head, and the check of their draft logits.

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

use super::fixtures::{EXACT, ReferenceLogits, path};

/// The fixture folders with an MTP head. Each has a GGUF copy too.
pub const MTP_FIXTURES: [&str; 14] = [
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

/// Opens a model with its head, from safetensors or from GGUF.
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

/// The logits and hidden states of one step of a graph.
#[derive(Default)]
pub struct GraphOutputs {
    pub logits: Vec<f32>,
    pub features: Vec<f32>,
}

pub fn step(engine: &mut Engine, graph: GraphId, input: Input<'_>, features: &[f32]) -> GraphOutputs {
    let given = (graph == GraphId::DRAFT).then_some(PortInput { port: Port::Features, values: features });
    let mut outputs = GraphOutputs::default();
    let stepped = engine.step_graph(graph, &[input], given.as_slice(), StepOptions::default(), |row| match row.port {
        Port::Logits => outputs.logits.extend(row.values),
        _ => outputs.features.extend(row.values),
    });
    stepped.map(|()| outputs).unwrap()
}

/// Runs all `tokens` but the last through the model, and then the head on each hidden state and the token after it.
/// Returns the model's outputs and the head's. `features`, if given, replace the model's hidden states.
pub fn first_drafts(
    engine: &mut Engine,
    (sequence, phase): (SequenceId, Phase),
    tokens: &[u32],
    features: Option<&[f32]>,
) -> [GraphOutputs; 2] {
    let (held, input) = (tokens.len() - 1, Input { sequence, tokens, phase, logits: Logits::All });
    let text = step(engine, GraphId::TEXT, Input { tokens: &tokens[..held], ..input }, &[]);
    let rows = if engine.plan().program().draft_kind() == Some(DraftKind::Assistant) { 1 } else { held };
    let features = features.unwrap_or(&text.features[text.features.len() / held * (held - rows)..]);
    let head = step(engine, GraphId::DRAFT, Input { tokens: &tokens[tokens.len() - rows..], ..input }, features);
    [text, head]
}

/// The head's next draft, from the hidden state of the draft before it.
pub fn next_draft(engine: &mut Engine, sequence: SequenceId, token: u32, before: &GraphOutputs) -> GraphOutputs {
    let width = before.features.len() / (before.logits.len() / engine.vocabulary());
    let input = Input { sequence, tokens: &[token], phase: Phase::Decode, logits: Logits::Last };
    step(engine, GraphId::DRAFT, input, &before.features[before.features.len() - width..])
}

/// A tensor of the fixture's reference file.
pub fn reference_tensor<T: bytemuck::Pod>(name: &str, tensor: &str) -> Vec<T> {
    let bytes = fs::read(path(&format!("{name}.logits.safetensors"))).unwrap();
    bytemuck::pod_collect_to_vec(SafeTensors::deserialize(&bytes).unwrap().tensor(tensor).unwrap().data())
}

/// The largest difference, as a share of the range of the `expected` logits.
pub fn distance(expected: &[f32], logits: &[f32]) -> f32 {
    ReferenceLogits { tokens: Vec::new(), logits: expected.to_vec() }.distance(logits)
}

/// Fails unless the model and its head match their references in prefill and decode, for three drafts in a row.
pub fn check(name: &str, engine: &mut Engine) {
    let tokens: Vec<u32> = reference_tensor(name, "tokens");
    for phase in [Phase::Prefill, Phase::Decode] {
        let sequence = engine.create_sequence();
        let [text, mut head] = first_drafts(engine, (sequence, phase), &tokens, None);
        let (draft_logits, mut later_logits) = (head.logits.clone(), Vec::new());
        for token in reference_tensor(name, "later_tokens") {
            head = next_draft(engine, sequence, token, &head);
            later_logits.extend(&head.logits);
        }
        for (tensor, logits) in
            [("logits", text.logits), ("draft_logits", draft_logits), ("later_logits", later_logits)]
        {
            let distance = distance(&reference_tensor(name, tensor)[..logits.len()], &logits);
            assert!(distance <= EXACT, "{name}'s {tensor} in {phase:?} are off by {distance} of the range");
        }
        engine.release(sequence).unwrap();
    }
}
