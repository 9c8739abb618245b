//! Tests Mistral 3 and 4, which scale their queries by position.

use offload::internals::{checkpoint::gguf::GgufValue, placement::Op};
use offload_kernels::PositionScale;
use serde_json::json;

use super::mutations::{assert_caught, in_each_op};
use crate::support::{
    checkpoints::{assert_open_fails, network_at},
    containers::edited_gguf,
    json::copy_with_config,
};

#[test]
fn a_wrong_query_scale_or_period_is_caught() {
    let mistakes: [fn(&mut PositionScale); 2] = [|scale| scale.beta = 0.0, |scale| scale.period += 1];
    for name in ["ministral3", "ministral3.gguf", "mistral4", "mistral4.gguf"] {
        for mistake in mistakes {
            let edit = |op: &mut Op| {
                if let Op::ScaleByPosition(scale) = op {
                    mistake(scale);
                }
            };
            assert_caught(name, in_each_op(edit));
        }
    }
}

#[test]
fn a_mistral4_gguf_may_state_its_attention_temperature() {
    let file = edited_gguf("mistral4.gguf", |gguf| {
        gguf.set("mistral4.attention.temperature_scale", GgufValue::Float(0.5));
        gguf.set("mistral4.attention.temperature_length", GgufValue::Integer(9));
    });
    let stated = Op::ScaleByPosition(PositionScale { beta: 0.5, period: 9 });
    assert_eq!(network_at(file.path()).program.nodes().iter().filter(|node| node.op == stated).count(), 2);
}

#[test]
fn an_unknown_text_model_and_a_period_below_one_are_refused() {
    let rope = json!({ "llama_4_scaling_beta": 0.1, "original_max_position_embeddings": 0.5 });
    for (fixture, changes, cause) in [
        ("mistral3", json!({ "text_config": { "model_type": "mistral9" } }), "`mistral9`"),
        ("mistral3", json!({ "text_config": null }), "`text_config`"),
        ("devstral2", json!({ "rope_parameters": rope }), "original context"),
    ] {
        let folder = copy_with_config(fixture, &changes);
        assert_open_fails(folder.path(), &[cause]);
    }
}
