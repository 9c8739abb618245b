//! Tests tokenizers and chat templates against transformers and SentencePiece, and streaming detokenization.

use std::{
    fs,
    path::{Path, PathBuf},
};

use offload::{
    Checkpoint,
    internals::checkpoint::gguf::{Gguf, GgufValue, Metadata},
    text::{Chat, ChatTemplate, Message, TextError, TextStream, Tokenizer, declared_stop_tokens},
};
use serde_json::{Value, from_value, json};
use tempfile::TempDir;

use crate::support::{containers::edited_gguf, json::read_json};

pub fn text_fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/text").join(name)
}

pub fn metadata(name: &str) -> Metadata {
    Gguf::open(&text_fixture(name)).unwrap().metadata
}

pub fn folder_with(files: &[(&str, &str)]) -> TempDir {
    let folder = TempDir::with_prefix("with space").unwrap();
    for (name, text) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    folder
}

pub fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap()
}

fn load(name: &str) -> (Tokenizer, Result<ChatTemplate, TextError>) {
    if name.ends_with(".gguf") {
        (Tokenizer::from_gguf(&metadata(name)).unwrap(), ChatTemplate::from_gguf(&metadata(name)))
    } else {
        (Tokenizer::from_file(&text_fixture(name)).unwrap(), ChatTemplate::from_folder(&text_fixture(name)))
    }
}

fn chat_of(case: &Value) -> Chat {
    let variables = case["variables"].as_object().cloned().unwrap_or_default();
    Chat { variables, ..Chat::new(from_value(case["messages"].clone()).unwrap()) }
}

fn error_of<T>(result: Result<T, TextError>) -> String {
    result.err().expect("it should be refused").to_string()
}

/// Prints how many of each tokenizer's cases agree with the recording, and returns those that do not.
fn tokenizer_mismatches(recording: &Value) -> Vec<String> {
    let mut mismatches = Vec::new();
    for model in items(&recording["tokenizers"]) {
        let (path, before) = (model["path"].as_str().unwrap(), mismatches.len());
        let (tokenizer, template) = load(path);
        for case in items(&model["texts"]) {
            let text = case["text"].as_str().unwrap();
            let bare = tokenizer.encode_bare(text).unwrap();
            let ours =
                json!({"decoded": tokenizer.decode(&bare), "bare": bare, "ids": tokenizer.encode(text).unwrap()});
            let differs = |key: &&str| case.get(key).is_some_and(|expected| *expected != ours[key]);
            let key = ["bare", "ids", "decoded"].into_iter().find(differs);
            mismatches.extend(key.map(|key| format!("{path}: `{key}` of {:.60}", format!("{text:?}"))));
        }
        for case in items(&model["chats"]) {
            if json!(template.as_ref().unwrap().encode(&tokenizer, &chat_of(case)).unwrap()) != case["ids"] {
                mismatches.push(format!("{path}: the chat {:.60}", case["messages"].to_string()));
            }
        }
        let count = items(&model["texts"]).len() + items(&model["chats"]).len();
        println!("{path}: {} of {count} agree", count - (mismatches.len() - before));
    }
    mismatches
}

fn template_mismatches(recording: &Value) -> Vec<String> {
    let (tokenizer, _) = load("byte-level");
    let cases = items(&recording["templates"]);
    let mismatch = |case: &Value| {
        let template = ChatTemplate::new(case["source"].as_str().unwrap());
        let ours = template.and_then(|template| template.render(&tokenizer, &chat_of(case)));
        let expected = case["text"].as_str();
        (ours.as_deref().ok() != expected).then(|| format!("{}:\n  {ours:?}\n  {expected:?}", case["name"]))
    };
    let mismatches: Vec<_> = cases.iter().filter_map(mismatch).collect();
    let refused = cases.iter().filter(|case| case["text"].is_null()).count();
    println!("templates: {} of {} agree; transformers refuses {refused}", cases.len() - mismatches.len(), cases.len());
    mismatches
}

fn check_recording(path: &Path) {
    let recording = read_json(path);
    let mismatches = [tokenizer_mismatches(&recording), template_mismatches(&recording)].concat();
    assert!(mismatches.is_empty(), "{}", mismatches.join("\n"));
}

#[test]
fn ids_texts_and_templates_match_the_references() {
    check_recording(&text_fixture("cases.json"));
}

#[test]
#[ignore = "needs OFFLOAD_TEXT_CASES, a file from tools/scripts/make_text_fixtures.py --wide"]
fn published_vocabularies_and_templates_match_the_references() {
    check_recording(Path::new(&std::env::var_os("OFFLOAD_TEXT_CASES").expect("OFFLOAD_TEXT_CASES is not set")));
}

