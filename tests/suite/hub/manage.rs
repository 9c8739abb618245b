//! `offload pull`, `list` and `rm`.

use std::{fs, path::Path, process::Command};

use serde_json::{Value, json};

use super::{HubFixture, names_in};
use crate::support::{
    command::{assert_mentions, assert_refused, expect_exit, json_of},
    fixtures,
    hub_server::content_of,
};

impl HubFixture {
    fn command(&self, words: &str) -> Command {
        let (mut command, home) = (Command::new(env!("CARGO_BIN_EXE_offload-under-test")), self.home.path());
        self.server.serve(command.args(words.split(' ')), home).env("HOME", home).env("USERPROFILE", home);
        command.env("OLLAMA_MODELS", home.join("ollama"));
        command
    }

    fn output(&self, words: &str) -> String {
        expect_exit(0, self.command(words).output().unwrap()).0
    }

    /// Each model's name, store, size, and whether it is complete.
    fn listed(&self) -> Value {
        let models = json_of(&mut self.command("list"))["models"].take();
        let row = |it: &Value| json!([it["name"], it["kept_by"], it["bytes"], it["complete"]]);
        models.as_array().unwrap().iter().map(row).collect()
    }
}

fn put(path: &Path, content: impl AsRef<[u8]>) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
}

#[test]
fn a_model_is_pulled_listed_run_and_deleted() {
    let (fixture, model) = (HubFixture::new(&[]), fs::read(fixtures::path("llama.gguf")).unwrap());
    fixture.server.state().files.insert("m-F32.gguf".into(), model.clone());
    assert_eq!(fixture.listed(), json!([]));
    assert_eq!(fixture.output("pull org/name:F32"), "org/name:F32 is ready to run\n");
    assert_eq!(fixture.listed(), json!([["org/name:F32", "hub cache", model.len(), true]]));
    json_of(fixture.command("run org/name:F32 Hi -n 1 --gpu off").env("HF_HUB_OFFLINE", "1"));
    assert_mentions(&fixture.output("rm org/name:f32"), &["deleted org/name:f32, which freed", "KiB"]);
    assert!(!fixture.in_cache("").exists());
    assert_refused(&mut fixture.command("rm org/name:F32"), 1, &["not among the downloads"]);
    assert_refused(&mut fixture.command("rm ../.."), 1, &["not among the downloads"]);
}

#[test]
fn rm_spares_other_models_and_what_another_revision_uses() {
    let fixture = HubFixture::new(&["m-Q2_K.gguf", "m-Q4_0.gguf", "m-Q8_0.gguf"]);
    let older = fixture.fetch("org/name:Q2_K").unwrap();
    fixture.server.state().commit = "b".repeat(40);
    fixture.fetch("org/name:Q8_0").unwrap();
    fixture.server.state().cut_at = Some(300);
    fixture.fetch("org/name:Q4_0").unwrap_err();
    let row = |tag, bytes, is_whole| json!([format!("org/name:{tag}"), "hub cache", bytes, is_whole]);
    assert_eq!(fixture.listed(), json!([row("Q2_K", 1000, true), row("Q4_0", 300, false), row("Q8_0", 1000, true)]));
    assert_refused(&mut fixture.command("rm org/name"), 1, &["Q2_K, Q4_0, Q8_0"]);
    assert_refused(&mut fixture.command("rm org/name:Q2_K --all"), 2, &["leave the tag out"]);

    assert_mentions(&fixture.output("rm org/name:Q4_0"), &["freed 300 B"]);
    assert_mentions(&fixture.output("rm org/name:Q2_K"), &["freed 0 B; 1000 B stay"]);
    assert_eq!(fs::read(older).unwrap(), content_of("m-Q2_K.gguf"));
    assert_eq!(fixture.listed(), json!([row("Q8_0", 1000, true)]));
    assert_mentions(&fixture.output("rm org/name:Q8_0"), &["freed 1000 B"]);
    assert_eq!(names_in(&fixture.in_cache("blobs")).len(), 1);
    fixture.output("rm org/name --all");
    assert!(!fixture.in_cache("").exists());
}

#[test]
fn the_models_of_ollama_and_lm_studio_run_in_place_and_are_never_deleted() {
    let (fixture, model) = (HubFixture::new(&[]), fs::read(fixtures::path("llama.gguf")).unwrap());
    let layers = json!({ "layers": [{ "mediaType": "application/vnd.ollama.image.model", "digest": "sha256:ab12" }] });
    put(&fixture.home.path().join("ollama/manifests/registry.test/library/tiny/latest"), layers.to_string());
    put(&fixture.home.path().join("ollama/blobs/sha256-ab12"), &model);
    put(&fixture.home.path().join(".lmstudio/models/org/small/small-F32.gguf"), &model);
    let expected =
        json!([["tiny:latest", "Ollama", model.len(), true], ["org/small:F32", "LM Studio", model.len(), true]]);
    assert_eq!(fixture.listed(), expected);
    for (name, store) in [("tiny", "Ollama"), ("tiny:latest", "Ollama"), ("org/small:F32", "LM Studio")] {
        json_of(&mut fixture.command(&format!("run {name} Hi -n 1 --gpu off")));
        assert_refused(&mut fixture.command(&format!("rm {name}")), 1, &["belongs to", store]);
    }
    assert_eq!(fixture.listed(), expected);
    assert!(fixture.server.state().requests.is_empty());
}
