//! Downloads into the hub's cache, from a mock hub on a loopback port.

mod manage;
mod names;
mod network;
mod vetting;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::{fs, thread};

use offload::hub::{Hub, HubError, ModelId, Want};
use serde_json::json;
use tempfile::TempDir;

use crate::support::hub_server::{MockHub, checksum, content_of};

const FOLDER: [&str; 4] = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"];
const INDEX: &str = "model.safetensors.index.json";
const OFFLINE: (&str, &str) = ("HF_HUB_OFFLINE", "1");

/// A mock hub, and an empty cache to download into.
struct HubFixture {
    server: MockHub,
    home: TempDir,
    /// The seconds that the client would have slept.
    waits: Arc<Mutex<Vec<u64>>>,
}

impl HubFixture {
    fn new(files: &[&str]) -> Self {
        Self { server: MockHub::start(files), home: TempDir::with_prefix("hub home").unwrap(), waits: Arc::default() }
    }

    fn hub(&self, variables: &[(&str, &str)]) -> Hub {
        let own = [("HF_ENDPOINT", &*self.server.endpoint), ("HF_HOME", self.home.path().to_str().unwrap())];
        let lookup = |name: &str| variables.iter().chain(&own).find(|pair| pair.0 == name).map(|pair| pair.1.into());
        let waits = Arc::clone(&self.waits);
        Hub::from_variables(lookup).unwrap().with_sleep(move |wait| waits.lock().unwrap().push(wait.as_secs()))
    }

    fn fetch_with(&self, id: &str, variables: &[(&str, &str)]) -> Result<PathBuf, HubError> {
        self.hub(variables).fetch(&id.parse()?, Want::Everything, &mut |_| ())
    }

    fn fetch(&self, id: &str) -> Result<PathBuf, HubError> {
        self.fetch_with(id, &[])
    }

    fn error(&self, id: &str) -> String {
        self.fetch(id).unwrap_err().to_string()
    }

    fn in_cache(&self, path: &str) -> PathBuf {
        self.home.path().join("hub/models--org--name").join(path)
    }

    fn index_shards(&self, shards: [&str; 2]) {
        let index = json!({"weight_map": {"a": shards[0], "b": shards[1], "c": shards[1]}});
        self.server.state().files.insert(INDEX.to_owned(), index.to_string().into());
    }

    /// The offsets at which large files were asked for since the last call.
    fn transfers(&self) -> Vec<usize> {
        self.server.state().requests.drain(..).filter(|asked| asked.is_for_storage).map(|asked| asked.offset).collect()
    }
}

