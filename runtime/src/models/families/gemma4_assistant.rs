//! Gemma 4's assistant: a drafter of a few narrow layers that attend to the model's KV caches, in its own checkpoint.

use offload_placement::UnitKind;

use super::{gemma4::KvSharing, *};

pub const ASSISTANT: Family = Family {
    names: &["gemma4_assistant", "gemma4_unified_assistant"],
    architecture: Some("gemma4-assistant"),
    head: Some(DraftHead { kind: DraftKind::Assistant, ..DraftHead::new(head) }),
    safetensors: &[
        plain(&["nextn.pre_projection"], "pre_projection.weight"),
        plain(&["nextn.post_projection"], "post_projection.weight"),
    ],
    tensors_like: Some(&gemma4::GEMMA4),
    ..gemma4::GEMMA4
};

/// As in llama.cpp, it scores every token, where a checkpoint's centroids would narrow them down first.
fn head(model: &Builder) -> Result<ValueId> {
    let settings = model.settings;
    let width =
        settings.get("{arch}.embedding_length_out")?.map_or_else(|| settings.require("backbone_hidden_size"), Ok)?;
    let inputs = model.layer(0).head_inputs(width, (width as f32).sqrt())?;
    let x = model.linear("nextn.pre_projection", Role::Attention, model.width, model.join(inputs))?;
    // Its row stands at the last cached position, and is the token after that.
    let sharing =
        KvSharing { first_sharing: 0, caches: [false, true].map(|slides| model.last_model_cache(slides)), lag: -1 };
    let x = gemma4::layers(model, sharing, None, x)?;

    model.enter(UnitKind::Head);
    let normed = model.norm("output_norm", x)?;
    model.output_features(model.linear("nextn.post_projection", Role::Attention, width, normed)?);
    model.linear("token_embd", Role::Output, model.vocabulary, normed)
}
