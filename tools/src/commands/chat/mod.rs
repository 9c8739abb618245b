//! The interactive chat of `offload run`, with its slash commands.

mod line_editor;
mod saved;

use std::{env, mem, path::PathBuf};

use anyhow::{Result, bail, ensure};
use offload::{
    Error, Generation, Generator, Image, Prompt, Request,
    internals::checkpoint::read_text,
    text::{Conversation, Said, TextError, Turn},
};

use self::line_editor::{LineEditor, UserInput};
use crate::{input, output, show_answer, signals};

const GREETING: &str = "Ctrl-C stops an answer, and Ctrl-D leaves. /help lists the commands.";
const HELP: &str = r#""""         Begins and ends a message of several lines
/file FILE  Adds a text file to the next message
/image FILE Adds an image to the next message
/retry      Answers the last message again
/undo       Takes back the last message and its answer
/clear      Starts anew
/save FILE  Saves the conversation
/load FILE  Goes on with a saved conversation
/report     Shows the last answer's timings
/exit       Leaves"#;
/// A context counts as full unless it has one part in this many for the answer.
const LEAST_ROOM: usize = 16;
/// Dropping turns frees one part in this many, so that the rest need not be read again at every turn.
const ROOM_AFTER_DROPPING: usize = 4;

/// The state of a chat in the terminal.
struct ChatSession<'a> {
    generator: &'a mut Generator,
    line_editor: LineEditor,
    opening: &'a Conversation,
    conversation: Conversation,
    request: Request,
    /// The files and images that go before the next message.
    attached: String,
    last: Option<(Prompt, Generation)>,
}

/// `attached` goes before the first message. With `reports`, every answer is followed by its timings.
pub fn converse(
    generator: &mut Generator,
    opening: &Conversation,
    attached: String,
    request: &Request,
    reports: bool,
) -> Result<()> {
    generator.prompter().dialect()?;
    let (line_editor, conversation, request) = (LineEditor::new()?, opening.clone(), request.clone());
    let mut chat = ChatSession { generator, line_editor, opening, conversation, request, attached, last: None };
    output::tell(GREETING);
    while let Some(typed) = chat.line_editor.read()? {
        let question = match typed {
            UserInput::Command { name, argument } if name == "exit" && argument.is_empty() => break,
            UserInput::Command { name, argument } => chat.run_command(&name, &argument),
            UserInput::Message(text) => Ok(Some(chat.with_message(&text))),
        };
        let fitted = match question {
            Ok(Some(question)) => chat.fit(question),
            Ok(None) => continue,
            Err(error) => Err(error),
        };
        match fitted {
            Ok((question, prompt)) => chat.answer(question, prompt, reports)?,
            Err(error) => output::tell(format_args!("error: {error}")),
        }
    }
    Ok(())
}

/// A path as it is typed at a prompt, or dropped onto a terminal.
fn path_of(argument: &str) -> Result<PathBuf> {
    ensure!(!argument.is_empty(), "name a file after the command");
    let unquoted = ['"', '\''].into_iter().find_map(|quote| argument.strip_prefix(quote)?.strip_suffix(quote));
    let path = match unquoted {
        Some(path) => path.to_owned(),
        None if cfg!(windows) => argument.to_owned(),
        None => argument.replace("\\ ", " "),
    };
    let in_home = path.strip_prefix("~/").zip(env::home_dir()).map(|(rest, home)| home.join(rest));
    Ok(in_home.unwrap_or_else(|| path.into()))
}

/// Where each of the user's messages is among the turns.
fn message_indices(conversation: &Conversation) -> Vec<usize> {
    let turns = conversation.turns.iter().enumerate();
    turns.filter(|(_, turn)| matches!(turn, Turn::User(_))).map(|(index, _)| index).collect()
}

