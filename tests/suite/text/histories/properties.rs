//! What holds for every conversation with every template: it is answered, none of its texts is lost, and its prompt
//! starts as the one before did, as far as the template allows.

use std::{env, fs};

use fastrand::Rng;
use offload::text::{Chat, Conversation, Dialect, Message, Said, Tool, Turn};
use serde_json::{Value, json};

use super::{TOKENIZER, call, conversation, dialect, note, prompt, result, said, system, templates, user};

const UNKNOWN_ID: &str = "elsewhere";

/// Makes up a conversation whose texts are all different.
struct Author {
    random: Rng,
    count: usize,
    turns: Vec<Turn>,
}

impl Author {
    fn text(&mut self) -> String {
        self.count += 1;
        format!("text{:05}", self.count)
    }

    fn text_or_none(&mut self, chance: f32) -> String {
        if self.random.f32() < chance { self.text() } else { String::new() }
    }

    fn add_turns(&mut self) {
        // The server gives an image as a note in the text, or as no text.
        let text = self.text_or_none(0.9);
        match self.random.u8(..12) {
            0 | 1 => self.turns.push(system(&text)),
            2..=5 => self.turns.push(user(&text)),
            6 | 7 => {
                let thinking = self.text_or_none(0.5);
                self.turns.push(Turn::Assistant(Said { thinking, text, calls: Vec::new() }));
            }
            8 => self.turns.push(result(UNKNOWN_ID, &text)),
            _ => self.add_calls(),
        }
    }

    /// Results come in any order, and now and then one is missing or has a system message after it.
    fn add_calls(&mut self) {
        let mut ids: Vec<String> = (0..self.random.usize(1..4)).map(|_| self.text().replace("text", "call")).collect();
        let calls = ids.iter().map(|id| call(id, &self.text())).collect();
        let (thinking, text) = (self.text_or_none(0.5), self.text_or_none(0.4));
        self.turns.push(Turn::Assistant(Said { thinking, text, calls }));
        self.random.shuffle(&mut ids);
        for id in ids {
            let (text, reminder) = (self.text_or_none(0.9), self.text_or_none(0.2));
            self.turns.extend((self.random.u8(..10) > 0).then(|| result(&id, &text)));
            self.turns.extend((!reminder.is_empty()).then(|| system(&reminder)));
        }
    }
}

fn history(seed: u64) -> Conversation {
    let mut author = Author { random: Rng::with_seed(seed), count: 0, turns: Vec::new() };
    if author.random.u8(..4) > 0 {
        author.turns = vec![system(&author.text()), user(&author.text())];
    }
    while author.turns.is_empty() || author.random.u8(..6) > 0 {
        author.add_turns();
    }
    let mut tool = note(&author.text());
    if author.random.u8(..6) == 0 {
        tool.parameters =
            json!({ "properties": { "text": { "anyOf": [{ "const": 1 }, true] } }, "required": ["other"] });
    }
    conversation(&author.turns, &Vec::from_iter((author.random.u8(..4) > 0).then_some(tool)))
}

/// Thinking is not among them, since templates leave it out on purpose.
fn texts(turn: &Turn) -> Vec<&str> {
    let calls = if let Turn::Assistant(said) = turn { &said.calls[..] } else { &[] };
    let arguments = calls.iter().filter_map(|call| call.arguments["text"].as_str());
    arguments.chain([turn.text()]).filter(|text| !text.is_empty()).collect()
}

fn is_answer(turn: &Turn) -> bool {
    matches!(turn, Turn::Assistant(said) if said.calls.is_empty())
}

fn common_start<'a>(one: &'a str, other: &str) -> &'a str {
    let length = one.bytes().zip(other.bytes()).take_while(|(ours, theirs)| ours == theirs).count();
    &one[..one.floor_char_boundary(length)]
}

