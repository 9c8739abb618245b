//! Rearranges a conversation's turns into an order that the chat template accepts, without losing any text.
//!
//! A turn changes only its neighbours. So a conversation that grows keeps its prefix, and with that its cache.

use std::collections::{HashMap, HashSet, VecDeque};

use super::{Said, ToolCall, Turn, capabilities::Capabilities, conversation::add_paragraph};
use crate::text::reply::{CallIds, CallSyntax};

// What stands in for a turn that the template demands and the conversation lacks.
const NO_QUESTION: &str = "Continue.";
const NO_ANSWER: &str = "OK.";
const NO_RESULT: &str = "(no result)";

/// Rearranges `turns` for a template. `tools` describes the tools in the system message, where the template cannot.
pub(super) fn fit(turns: &[Turn], tools: &str, can: &Capabilities, syntax: &CallSyntax) -> Vec<Turn> {
    let (mut system, mut rest) = (String::new(), turns);
    while let [Turn::System(text), later @ ..] = rest {
        add_paragraph(&mut system, text);
        rest = later;
    }
    add_paragraph(&mut system, tools);

    let mut turns = ToolCallRewriter { can, syntax, turns: Vec::new(), call_count: 0, ids: HashSet::new() }
        .write(merge_calls(rest));
    if !can.later_system {
        turns = join_system_messages(turns);
    }
    if !can.any_start && !rest.first().is_some_and(|first| matches!(first, Turn::User(_))) {
        turns.insert(0, Turn::User(NO_QUESTION.into()));
    }
    if !can.any_order {
        turns = alternate(turns);
    }
    if !system.is_empty() {
        place_system(&mut turns, system, can);
    }
    turns
}

/// Some protocols give a turn's text and each of its calls as turns of their own.
fn merge_calls(turns: &[Turn]) -> VecDeque<Turn> {
    let mut merged = VecDeque::new();
    for turn in turns.iter().cloned() {
        match (merged.back_mut(), turn) {
            (Some(Turn::Assistant(last)), Turn::Assistant(said)) if last.calls.len() + said.calls.len() > 0 => {
                last.append(said);
            }
            (_, turn) => merged.push_back(turn),
        }
    }
    merged
}

fn is_answer(turn: &Turn) -> bool {
    matches!(turn, Turn::Assistant(said) if said.calls.is_empty())
}

/// Takes the results of `calls` from the start of `rest`, in the order of the calls, which some templates go by.
fn take_results(calls: &[ToolCall], rest: &mut VecDeque<Turn>) -> Vec<String> {
    let mut waiting: HashMap<&str, VecDeque<usize>> = HashMap::new();
    for (index, call) in calls.iter().enumerate() {
        waiting.entry(&call.id).or_default().push_back(index);
    }
    let (mut results, mut others) = (vec![None; calls.len()], Vec::new());
    while let Some(turn) = rest.pop_front_if(|turn| matches!(turn, Turn::Result { .. } | Turn::System(_))) {
        match turn {
            Turn::Result { call_id, text } => match waiting.get_mut(&*call_id).and_then(VecDeque::pop_front) {
                Some(index) => results[index] = Some(text),
                None => others.push(Turn::Result { call_id, text }),
            },
            system => others.push(system),
        }
    }
    // Some clients send results without ids.
    let mut unanswered = results.iter_mut().filter(|result| result.is_none());
    let mut left = Vec::new();
    for turn in others {
        if let Turn::Result { text, .. } = &turn
            && let Some(result) = unanswered.next()
        {
            *result = Some(text.clone());
        } else {
            left.push(turn);
        }
    }
    for turn in left.into_iter().rev() {
        rest.push_front(turn);
    }
    results.into_iter().map(|result| result.unwrap_or_else(|| NO_RESULT.into())).collect()
}

/// Rewrites tool calls and their results into a form that the template can render.
struct ToolCallRewriter<'a> {
    can: &'a Capabilities,
    syntax: &'a CallSyntax,
    turns: Vec<Turn>,
    call_count: usize,
    ids: HashSet<String>,
}