fn names_in(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> =
        fs::read_dir(folder).unwrap().map(|f| f.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn a_model_lands_in_the_standard_layout_and_then_needs_no_network() {
    let fixture = HubFixture::new(
        &[&FOLDER[..], &["README.md", "tekken.json", "consolidated.safetensors", "onnx/config.json"]].concat(),
    );
    let mut reports = Vec::new();
    let mut record = |progress: offload::hub::Progress| reports.push((progress.done, progress.total));
    let folder = fixture.hub(&[]).fetch(&"org/name".parse().unwrap(), Want::Everything, &mut record).unwrap();

    let commit = fs::read_to_string(fixture.in_cache("refs/main")).unwrap();
    assert_eq!((&commit, &folder), (&"a".repeat(40), &fixture.in_cache("snapshots").join(&commit)));
    assert_eq!(names_in(&folder), FOLDER);
    for name in FOLDER {
        assert_eq!(fs::read(folder.join(name)).unwrap(), content_of(name));
        assert!(fixture.in_cache("blobs").join(checksum(name, &content_of(name))).is_file());
    }
    assert!(reports.is_sorted() && reports.last() == Some(&(4000, 4000)), "{reports:?}");

    fixture.transfers();
    assert_eq!(fixture.fetch("org/name").unwrap(), folder);
    // Not every program that shares the cache leaves a list of files.
    fs::remove_dir_all(fixture.in_cache("trees")).unwrap();
    assert_eq!(fixture.fetch("org/name").unwrap(), folder);
    assert!(fixture.server.state().requests.is_empty());
}

#[test]
fn small_files_come_alone_and_the_shards_complete_them() {
    let fixture =
        HubFixture::new(&["config.json", "chat_template.jinja", "1.safetensors", "2.safetensors", "x.safetensors"]);
    fixture.index_shards(["1.safetensors", "2.safetensors"]);
    let folder = fixture.hub(&[]).fetch(&"org/name".parse().unwrap(), Want::SmallFiles, &mut |_| ()).unwrap();
    assert_eq!(names_in(&folder), ["chat_template.jinja", "config.json"]);

    fixture.fetch("org/name").unwrap();
    assert_eq!(names_in(&folder), ["1.safetensors", "2.safetensors", "chat_template.jinja", "config.json", INDEX]);

    fixture.transfers();
    fs::write(fixture.in_cache("blobs").join(checksum("2.safetensors", &content_of("2.safetensors"))), "cut").unwrap();
    let error = fixture.fetch_with("org/name", &[OFFLINE]).unwrap_err().to_string();
    assert!(error.contains("HF_HUB_OFFLINE") && error.contains("2.safetensors"), "{error}");
    assert!(fixture.server.state().requests.is_empty());
    fixture.fetch("org/name").unwrap();
    assert_eq!(fs::read(folder.join("2.safetensors")).unwrap(), content_of("2.safetensors"));
    assert_eq!(fixture.transfers(), [0]);
}

#[test]
fn tags_choose_among_gguf_files() {
    let fixture = HubFixture::new(&[
        "M-BF16.gguf",
        "m.f16.gguf",
        "M-Q4_K_M.gguf",
        "M-Q4_K_M-00001-of-00002.gguf",
        "M-Q4_K_XL.gguf",
        "M-Q6_K_L.gguf",
        "M-UD-IQ1_S.gguf",
        "M-Q8_0.gguf",
        "M-Q3_K_S-00001-of-00002.gguf",
        "Other model-Q8_0.gguf",
        "UD-Q4_K_XL/M-UD-Q4_K_XL-00001-of-00002.gguf",
        "UD-Q4_K_XL/M-UD-Q4_K_XL-00002-of-00002.gguf",
        "mmproj-F16.gguf",
    ]);
    for (tag, file) in [
        ("", "M-Q4_K_M.gguf"),
        (":F16", "m.f16.gguf"),
        (":q4_k_xl", "M-Q4_K_XL.gguf"),
        (":IQ1_S", "M-UD-IQ1_S.gguf"),
        (":UD-Q4_K_XL", "UD-Q4_K_XL/M-UD-Q4_K_XL-00001-of-00002.gguf"),
        (":Other model-Q8_0.gguf", "Other model-Q8_0.gguf"),
    ] {
        let path = fixture.fetch(&format!("org/name{tag}")).unwrap();
        assert!(path.ends_with(file), "{tag}: {path:?}");
        assert_eq!(fs::read(path).unwrap(), content_of(file));
    }
    assert_eq!(names_in(fixture.fetch_with("org/name:UD-Q4_K_XL", &[OFFLINE]).unwrap().parent().unwrap()).len(), 2);
    assert!(fixture.error("org/name:Q8_0").ends_with("tags: M-Q8_0, Other model-Q8_0"));
    assert!(fixture.error("org/name:Q6_K").contains("Q6_K_L, M-Q8_0, UD-IQ1_S"));
    assert!(fixture.error("org/name:Q3_K_S").contains("lacks M-Q3_K_S-00002-of-00002.gguf"));
    assert!(HubFixture::new(&["m-Q2_K.gguf", "m-Q8_0.gguf"]).error("org/name").ends_with("tags: Q2_K, Q8_0"));
}

#[test]
fn a_new_commit_keeps_the_files_already_fetched() {
    let fixture = HubFixture::new(&["m-Q2_K.gguf", "m-Q8_0.gguf"]);
    fixture.fetch("org/name:Q2_K").unwrap();
    fixture.server.state().commit = "b".repeat(40);
    fixture.fetch("org/name:Q8_0").unwrap();
    assert_eq!(fs::read(fixture.fetch_with("org/name:Q2_K", &[OFFLINE]).unwrap()).unwrap(), content_of("m-Q2_K.gguf"));
}

#[test]
fn a_download_that_broke_off_resumes() {
    for ignores_ranges in [false, true] {
        let fixture = HubFixture::new(&["m.gguf"]);
        fixture.server.state().cut_at = Some(300);
        assert!(fixture.error("org/name").contains("300 of 1000 bytes"));
        assert!(fixture.fetch_with("org/name", &[OFFLINE]).is_err());
        assert_eq!(fixture.transfers()[..2], [0, 300]);

        fixture.server.state().cut_at = None;
        fixture.server.state().ignores_ranges = ignores_ranges;
        assert_eq!(fs::read(fixture.fetch("org/name").unwrap()).unwrap(), content_of("m.gguf"));
        assert_eq!(fixture.transfers(), [300]);
    }
}

#[test]
fn a_file_with_the_wrong_checksum_is_not_kept() {
    let fixture = HubFixture::new(&["m.gguf"]);
    fixture.server.state().corrupts = true;
    assert!(matches!(fixture.fetch("org/name"), Err(HubError::Corrupt(file)) if file == "m.gguf"));
    assert!(names_in(&fixture.in_cache("blobs")).is_empty());
}

#[test]
fn a_damaged_part_of_an_earlier_attempt_is_fetched_again() {
    for (left, transfers) in [(300, &[300, 0][..]), (1000, &[0]), (1200, &[0])] {
        let fixture = HubFixture::new(&["m.gguf"]);
        let blob = fixture.in_cache("blobs").join(checksum("m.gguf", &content_of("m.gguf")));
        fs::create_dir_all(blob.parent().unwrap()).unwrap();
        fs::write(blob.with_extension("incomplete"), vec![0; left]).unwrap();
        assert_eq!(fs::read(fixture.fetch("org/name").unwrap()).unwrap(), content_of("m.gguf"));
        assert_eq!(fixture.transfers(), transfers);
    }
}

#[test]
fn a_file_too_large_for_the_disk_is_not_begun() {
    let fixture = HubFixture::new(&["m.gguf"]);
    fixture.server.state().claimed_size = Some(1 << 62);
    assert!(matches!(fixture.fetch("org/name"), Err(HubError::DiskFull { .. })));
    assert!(fixture.transfers().is_empty());
}

#[test]
fn fetches_at_the_same_time_download_once() {
    let fixture = HubFixture::new(&FOLDER);
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert_eq!(names_in(&fixture.fetch("org/name").unwrap()), FOLDER));
        }
    });
    assert_eq!(fixture.transfers(), [0]);
}