/// What the template makes of the turns as OpenAI's protocol has them, without the later system messages. Two
/// kinds of turn can only be given to some templates as questions: a system message after an answer, and a lone result.
fn unfitted(
    dialect: &Dialect,
    turns: &[Turn],
    tools: &[Tool],
    [system_asks, result_asks]: [bool; 2],
) -> Option<String> {
    let message = |(index, turn): (usize, &Turn)| -> Option<Message> {
        let mut fields = json!({ "content": turn.text() });
        fields["role"] = match turn {
            Turn::System(_) if index > 0 && system_asks && is_answer(&turns[index - 1]) => "user".into(),
            Turn::System(_) if index > 0 => return None,
            Turn::System(_) => "system".into(),
            Turn::User(_) => "user".into(),
            Turn::Result { call_id, .. } if result_asks && call_id == UNKNOWN_ID => "user".into(),
            Turn::Result { call_id, .. } => {
                (fields["tool_call_id"], fields["name"]) = (call_id.as_str().into(), "note".into());
                "tool".into()
            }
            Turn::Assistant(Said { thinking, calls, .. }) => {
                let calls = calls.iter().map(|call| {
                    let function = json!({ "name": call.name, "arguments": call.arguments });
                    json!({ "id": call.id, "type": "function", "function": function })
                });
                let extras = [("reasoning_content", json!(thinking)), ("tool_calls", calls.collect())];
                for (key, value) in extras.into_iter().filter(|(_, value)| *value != "" && *value != json!([])) {
                    fields[key] = value;
                }
                "assistant".into()
            }
        };
        serde_json::from_value(fields).ok()
    };
    let mut chat = Chat::new(turns.iter().enumerate().filter_map(message).collect());
    let tools = tools.iter().map(|Tool { name, description, parameters }| {
        json!({ "type": "function", "function": { "name": name, "description": description, "parameters": parameters } })
    });
    chat.variables.extend((tools.len() > 0).then(|| ("tools".to_owned(), tools.collect::<Value>())));
    dialect.template().render(&TOKENIZER, &chat).ok()
}

/// When a template adds to a prompt without changing what was there.
#[derive(Clone, Copy, PartialEq)]
enum Appends {
    Always,
    /// For a turn with calls, and their results.
    Rounds,
    Never,
}

fn is_round(turns: &[Turn]) -> bool {
    turns.iter().all(|turn| match turn {
        Turn::System(_) => true,
        Turn::User(_) => false,
        Turn::Assistant(said) => !said.calls.is_empty(),
        Turn::Result { call_id, .. } => call_id != UNKNOWN_ID,
    })
}

/// Tries an orderly conversation.
fn appends(dialect: &Dialect, tools: &[Tool]) -> Appends {
    let thought = |text: &str, calls| Turn::Assistant(Said { thinking: "Hm.".into(), text: text.into(), calls });
    let turns = [
        system("text0"),
        user("text1"),
        thought("text2", vec![call("a", "text3")]),
        result("a", "text4"),
        thought("", vec![call("b", "text5")]),
        result("b", "text6"),
        thought("text7", Vec::new()),
        user("text8"),
        said("text9", &[]),
        user("end"),
    ];
    let prompt = |turns| prompt(dialect, &conversation(turns, tools)).unwrap_or_default();
    let keeps =
        |end: usize| common_start(&prompt(&turns[..end]), &prompt(&turns[..end + 2])).contains(turns[end - 1].text());
    match [2, 4, 6, 8].map(keeps) {
        [true, true, true, true] => Appends::Always,
        [true, true, ..] => Appends::Rounds,
        _ => Appends::Never,
    }
}

/// The texts of `earlier` that must stay where they were, once `later` has been made of it.
fn lasting<'a>(dialect: &Dialect, earlier: &'a [Turn], later: &Conversation) -> Vec<&'a str> {
    let kept = |asks| {
        let [before, after] = [earlier, &later.turns].map(|turns| unfitted(dialect, turns, &later.tools, asks));
        before.zip(after).map_or(String::new(), |(before, after)| common_start(&before, &after).to_owned())
    };
    let kept = [[false, false], [true, false], [true, true]].map(kept);
    let mut lasting = Vec::new();
    let mut waiting = Vec::new();
    for (index, turn) in earlier.iter().enumerate() {
        let texts = texts(turn);
        // With the model's next message it may make one turn, which the template does not know.
        let is_continued = is_answer(turn) && matches!(earlier.get(index + 1), Some(Turn::Assistant(_)));
        if is_continued {
            break;
        } else if index > 0 && matches!(turn, Turn::System(_)) {
            waiting.extend(texts);
        } else if !texts.iter().all(|text| kept.iter().all(|kept| kept.contains(text))) {
            break;
        } else if !texts.is_empty() {
            // A system message lasts if the next text does.
            lasting.extend(waiting.drain(..).chain(texts));
        }
    }
    lasting
}