impl ToolCallRewriter<'_> {
    fn write(mut self, mut rest: VecDeque<Turn>) -> Vec<Turn> {
        let mut answers_left = rest.iter().filter(|turn| is_answer(turn)).count();
        while let Some(turn) = rest.pop_front() {
            answers_left -= usize::from(is_answer(&turn));
            match turn {
                Turn::Assistant(said) if !said.calls.is_empty() => {
                    let results = take_results(&said.calls, &mut rest);
                    self.round(said, results, answers_left > 0);
                }
                Turn::Result { call_id, text } => {
                    let call_id = self.id(call_id, "unknown");
                    self.result(call_id, text, self.can.lone_results);
                }
                turn => self.turns.push(turn),
            }
        }
        self.turns
    }

    /// The id that the template wants for the next call.
    fn id(&mut self, given: String, name: &str) -> String {
        let count = self.call_count;
        self.call_count += 1;
        // Some clients use an id again, and some templates show only one result for each.
        let is_new = self.ids.insert(given.clone());
        match self.syntax.ids {
            CallIds::Any if is_new => given,
            CallIds::Any | CallIds::NineCharacters => format!("call{count:05}"),
            CallIds::Counted => format!("functions.{name}:{count}"),
        }
    }

    /// A turn with calls, and a result for each. It is past if an answer comes later.
    fn round(&mut self, mut said: Said, mut results: Vec<String>, is_past: bool) {
        let keeps_text = if is_past { self.can.text_with_past_calls } else { self.can.text_with_calls };
        if self.can.calls && !keeps_text && !said.text.is_empty() {
            let text = std::mem::take(&mut said.text);
            if self.can.any_order {
                self.turns.push(Turn::Assistant(Said { text, ..Said::default() }));
            } else {
                // A message of its own would need an invented one by the user before the next.
                results[0] = format!("(You said before this call: {text})\n\n{}", results[0]);
            }
        }
        // A template with channels has one place for whatever comes before a call.
        if self.syntax.channels.is_some() && !said.thinking.is_empty() {
            add_paragraph(&mut said.thinking, &std::mem::take(&mut said.text));
        }
        let mut calls = std::mem::take(&mut said.calls);
        for call in &mut calls {
            call.id = self.id(std::mem::take(&mut call.id), &call.name);
        }
        let per_message = if self.can.several_calls { calls.len() } else { 1 };
        let mut results = results.into_iter();
        for calls in calls.chunks(per_message) {
            let mut said = std::mem::take(&mut said);
            if self.can.calls {
                said.calls = calls.to_vec();
            } else {
                add_paragraph(&mut said.text, &self.syntax.write(calls));
            }
            self.turns.push(Turn::Assistant(said));
            for (call, text) in calls.iter().zip(&mut results) {
                self.result(call.id.clone(), text, self.can.results);
            }
        }
    }

    fn result(&mut self, call_id: String, text: String, is_shown: bool) {
        self.turns.push(if is_shown {
            Turn::Result { call_id, text }
        } else {
            Turn::User(format!("<tool_response>\n{text}\n</tool_response>"))
        });
    }
}

/// Adds each system message to the user's message or the result before it, or else to the user's message after it.
fn join_system_messages(turns: Vec<Turn>) -> Vec<Turn> {
    let mut joined = Vec::new();
    let mut awaits_user = false;
    for turn in turns {
        match (joined.last_mut(), turn) {
            (Some(Turn::User(last) | Turn::Result { text: last, .. }), Turn::System(text)) => {
                add_paragraph(last, &text)
            }
            (_, Turn::System(text)) => {
                joined.push(Turn::User(text));
                awaits_user = true;
            }
            (Some(Turn::User(last)), Turn::User(text)) if awaits_user => {
                add_paragraph(last, &text);
                awaits_user = false;
            }
            (_, turn) => {
                joined.push(turn);
                awaits_user = false;
            }
        }
    }
    joined
}

/// Makes questions and answers take turns. Calls and results count as neither.
fn alternate(turns: Vec<Turn>) -> Vec<Turn> {
    let mut alternating = Vec::new();
    let mut is_asked = false;
    for turn in turns {
        match (alternating.last_mut(), turn) {
            (Some(Turn::User(last)), Turn::User(text)) => add_paragraph(last, &text),
            (Some(Turn::Assistant(last)), Turn::Assistant(said)) if said.calls.is_empty() => last.append(said),
            (_, turn @ Turn::User(_)) => {
                if is_asked {
                    alternating.push(Turn::Assistant(Said::default()));
                }
                alternating.push(turn);
                is_asked = true;
            }
            (_, turn) if is_answer(&turn) => {
                if !is_asked {
                    alternating.push(Turn::User(NO_QUESTION.into()));
                }
                alternating.push(turn);
                is_asked = false;
            }
            (_, turn) => alternating.push(turn),
        }
    }
    for turn in &mut alternating {
        if let Turn::Assistant(said) = turn
            && said.calls.is_empty()
            && said.text.is_empty()
        {
            said.text = NO_ANSWER.into();
        }
    }
    alternating
}

/// Puts the instructions first, or else before a message by the user.
fn place_system(turns: &mut Vec<Turn>, mut system: String, can: &Capabilities) {
    let is_user = |turn: &Turn| matches!(turn, Turn::User(_));
    let host = if !can.system {
        turns.iter().position(is_user)
    } else if !can.system_without_question && !turns.last().is_some_and(is_user) {
        // Such a template had them there while that message was the last.
        turns.iter().rposition(is_user)
    } else {
        return turns.insert(0, Turn::System(system));
    };
    match host.map(|index| &mut turns[index]) {
        Some(Turn::User(text)) => {
            add_paragraph(&mut system, text);
            *text = system;
        }
        _ => turns.insert(0, Turn::User(system)),
    }
}