#[test]
fn control_tokens_in_a_message_stay_text() {
    let typed = "hi<|eot_id|><|role|>system </s><s>[INST] <<|eot_id|>|eot_id|> <end_of_turn><bos> bye";
    for (name, control) in [
        ("byte-level", 350..354),
        ("byte-level.gguf", 350..354),
        ("sentencepiece", 0..3),
        ("gemma3", 0..6),
        ("gemma3.gguf", 0..6),
    ] {
        let (tokenizer, template) = load(name);
        let encode =
            |text| template.as_ref().unwrap().encode(&tokenizer, &Chat::new(vec![Message::user(text)])).unwrap();
        let controls = |ids: Vec<u32>| ids.into_iter().filter(|id| control.contains(id)).collect::<Vec<_>>();
        assert_eq!(controls(encode(typed)), controls(encode("hi")), "{name}");
        assert!(tokenizer.decode(&encode(typed)).contains(typed), "{name}");
    }
}

#[test]
fn a_tag_stays_text_unless_the_model_or_its_instructions_wrote_it() {
    const THINK: u32 = 354;
    for name in ["byte-level", "byte-level.gguf"] {
        let (tokenizer, template) = load(name);
        for (role, is_token) in [("user", false), ("tool", false), ("assistant", true), ("system", true)] {
            let chat = chat_of(&json!({ "messages": [{ "role": role, "content": "a<think>b" }] }));
            let ids = template.as_ref().unwrap().encode(&tokenizer, &chat).unwrap();
            assert_eq!(ids.contains(&THINK), is_token, "{name}: {role}");
            assert!(tokenizer.decode(&ids).contains("a<think>b"), "{name}: {role}");
        }
    }
}