#[test]
fn the_token_goes_to_the_hub_alone() {
    for (variables, expected) in [(&[][..], "Bearer from_file"), (&[("HF_TOKEN", "given")], "Bearer given")] {
        let fixture = HubFixture::new(&FOLDER);
        fs::write(fixture.home.path().join("token"), "\u{feff}from_file\r\n").unwrap();
        fixture.fetch_with("org/name", variables).unwrap();
        for request in &fixture.server.state().requests {
            assert_eq!(request.authorization.as_deref(), (!request.is_for_storage).then_some(expected), "{request:?}");
        }
        assert_eq!(fixture.transfers(), [0]);
    }
    let error =
        HubFixture::new(&FOLDER).fetch_with("org/name", &[("HF_TOKEN", "secret\r\nx: y")]).unwrap_err().to_string();
    assert!(error.contains("HF_TOKEN") && !error.contains("secret"), "{error}");
}

#[test]
fn the_token_follows_no_redirect_to_another_server() {
    let fixture = HubFixture::new(&FOLDER);
    fixture.server.state().detours = true;
    assert_eq!(names_in(&fixture.fetch_with("org/name", &[("HF_TOKEN", "secret")]).unwrap()), FOLDER);
    let requests = &fixture.server.state().requests;
    assert!(requests.iter().any(|request| request.path.starts_with("/away/api")));
    for request in requests {
        // Once another server has had its say, it could choose what the token is used for.
        let is_first = request.path.starts_with("/api") || request.path.starts_with("/org");
        assert_eq!(request.authorization.is_some(), is_first && !request.is_for_storage, "{request:?}");
    }
}

