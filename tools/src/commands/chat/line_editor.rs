//! Reads the user's messages and slash commands from the terminal.

use anyhow::Result;
use rustyline::{DefaultEditor, error::ReadlineError};

/// Around a message of several lines.
const FENCE: &str = r#"""""#;

/// What the user has typed at the chat's prompt.
pub enum UserInput {
    Message(String),
    Command { name: String, argument: String },
}

/// The chat's prompt, with line editing and history.
pub struct LineEditor(DefaultEditor);

/// The command on a line that starts with a slash and a word, and so with neither a path nor a comment.
fn command(line: &str) -> Option<UserInput> {
    let (first_word, rest) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
    let name = first_word.strip_prefix('/').filter(|name| !name.contains(['/', '*', '.']))?;
    Some(UserInput::Command { name: name.to_owned(), argument: rest.trim().to_owned() })
}

impl LineEditor {
    pub fn new() -> Result<LineEditor> {
        Ok(LineEditor(DefaultEditor::new()?))
    }

    /// `None` after Ctrl-D.
    pub fn read(&mut self) -> Result<Option<UserInput>> {
        loop {
            let typed = match self.read_lines() {
                Ok(typed) => typed,
                Err(ReadlineError::Interrupted) => continue,
                Err(ReadlineError::Eof) => return Ok(None),
                Err(error) => return Err(error.into()),
            };
            self.0.add_history_entry(&typed)?;
            let fenced = typed.strip_prefix(FENCE).and_then(|rest| rest.trim_end().strip_suffix(FENCE));
            let text = fenced.map_or(&*typed, |text| text.trim_matches('\n'));
            if !text.trim().is_empty() {
                return Ok(Some(command(&typed).unwrap_or_else(|| UserInput::Message(text.to_owned()))));
            }
        }
    }

    fn read_lines(&mut self) -> Result<String, ReadlineError> {
        let mut typed = self.0.readline("> ")?;
        while typed.strip_prefix(FENCE).is_some_and(|rest| !rest.trim_end().ends_with(FENCE)) {
            typed.push('\n');
            typed += &self.0.readline(". ")?;
        }
        Ok(typed)
    }

    /// Enter alone means yes.
    pub fn confirm(&mut self, question: &str) -> Result<bool> {
        match self.0.readline(&format!("{question} [Y/n] ")) {
            Ok(reply) => Ok(matches!(&*reply.trim().to_lowercase(), "" | "y" | "yes")),
            Err(ReadlineError::Interrupted | ReadlineError::Eof) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }
}