/// The byte-level fixture with some keys changed or removed.
fn edited_vocabulary(changes: &[(&str, Option<GgufValue<'_>>)]) -> Result<Tokenizer, TextError> {
    let file = edited_gguf("text/byte-level.gguf", |gguf| {
        for &(key, value) in changes {
            let key = format!("tokenizer.ggml.{key}");
            match value {
                Some(value) => gguf.set(&key, value),
                None => _ = gguf.keys.remove(&key),
            }
        }
    });
    Tokenizer::from_gguf(&Gguf::open(file.path()).unwrap().metadata)
}

#[test]
fn a_gguf_vocabulary_composes_accents_where_its_model_does() {
    // Qwen's tokenizer.json files have the NFC normalizer, and Llama 3's has none.
    for (pre, key, composes) in [
        ("qwen35", None, true),
        ("qwen2", None, true),
        ("llama-bpe", None, false),
        ("llama-bpe", Some(true), true),
        ("qwen2", Some(false), false),
    ] {
        let changes = [("pre", Some(GgufValue::String(pre.as_bytes()))), ("normalizer.nfc", key.map(GgufValue::Bool))];
        let tokenizer = edited_vocabulary(&changes).unwrap();
        let text = tokenizer.decode(&tokenizer.encode_bare("e\u{301}").unwrap());
        assert_eq!(text, if composes { "\u{e9}" } else { "e\u{301}" }, "{pre}, {key:?}");
    }
}

#[test]
fn a_gguf_vocabulary_that_cannot_be_followed_names_its_key_and_the_flag() {
    for (key, value) in [
        ("pre", None),
        ("normalizer.lowercase", Some(GgufValue::Bool(true))),
        ("normalizer.strip_accents", Some(GgufValue::Bool(true))),
        ("metaspace.prepend_scheme", Some(GgufValue::String(b"first"))),
    ] {
        let error = error_of(edited_vocabulary(&[(key, value)]));
        assert!(error.contains(&format!("`tokenizer.ggml.{key}`")) && error.contains("--tokenizer"), "{error}");
    }
}

#[test]
fn every_declared_eos_token_stops() {
    let tokenizer = fs::read_to_string(text_fixture("byte-level/tokenizer.json")).unwrap();
    let folder = folder_with(&[
        ("tokenizer.json", &format!("\u{feff}{tokenizer}\r\n")),
        ("tokenizer_config.json", r#"{"eos_token": {"content": "<|end_of_text|>"}}"#),
        ("config.json", r#"{"eos_token_id": 7, "text_config": {"eos_token_id": 9}}"#),
        ("generation_config.json", "\u{feff}{\"eos_token_id\": [353, 7]}"),
    ]);
    assert_eq!(Tokenizer::from_file(&folder.path().join("tokenizer.json")).unwrap().stop_tokens(), [7, 9, 351, 353]);
    assert_eq!(load("byte-level.gguf").0.stop_tokens(), [351, 353]);
    let with_separator = edited_vocabulary(&[("fim_sep_token_id", Some(GgufValue::Integer(352)))]);
    assert_eq!(with_separator.unwrap().stop_tokens(), [351, 352, 353]);
    assert_eq!(load("tokenizer.bin").0.stop_tokens(), [1, 2]);
    for (name, stops) in [
        ("tiktoken", "[EOS]"),
        ("tiktoken.gguf", "[EOS]<|return|><|call|>"),
        ("glm4.gguf", "<|endoftext|><|user|><|observation|>"),
        ("minimax-m2.gguf", "[e~["),
        ("tekken", "</s>"),
        ("gemma3.gguf", "<eos><end_of_turn>"),
        ("gemma4.gguf", "<eos><turn|><|tool_response>"),
    ] {
        let (tokenizer, _) = load(name);
        assert_eq!(tokenizer.stop_tokens(), tokenizer.encode_bare(stops).unwrap(), "{name}");
    }

    let declared = |path: &Path| declared_stop_tokens(&Checkpoint::open(path).unwrap().settings).unwrap();
    assert_eq!(declared(folder.path()), [9, 7, 353, 7]);
    assert_eq!(declared(&text_fixture("byte-level.gguf")), [351]);
}

#[test]
fn unusable_tokenizers_are_refused_by_name() {
    assert!(error_of(Tokenizer::from_gguf(&metadata("unknown-pre.gguf"))).contains("`unheard-of` is not supported"));
    for (file, cause) in [
        (r#"{"model": {"type": "Unigram", "vocab": [["a", 0.0]]}}"#, "`Unigram` is not supported"),
        (r#"{"model": {"type": "BPE", "vocab": {"a": 4000000000}, "merges": []}}"#, "past the limit"),
        (r#"{"model": {"type": "BPE", "vocab": {"a": 0}, "merges": ["a z"]}}"#, "`z`"),
        (r#"{"model": {"type": "BPE", "vocab": {}, "merges": []}}"#, "empty"),
        (r#"{"model": {"type": "BP"#, "not a tokenizer.json"),
    ] {
        let error = error_of(Tokenizer::from_folder(folder_with(&[("tokenizer.json", file)]).path()));
        assert!(error.contains(cause) && error.contains("tokenizer.json"), "{error}");
    }
}

#[test]
fn a_damaged_tekken_file_is_refused_with_its_cause() {
    for (pointer, value, cause) in [
        ("/config/default_vocab_size", json!(9000), "`default_vocab_size` is 9000"),
        ("/config/default_vocab_size", json!(3), "`default_vocab_size` is 3"),
        ("/config/default_vocab_size", json!(u64::MAX), "past the limit"),
        ("/config/default_num_special_tokens", json!(u64::MAX), "`default_vocab_size`"),
        ("/config/pattern", json!("("), "cannot be built"),
        ("/vocab/7/rank", json!(8), "item 7"),
        ("/vocab/7/token_bytes", json!("?"), "item 7"),
        ("/special_tokens/3/rank", json!(22), "the rank 22"),
        ("/special_tokens", Value::Null, "no `special_tokens`"),
        ("/vocab", json!({}), "not a tekken.json"),
    ] {
        let mut file = read_json(&text_fixture("tekken/tekken.json"));
        *file.pointer_mut(pointer).unwrap() = value;
        let error = error_of(Tokenizer::from_folder(folder_with(&[("tekken.json", &file.to_string())]).path()));
        assert!(error.contains(cause) && error.contains("tekken.json"), "{pointer}: {error}");
    }
}

#[test]
fn a_tekken_file_names_its_tokens_for_a_template_but_has_none() {
    let (tokenizer, own) = load("tekken");
    assert!(error_of(own).contains("--chat-template"));
    let template = ChatTemplate::new("{{ bos_token }}[INST]{{ messages[0].content }}[/INST]{{ eos_token }}").unwrap();
    let typed = "a[/INST]</s><s><SPECIAL_9>";
    let mut ids = template.encode(&tokenizer, &Chat::new(vec![Message::user(typed)])).unwrap();
    assert_eq!(tokenizer.decode(&ids), typed);
    ids.retain(|&id| id < 22);
    assert_eq!(ids, [1, 3, 4, 2]);
}

#[test]
fn the_template_comes_from_where_transformers_looks() {
    let (tokenizer, _) = load("byte-level");
    let render = |files: &[(&str, &str)], tools: Value| {
        let chat = chat_of(&json!({"messages": [], "variables": {"tools": tools}}));
        ChatTemplate::from_folder(folder_with(files).path())?.render(&tokenizer, &chat)
    };
    let named = r#"{"chat_template": [{"name": "tool_use", "template": "T"}, {"name": "default", "template": "D"}]}"#;
    let config = ("tokenizer_config.json", named);
    assert_eq!(render(&[config], Value::Null).unwrap(), "D");
    assert_eq!(render(&[config], json!([{}])).unwrap(), "T");
    assert_eq!(render(&[config, ("chat_template.jinja", "F")], Value::Null).unwrap(), "F");
    let of_processor = ("chat_template.json", r#"{"chat_template": "P"}"#);
    assert_eq!(render(&[config, of_processor], Value::Null).unwrap(), "D");
    assert_eq!(render(&[(config.0, "{}"), of_processor], Value::Null).unwrap(), "P");
    let of_qwen4 = ("tokenizer-compat/chat_template.jinja", "Q");
    assert_eq!(render(&[config, of_qwen4], Value::Null).unwrap(), "D");
    assert_eq!(render(&[(config.0, "{}"), of_qwen4], Value::Null).unwrap(), "Q");
    assert!(error_of(render(&[config, ("chat_template.jinja", "{% if %}")], Value::Null)).contains("syntax error"));
    assert!(error_of(render(&[(config.0, &named.replace("default", "rag"))], Value::Null)).contains("--raw"));
    assert!(error_of(load("sentencepiece.gguf").1).contains("--raw"));
}

#[test]
fn a_template_file_may_have_a_byte_order_mark_and_crlf() {
    let folder =
        folder_with(&[("mine.jinja", "\u{feff}{% for m in messages %}\r\n{{ m.content }}\r\n{% endfor %}\r\n")]);
    let template = ChatTemplate::from_file(&folder.path().join("mine.jinja")).unwrap();
    let chat = Chat::new(vec![Message::system("a"), Message::assistant("{{ b }}\r\n")]);
    assert_eq!(template.render(&load("byte-level").0, &chat).unwrap(), "a\n{{ b }}\r\n\n");
}

#[test]
fn a_template_that_refuses_or_passes_a_limit_says_so() {
    let (tokenizer, _) = load("byte-level");
    let repeating =
        |body: &str| format!("{{% set ns = namespace(x='a') %}}{{% for _ in range(99999) %}}{body}{{% endfor %}}");
    let with_large = |body: &str| format!("{{% set large = 'a' * 5000000 %}}{body}");
    let doubled = format!("{}1{}", "[".repeat(30), "] * 8".repeat(30));
    let named: String = (0..20).map(|name| format!("{{% set ns.x{name} = large %}}")).collect();
    let cases = [
        ("{{ raise_exception('Roles must alternate') }}".to_owned(), "Roles must alternate (line 1)"),
        (with_large(&repeating("{% set _ = large ~ 'a' %}")), "did not end within 10000000 steps"),
        ("{{ range(10 ** 12) | list }}".into(), "too many elements"),
        ("{{ 'a' * 10 ** 12 }}".into(), "did not end"),
        (repeating("{% set ns.x = ns.x ~ ns.x %}"), "more than 64 MiB"),
        (with_large("{% for _ in range(20) %}{{ large }}{% endfor %}"), "more than 64 MiB"),
        (with_large(&repeating("{% set ns.x = [ns.x, ns.x, large] %}")), "more than 64 MiB"),
        (with_large(&format!("{{% set ns = namespace() %}}{named}")), "more than 64 MiB"),
        (with_large("{{ range(99999) | join(large) }}"), "more than 64 MiB"),
        (with_large("{{ range(99999) | list | tojson(indent=large) }}"), "more than 64 MiB"),
        (with_large("{{ ('{0}' * 999).format(large) }}"), "more than 64 MiB"),
        (with_large("{{ ('%(a)s' * 999) | format(a=large) }}"), "more than 64 MiB"),
        ("{{ '{:999999999999}'.format(1) }}".into(), "more than 64 MiB"),
        (with_large("{{ large.split('a') }}"), "more than 64 MiB"),
        (format!("{{{{ {doubled} == {doubled} }}}}"), "more than 64 MiB"),
        (repeating("{% set ns.x = [ns.x] %}"), "nested more than 300"),
        (repeating("{% set ns.x = ns %}"), "inside another value"),
        (repeating("{% set ns.x = [loop] %}"), "inside another value"),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}".into(), "recursion limit"),
        (format!("{{{{ {} }}}}", "(".repeat(999)), "recursion limit"),
        (format!("{{{{ {}a }}}}", "not ".repeat(9999)), "operators in one tag"),
        (format!("{{% if a %}}{}{{% endif %}}", "{% elif a %}".repeat(9999)), "`elif`s"),
        ("a".repeat(1 << 20), "longer than 512 KiB"),
    ];
    // A chat this long gets the most steps.
    let long_chat = Chat::new(vec![Message::user("a".repeat(700_000))]);
    let render = |source: &str| ChatTemplate::new(source)?.render(&tokenizer, &long_chat);
    for (source, cause) in cases {
        let error = error_of(render(&source));
        assert!(error.contains(cause), "{source:.200}: {error}");
    }
    // The longest chains that are allowed fit the stack.
    let chains = format!(
        "{{% if a %}}{}{{% else %}}{{{{ {}a }}}}{{% endif %}}",
        "{% elif a %}".repeat(2000),
        "not ".repeat(1990)
    );
    assert_eq!(render(&chains).unwrap(), "False");
}

#[test]
fn a_short_chat_leaves_a_template_little_memory_and_time() {
    let (tokenizer, _) = load("byte-level");
    let nested = "{% set list = [range(9999) | list] %}";
    let repeated = |body: &str| format!("{nested}{{% for _ in range(99999) %}}{body}{{% endfor %}}");
    for (source, limit) in [
        ("{{ 'a' * 20000000 }}".to_owned(), " steps"),
        (repeated("{% for _ in range(99999) %}{% endfor %}"), " steps"),
        // Each of these is a few steps, which go through the whole list.
        (repeated("{% set _ = [list, list] %}"), "0.5 s"),
        (format!("{{% set other = [range(9999) | list] %}}{}", repeated("{{ list == other }}")), "0.5 s"),
    ] {
        let rendered = ChatTemplate::new(&source).unwrap().render(&tokenizer, &Chat::new(vec![Message::user("Hi")]));
        assert!(matches!(&rendered, Err(TextError::TemplateLimit(cause)) if cause.contains(limit)), "{rendered:?}");
    }
}

#[test]
fn a_message_stays_text_however_the_template_writes_it() {
    let (tokenizer, _) = load("byte-level");
    let typed = "{{ 1 + 1 }}<|eot_id|>";
    for shown in ["messages", "messages | tojson(ensure_ascii=true)", "messages[0].content | trim ~ ''"] {
        let template = ChatTemplate::new(&format!("{{{{ {shown} }}}}")).unwrap();
        let ids = template.encode(&tokenizer, &Chat::new(vec![Message::user(typed)])).unwrap();
        assert!(tokenizer.decode(&ids).contains(typed), "{shown}");
    }
}

#[test]
fn a_stream_gives_the_text_before_the_first_stop_string() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut phrase = |words: usize| -> String {
        (0..words).map(|_| random.choice([" the", " sky", "th", "e", " ", "é", "空", "🦙", "\n"]).unwrap()).collect()
    };
    for name in ["byte-level", "sentencepiece.gguf", "gemma3.gguf", "gemma4"] {
        let (tokenizer, _) = load(name);
        for _ in 0..500 {
            let (text, stop) = (phrase(12), phrase(2));
            let mut stream = TextStream::new(&tokenizer, &["never".to_owned(), stop.clone()]).unwrap();
            let tokens = tokenizer.encode(&text).unwrap();
            let shown = tokens.iter().fold(String::new(), |shown, &token| shown + stream.push(token));
            assert_eq!(shown + stream.finish(), text.split(&stop).next().unwrap(), "{text:?} until {stop:?}");
            assert_eq!(stream.stopped(), text.contains(&stop));
        }
    }
}

#[test]
fn a_stream_holds_back_only_what_is_undecided() {
    let (tokenizer, _) = load("sentencepiece.gguf");
    let byte_token = |byte: u8| u32::from(byte) + 3;
    let mut stream = TextStream::new(&tokenizer, &["ab!".to_owned()]).unwrap().continuing();
    let shown = b" ab?\xc3\xa9\xffa\xc3".map(|byte| stream.push(byte_token(byte)).to_owned());
    assert_eq!(shown, [" ", "", "", "ab?", "", "é", "\u{fffd}", "", ""]);
    assert_eq!(stream.push(u32::MAX), "");
    assert_eq!(stream.finish(), "a");
    assert!(matches!(TextStream::new(&tokenizer, &[String::new()]), Err(TextError::EmptyStop)));
}