#[test]
fn no_name_leads_out_of_the_cache() {
    let ggufs = ["../../out", "..\\out", "/out", "a/../../out", "c:out", ".. /out", "\u{1b}[2J"];
    let ggufs = ggufs.map(|stem| format!("{stem}-Q8_0.gguf"));
    let fixture = HubFixture::new(
        &[&["config.json", "../../out.safetensors"], &ggufs.each_ref().map(String::as_str)[..]].concat(),
    );
    fixture.index_shards(["../../out.safetensors"; 2]);
    assert!(matches!(fixture.fetch("org/name"), Err(HubError::MissingFile { .. })));
    assert!(matches!(fixture.fetch("org/name:Q8_0"), Err(HubError::NoGguf(_))));
    fixture.server.state().commit = "../..".to_owned();
    assert!(matches!(fixture.fetch("org/name"), Err(HubError::BadAnswer { .. })));
    assert_eq!(names_in(&fixture.in_cache("")), ["blobs", "snapshots"]);
    for id in ["name", "../name", "org/..", "a/b/c", "/name", "org/name:", "org/na me", "a--b/c", "org/name?x"] {
        assert!(id.parse::<ModelId>().is_err(), "{id}");
    }
}

#[test]
fn refusals_name_their_cause() {
    let fixture = HubFixture::new(&["config.json", "pytorch_model.bin"]);
    assert!(fixture.error("org/name").contains("model.safetensors"));
    assert!(fixture.error("org/other").contains("org/other was not found"));
    for (refusal, cause) in [("403 Forbidden\r\nx-error-code: GatedRepo", "is gated"), ("503 Busy", "status 503")] {
        fixture.server.state().refusal = Some(refusal);
        assert!(fixture.error("org/name").contains(cause));
    }
    fixture.server.state().refusal = Some("nonsense");
    assert!(fixture.error("org/name").contains("cannot be reached"));
}

#[test]
fn variables_place_the_cache() {
    let fixture = HubFixture::new(&["m.gguf"]);
    let elsewhere = fixture.home.path().join("elsewhere");
    for (variables, cache) in [
        ([("HF_HUB_CACHE", elsewhere.to_str().unwrap()), ("XDG_CACHE_HOME", "")], ""),
        ([("XDG_CACHE_HOME", elsewhere.to_str().unwrap()), ("HF_HOME", "")], "huggingface/hub"),
    ] {
        let path = fixture.fetch_with("org/name", &variables).unwrap();
        assert!(path.starts_with(elsewhere.join(cache).join("models--org--name")), "{path:?}");
    }
}

#[test]
fn edited_small_files_stay_as_they_are() {
    // Large vocabularies are stored as weights are, through LFS.
    let fixture = HubFixture::new(&["config.json", "model.safetensors", "tiktoken.model"]);
    let folder = fixture.fetch("org/name").unwrap();
    let edited = ["config.json", "tiktoken.model"].map(|name| folder.join(name));
    edited.iter().for_each(|file| fs::write(file, "edited").unwrap());
    fixture.fetch_with("org/name", &[OFFLINE]).unwrap();
    fs::remove_file(fixture.in_cache("refs/main")).unwrap();
    fixture.fetch("org/name").unwrap();
    assert_eq!(edited.map(|file| fs::read(file).unwrap()), [b"edited"; 2]);
}