/// Returns how many texts had to stay in place.
fn check(dialect: &Dialect, appends: Appends, whole: &Conversation) -> Result<usize, String> {
    let checked_prompt = |turns: &[Turn]| {
        let prompt = prompt(dialect, &conversation(turns, &whole.tools)).map_err(|error| error.to_string())?;
        let descriptions = whole.tools.iter().map(|tool| &*tool.description);
        match turns.iter().flat_map(texts).chain(descriptions).find(|text| !prompt.contains(text)) {
            Some(lost) => Err(format!("{lost} is lost after {} turns:\n{prompt}", turns.len())),
            None => Ok(prompt),
        }
    };
    // A client asks whenever it is the model's turn.
    let is_model = |index: usize| matches!(whole.turns[index], Turn::Assistant(_));
    let mut ends: Vec<usize> = (1..whole.turns.len()).filter(|&end| is_model(end) && !is_model(end - 1)).collect();
    ends.push(whole.turns.len());
    let prompts = ends.iter().map(|&end| checked_prompt(&whole.turns[..end])).collect::<Result<Vec<_>, _>>()?;
    let mut count = 0;
    for (ends, prompts) in ends.windows(2).zip(prompts.windows(2)) {
        let (earlier, later) = (&whole.turns[..ends[0]], conversation(&whole.turns[..ends[1]], &whole.tools));
        let keeps_all = appends == Appends::Always || (appends == Appends::Rounds && is_round(&later.turns[ends[0]..]));
        let lasting =
            if keeps_all { earlier.iter().flat_map(texts).collect() } else { lasting(dialect, earlier, &later) };
        let kept = common_start(&prompts[0], &prompts[1]);
        if let Some(moved) = lasting.iter().find(|text| !kept.contains(**text)) {
            return Err(format!("{moved} is not in the prefix after {ends:?} turns:\n{}", prompts.join("\n-----\n")));
        }
        count += lasting.len();
    }
    Ok(count)
}

/// The first failure among so many histories.
fn failure(name: &str, dialect: &Dialect, histories: u64) -> Option<String> {
    let appends = [&[][..], &[note("A")]].map(|tools| appends(dialect, tools));
    let mut lasting = 0;
    for (seed, whole) in (0..histories).map(|seed| (seed, history(seed))) {
        match check(dialect, appends[whole.tools.len()], &whole) {
            Ok(count) => lasting += count,
            Err(problem) => return Some(format!("{name}, seed {seed}: {problem}\n{:?}", whole.turns)),
        }
    }
    println!("{name}: {histories} histories, {lasting} texts kept in place");
    None
}

#[test]
fn every_history_is_answered_whole_and_keeps_its_prefix() {
    let failures = templates::ALL.iter().filter_map(|(name, source)| failure(name, &dialect(source), 60));
    let failures: Vec<String> = failures.collect();
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
}

#[test]
fn every_history_is_answered_by_the_built_in_templates() {
    for (name, template) in crate::text::built_in::templates() {
        assert_eq!(failure(&name, &Dialect::new(template, &TOKENIZER), 30), None);
    }
}

#[test]
#[ignore = "needs OFFLOAD_TEMPLATES, a folder of *.jinja files"]
fn every_history_is_answered_by_published_templates() {
    let folder = fs::read_dir(env::var_os("OFFLOAD_TEMPLATES").expect("OFFLOAD_TEMPLATES is not set")).unwrap();
    let histories = env::var("OFFLOAD_HISTORIES").map_or(100, |count| count.parse().unwrap());
    let mut paths: Vec<_> = folder.map(|entry| entry.unwrap().path()).collect();
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "jinja"));
    paths.sort();
    let (mut failures, mut count) = (Vec::new(), 0);
    for path in paths {
        let (name, dialect) =
            (path.file_stem().unwrap().to_string_lossy(), dialect(&fs::read_to_string(&path).unwrap()));
        if let Err(error) = prompt(&dialect, &conversation(&[user("Hi")], &[])) {
            println!("{name} is not for chats, since it refuses a plain question: {error}");
            continue;
        }
        count += 1;
        failures.extend(failure(&name, &dialect, histories));
    }
    assert!(count > 0 && failures.is_empty(), "{} of {count} fail:\n{}", failures.len(), failures.join("\n\n"));
}
