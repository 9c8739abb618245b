//! Property tests of random conversations in every chat template: each renders, no text is lost, and each prompt keeps
//! the previous one's prefix as far as the template allows.

use std::{env, fs};

use fastrand::Rng;
use offload::text::{Chat, Conversation, Dialect, Message, Said, Tool, Turn};
use serde_json::{Value, json};

use super::{TOKENIZER, call, conversation, dialect, note, prompt, result, said, system, templates, user};

const UNKNOWN_ID: &str = "elsewhere";

/// Generates a random conversation whose texts are all different.
struct HistoryGenerator {
    random: Rng,
    count: usize,
    turns: Vec<Turn>,
}

impl HistoryGenerator {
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

fn random_history(seed: u64) -> Conversation {
    let mut generator = HistoryGenerator { random: Rng::with_seed(seed), count: 0, turns: Vec::new() };
    if generator.random.u8(..4) > 0 {
        generator.turns = vec![system(&generator.text()), user(&generator.text())];
    }
    while generator.turns.is_empty() || generator.random.u8(..6) > 0 {
        generator.add_turns();
    }
    let mut tool = note(&generator.text());
    if generator.random.u8(..6) == 0 {
        tool.parameters =
            json!({ "properties": { "text": { "anyOf": [{ "const": 1 }, true] } }, "required": ["other"] });
    }
    conversation(&generator.turns, &Vec::from_iter((generator.random.u8(..4) > 0).then_some(tool)))
}

/// The texts of a turn that must reach the prompt. Templates leave out thinking on purpose.
fn texts(turn: &Turn) -> Vec<&str> {
    let calls = if let Turn::Assistant(said) = turn { &said.calls[..] } else { &[] };
    let arguments = calls.iter().filter_map(|call| call.arguments["text"].as_str());
    arguments.chain([turn.text()]).filter(|text| !text.is_empty()).collect()
}

fn is_answer(turn: &Turn) -> bool {
    matches!(turn, Turn::Assistant(said) if said.calls.is_empty())
}

fn common_prefix<'a>(one: &'a str, other: &str) -> &'a str {
    let length = one.bytes().zip(other.bytes()).take_while(|(ours, theirs)| ours == theirs).count();
    &one[..one.floor_char_boundary(length)]
}

/// Renders the turns as OpenAI's protocol has them, without offload's adaptations and without later system messages.
/// Some templates take a system message after an answer, or a result without a call, only as a user's message; the two
/// flags choose that.
fn render_unadapted(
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

/// Which new turns a template appends to a prompt without changing the text before them.
#[derive(Clone, Copy, PartialEq)]
enum PrefixStability {
    Always,
    /// Only tool calls and their results.
    ToolRounds,
    Never,
}

fn is_tool_round(turns: &[Turn]) -> bool {
    turns.iter().all(|turn| match turn {
        Turn::System(_) => true,
        Turn::User(_) => false,
        Turn::Assistant(said) => !said.calls.is_empty(),
        Turn::Result { call_id, .. } => call_id != UNKNOWN_ID,
    })
}

/// Finds a template's stability by rendering a well-formed conversation turn by turn.
fn prefix_stability(dialect: &Dialect, tools: &[Tool]) -> PrefixStability {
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
        |end: usize| common_prefix(&prompt(&turns[..end]), &prompt(&turns[..end + 2])).contains(turns[end - 1].text());
    match [2, 4, 6, 8].map(keeps) {
        [true, true, true, true] => PrefixStability::Always,
        [true, true, ..] => PrefixStability::ToolRounds,
        _ => PrefixStability::Never,
    }
}

/// The texts of `earlier` that must stay in the prefix when the conversation grows into `later`.
fn stable_texts<'a>(dialect: &Dialect, earlier: &'a [Turn], later: &Conversation) -> Vec<&'a str> {
    let kept = |asks| {
        let [before, after] = [earlier, &later.turns].map(|turns| render_unadapted(dialect, turns, &later.tools, asks));
        before.zip(after).map_or(String::new(), |(before, after)| common_prefix(&before, &after).to_owned())
    };
    let kept = [[false, false], [true, false], [true, true]].map(kept);
    let mut stable_texts = Vec::new();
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
            stable_texts.extend(waiting.drain(..).chain(texts));
        }
    }
    stable_texts
}

/// Checks every prompt of one conversation. Returns how many texts had to stay in the prefix.
fn check(dialect: &Dialect, stability: PrefixStability, whole: &Conversation) -> Result<usize, String> {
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
        let keeps_all = stability == PrefixStability::Always
            || (stability == PrefixStability::ToolRounds && is_tool_round(&later.turns[ends[0]..]));
        let stable_texts =
            if keeps_all { earlier.iter().flat_map(texts).collect() } else { stable_texts(dialect, earlier, &later) };
        let kept = common_prefix(&prompts[0], &prompts[1]);
        if let Some(moved) = stable_texts.iter().find(|text| !kept.contains(**text)) {
            return Err(format!("{moved} is not in the prefix after {ends:?} turns:\n{}", prompts.join("\n-----\n")));
        }
        count += stable_texts.len();
    }
    Ok(count)
}

/// Checks this many random conversations, and describes the first that fails.
fn first_failure(name: &str, dialect: &Dialect, histories: u64) -> Option<String> {
    let stability = [&[][..], &[note("A")]].map(|tools| prefix_stability(dialect, tools));
    let mut stable_count = 0;
    for (seed, whole) in (0..histories).map(|seed| (seed, random_history(seed))) {
        match check(dialect, stability[whole.tools.len()], &whole) {
            Ok(count) => stable_count += count,
            Err(problem) => return Some(format!("{name}, seed {seed}: {problem}\n{:?}", whole.turns)),
        }
    }
    println!("{name}: {histories} histories, {stable_count} texts kept in place");
    None
}

#[test]
fn every_history_renders_whole_and_keeps_its_prefix() {
    let failures = templates::ALL.iter().filter_map(|(name, source)| first_failure(name, &dialect(source), 60));
    let failures: Vec<String> = failures.collect();
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
}

#[test]
fn every_history_is_rendered_by_the_built_in_templates() {
    for (name, template) in crate::text::built_in::templates() {
        assert_eq!(first_failure(&name, &Dialect::new(template, &TOKENIZER), 30), None);
    }
}

#[test]
#[ignore = "needs OFFLOAD_TEMPLATES, a folder of *.jinja files"]
fn every_history_is_rendered_by_published_templates() {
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
        failures.extend(first_failure(&name, &dialect, histories));
    }
    assert!(count > 0 && failures.is_empty(), "{} of {count} fail:\n{}", failures.len(), failures.join("\n\n"));
}
