//! Hub ids and URLs, and which GGUF files count as models.

use offload::hub::ModelId;
use tempfile::TempDir;

use super::HubFixture;
use crate::{
    support::hub_server::MockHub,
    support::{
        command::{assert_mentions, json_of, offload},
        fixtures::path,
    },
};

#[test]
fn an_address_is_an_id() {
    for (address, id) in [
        ("hf.co/org/name:Q4_K_M", "org/name:Q4_K_M"),
        ("hf.co/org/name:latest", "org/name"),
        ("hf://org/name", "org/name"),
        ("huggingface.co/org/name:sub/m.gguf", "org/name:sub/m.gguf"),
        ("https://huggingface.co/org/name/", "org/name"),
        ("https://huggingface.co/org/name:Q8_0", "org/name:Q8_0"),
        ("https://www.huggingface.co/org/name?local-app=llama.cpp#usage", "org/name"),
        ("https://huggingface.co/org/name/discussions/3", "org/name"),
        ("https://huggingface.co/org/name/tree/main", "org/name"),
        ("https://huggingface.co/org/name/tree/main/UD-Q4_K_XL", "org/name:UD-Q4_K_XL"),
        ("https://huggingface.co/org/name/blob/main/config.json", "org/name"),
        ("https://huggingface.co/org/name/blob/main/sub/my%20m.gguf", "org/name:sub/my m.gguf"),
        ("https://hf.co/org/name/resolve/main/m.gguf?download=true", "org/name:m.gguf"),
        ("https://huggingface.co/org/name?show_file_info=sub%2Fm.gguf", "org/name:sub/m.gguf"),
    ] {
        assert_eq!(address.parse::<ModelId>().unwrap().to_string(), id, "{address}");
    }
    for (address, cause) in [
        ("https://huggingface.co/org/name/tree/v1.0", "revision `v1.0`"),
        ("https://huggingface.co/org/name/blob/dev/m.gguf", "revision `dev`"),
        ("https://huggingface.co/datasets/org/name", "not a hub id"),
        ("https://huggingface.co/org", "not a hub id"),
        ("hf.co/../name", "not a hub id"),
        ("https://example.com/org/name", "not a hub id"),
    ] {
        assert_mentions(&address.parse::<ModelId>().unwrap_err().to_string(), &[address, cause]);
    }
}

#[test]
fn a_command_takes_the_address_of_a_file() {
    let (server, home) = (MockHub::start(&["m-Q4_K_M.gguf"]), TempDir::new().unwrap());
    server.state().files.insert("m-F32.gguf".into(), std::fs::read(path("llama.gguf")).unwrap());
    let expected = json_of(&mut offload("tokenize", path("llama.gguf"), "Hi"));
    for name in ["hf.co/org/name:F32", "huggingface.co/org/name/blob/main/m-F32.gguf"] {
        assert_eq!(json_of(server.serve(&mut offload("tokenize", name, "Hi"), home.path())), expected);
    }
}

#[test]
fn a_drafter_is_not_a_model() {
    let drafters = ["eagle3-m-Q8_0.gguf", "dflash-m-Q4_K_M.gguf", "DSpark-m-Q8_0.gguf", "m-dspark-Q8_0.gguf"];
    let fixture =
        HubFixture::new(&[&drafters[..], &["m.imatrix.gguf", "mtp-m-Q8_0.gguf", "m-MTP-MXFP4.gguf"]].concat());
    assert!(fixture.fetch("org/name").unwrap().ends_with("m-MTP-MXFP4.gguf"));
    assert!(fixture.error("org/name:Q8_0").ends_with("tags: MXFP4"));
}

#[test]
fn a_model_s_head_comes_with_it_but_a_cached_model_does_not_wait_for_one() {
    let fixture =
        HubFixture::new(&["Q4_K_M/m-Q4_K_M.gguf", "mtp-m-BF16.gguf", "mtp-m-Q8_0.gguf", "mtp-other-Q4_K_M.gguf"]);
    let model = fixture.fetch("org/name").unwrap();
    let snapshot = model.ancestors().nth(2).unwrap();
    assert_eq!(super::names_in(snapshot), ["Q4_K_M", "mtp-m-Q8_0.gguf"]);
    std::fs::remove_file(snapshot.join("mtp-m-Q8_0.gguf")).unwrap();
    assert_eq!(fixture.fetch_with("org/name", &[super::OFFLINE]).unwrap(), model);
    assert_eq!(fixture.fetch("org/name:mtp-m-BF16.gguf").unwrap(), snapshot.join("mtp-m-BF16.gguf"));
}