impl ChatSession<'_> {
    /// Returns a conversation if the command asks for an answer to it.
    fn run_command(&mut self, name: &str, argument: &str) -> Result<Option<Conversation>> {
        let last_message = message_indices(&self.conversation).pop();
        match (name, last_message) {
            ("file", _) => self.attach(argument)?,
            ("image", _) => self.attach_image(argument)?,
            ("save", _) => {
                saved::write(&path_of(argument)?, &self.conversation)?;
                output::tell(format_args!("saved {} turns", self.conversation.turns.len()));
            }
            ("load", _) => {
                saved::read(&path_of(argument)?, &mut self.conversation)?;
                output::tell(format_args!("loaded {} turns", self.conversation.turns.len()));
            }
            _ if !argument.is_empty() => bail!(not_a_command(&format!("{name} {argument}"))),
            ("retry" | "undo", None) => bail!("there has been no message yet"),
            ("retry", Some(message)) => {
                // The same seed would give the same answer.
                self.request.sampling.seed = self.request.sampling.seed.map(|seed| seed.wrapping_add(1));
                let turns = self.conversation.turns[..=message].to_vec();
                return Ok(Some(Conversation { turns, ..self.conversation.clone() }));
            }
            ("undo", Some(message)) => {
                self.conversation.turns.truncate(message);
                output::tell("took back the last message and its answer");
            }
            ("clear", _) => {
                self.conversation.clone_from(self.opening);
                self.attached.clear();
            }
            ("report", _) => match &self.last {
                Some((prompt, answer)) => show_answer::tell_timing(prompt, answer, true),
                None => bail!("there has been no answer yet"),
            },
            ("help" | "?", _) => output::tell(HELP),
            _ => bail!(not_a_command(name)),
        }
        Ok(None)
    }

    fn attach(&mut self, argument: &str) -> Result<()> {
        let path = path_of(argument)?;
        let text = input::with_plain_line_ends(&read_text(&path)?);
        let name = path.file_name().unwrap_or_default().display();
        self.attached += &format!("{name}:\n{}\n\n", text.trim_end());
        output::tell(format_args!("{name} will go with the next message"));
        Ok(())
    }

    fn attach_image(&mut self, argument: &str) -> Result<()> {
        let (mut alone, image) = (Conversation::default(), Image::open(&path_of(argument)?)?);
        // Any fault shows now, before a message has been typed for it.
        let marker = alone.attach(image.clone());
        alone.turns.push(Turn::User(marker));
        self.generator.prompter().conversation(&alone)?;
        output::tell(format_args!("{} will go with the next message", image.name()));
        self.attached += &self.conversation.attach(image);
        Ok(())
    }

    fn with_message(&mut self, text: &str) -> Conversation {
        let mut question = self.conversation.clone();
        question.turns.push(Turn::User(mem::take(&mut self.attached) + &input::with_plain_line_ends(text)));
        question
    }

    /// The conversation and its prompt. Where it fills the context, the user may have its oldest turns dropped.
    fn fit(&mut self, whole: Conversation) -> Result<(Conversation, Prompt)> {
        let context = self.generator.engine().plan().limits().context;
        let prompter = self.generator.prompter();
        let leaves = |prompt: &Prompt, part: usize| prompt.token_ids.len() + context / part <= context;
        let prompt = prompter.conversation(&whole);
        let is_full = match &prompt {
            Ok(prompt) => !leaves(prompt, LEAST_ROOM),
            Err(error) => matches!(error, Error::PromptTooLong { .. } | Error::Text(TextError::TooLong(_))),
        };
        if !is_full {
            return with_hint(whole, prompt);
        }
        let starts = message_indices(&whole);
        let mut shortened = None;
        for dropped in 1..starts.len() {
            let mut rest = whole.clone();
            rest.turns.drain(starts[0]..starts[dropped]);
            shortened = prompter.conversation(&rest).ok().map(|prompt| (dropped, rest, prompt));
            if shortened.as_ref().is_some_and(|(.., prompt)| leaves(prompt, ROOM_AFTER_DROPPING)) {
                break;
            }
        }
        if let Some((dropped, rest, prompt)) = shortened {
            let offer = format!("The context is full. Drop the oldest {dropped} of {} messages?", starts.len());
            if self.line_editor.confirm(&offer)? {
                return Ok((rest, prompt));
            }
        }
        with_hint(whole, prompt)
    }

    /// The conversation stays as it was if nothing is said.
    fn answer(&mut self, mut question: Conversation, prompt: Prompt, reports: bool) -> Result<()> {
        // While a line is being edited, Ctrl-C is a key and no signal.
        signals::stop_answers(usize::MAX);
        let answer = show_answer::stream(self.generator, &prompt, &self.request)?;
        show_answer::remark_if_full(self.generator, &prompt, &answer);
        if reports {
            show_answer::tell_timing(&prompt, &answer, true);
        }
        if !answer.parts.is_empty() {
            let said = Said { thinking: answer.thinking(), text: answer.text.clone(), calls: Vec::new() };
            question.turns.push(Turn::Assistant(said));
            self.conversation = question;
        }
        self.last = Some((prompt, answer));
        Ok(())
    }
}

fn with_hint(conversation: Conversation, prompt: Result<Prompt, Error>) -> Result<(Conversation, Prompt)> {
    match prompt {
        Ok(prompt) => Ok((conversation, prompt)),
        Err(error) => bail!("{error}\nhint: that message was left out; /clear starts anew"),
    }
}

fn not_a_command(typed: &str) -> String {
    format!("`/{typed}` is not a command. To send it to the model, start the line with a space.\n{GREETING}")
}
