//! Tests llama2.c's checkpoints and its `tokenizer.bin`.

use std::fs;

use offload::Model;
use serde_json::json;

use crate::support::{
    checkpoints::assert_open_fails,
    command::{assert_refused, json_of, offload},
    fixtures::{Fixture, copy},
};

const NAME: &str = "llama2c.bin";
const FLAGS: &str = "--raw -n 4 --gpu off --temperature 0";
const VOCABULARY: usize = 101;

/// Three control tokens, and a token for each character from the space on.
fn tokenizer(spell: fn(char) -> String) -> Vec<u8> {
    let characters = (' '..).take(VOCABULARY - 3).map(spell);
    let pieces = ["<unk>", "\n<s>\n", "\n</s>\n"].map(String::from).into_iter().chain(characters);
    let entries = pieces.map(|piece| [&[0; 4], &(piece.len() as u32).to_le_bytes(), piece.as_bytes()].concat());
    6_u32.to_le_bytes().into_iter().chain(entries.flatten()).collect()
}

#[test]
fn a_checkpoint_takes_the_tokenizer_beside_it_or_the_one_given() {
    let folder = copy(NAME);
    let run = |text: &str| {
        let mut command = offload("run", folder.path().join(NAME), FLAGS);
        command.arg(text);
        command
    };
    assert_refused(&mut run("a"), 1, &["tokenizer.bin", "--tokenizer"]);

    let given = folder.path().join("tok101.bin");
    fs::write(&given, tokenizer(String::from)).unwrap();
    assert_eq!(json_of(run("").arg("--tokenizer").arg(&given))["prompt_token_ids"], json!([1]));
    fs::write(&given, &tokenizer(String::from)[..100]).unwrap();
    assert_refused(run("").arg("--tokenizer").arg(&given), 1, &["tok101.bin", "cut short"]);

    fs::write(folder.path().join("tokenizer.bin"), tokenizer(String::from)).unwrap();
    assert_eq!(json_of(&mut run("!#"))["prompt_token_ids"], json!([1, 3, 4, 6]));
}

#[test]
fn an_answer_to_an_empty_prompt_starts_without_a_space() {
    let folder = copy(NAME);
    // Every word of this vocabulary starts with one.
    fs::write(folder.path().join("tokenizer.bin"), tokenizer(|character| format!(" {character}"))).unwrap();
    for (prompt, starts_with_space) in [("", false), ("a", true)] {
        let answer = json_of(offload("run", folder.path().join(NAME), FLAGS).arg(prompt));
        assert_eq!(answer["text"].as_str().unwrap().starts_with(' '), starts_with_space, "{answer}");
    }
}

#[test]
fn the_header_must_account_for_the_whole_file() {
    let folder = copy(NAME);
    let path = folder.path().join(NAME);
    let (whole, head_weights) = (fs::read(&path).unwrap(), VOCABULARY * 32);
    let mut tied = whole.clone();
    tied[20..24].copy_from_slice(&(VOCABULARY as i32).to_le_bytes());
    for (bytes, cause) in [
        (&whole[..whole.len() - 4], "cut short"),
        (&tied, &format!("but the file has {}", whole.len())),
        (b"24ka\x02\0\0\0", "version 2 of llama2.c"),
    ] {
        fs::write(&path, bytes).unwrap();
        assert_open_fails(&path, &[cause]);
    }
    fs::write(&path, &tied[..whole.len() - 4 * head_weights]).unwrap();
    let [tied, untied] = [Model::open(&path).unwrap().network(), &Fixture::named(NAME).network()]
        .map(|network| network.program.parameters());
    assert_eq!(untied - tied, head_weights as u64);
}
