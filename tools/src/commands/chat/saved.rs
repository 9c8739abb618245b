//! The files of the chat's `/save` and `/load`, with messages as in OpenAI's chat protocol.

use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use offload::{
    Error, Image, stored,
    text::{Conversation, Said, Turn},
};
use serde::{Deserialize, Serialize};

const KIND: &str = "chat";
const VERSION: u64 = 1;

/// The file's JSON.
#[derive(Serialize, Deserialize)]
struct SavedChat {
    messages: Vec<SavedMessage>,
    /// In base64, the files of the images whose markers are in the messages.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    images: Vec<String>,
}

/// One message in the file.
#[derive(Serialize, Deserialize)]
#[serde(tag = "role", rename_all = "lowercase", deny_unknown_fields)]
enum SavedMessage {
    System {
        content: String,
    },
    User {
        content: String,
    },
    Assistant {
        content: String,
        #[serde(default, skip_serializing_if = "String::is_empty")]
        reasoning_content: String,
    },
}

/// It replaces only another saved chat.
pub fn write(path: &Path, Conversation { turns, images, .. }: &Conversation) -> Result<(), Error> {
    let shown = images.iter().filter(|image| turns.iter().any(|turn| turn.text().contains(&image.marker())));
    let images = shown.map(|image| BASE64_STANDARD.encode(image.bytes())).collect();
    let messages = turns.iter().cloned().map(|turn| match turn {
        Turn::System(content) => SavedMessage::System { content },
        Turn::User(content) => SavedMessage::User { content },
        Turn::Assistant(said) => SavedMessage::Assistant { content: said.text, reasoning_content: said.thinking },
        Turn::Result { .. } => unreachable!("a chat has no tools"),
    });
    stored::write(stored::draft(path, KIND)?, KIND, VERSION, &SavedChat { messages: messages.collect(), images })
}

/// Puts the saved turns in place of those of `conversation`, unless the file is at fault.
pub fn read(path: &Path, conversation: &mut Conversation) -> Result<(), Error> {
    let SavedChat { messages, images } = stored::read_up_to(path, KIND, VERSION)?;
    for (index, encoded) in images.iter().enumerate() {
        let damaged =
            |_| Error::Stored { path: path.to_owned(), problem: format!("image {} is not base64", index + 1) };
        let bytes = BASE64_STANDARD.decode(encoded).map_err(damaged)?;
        conversation.attach(Image::new(&format!("image {} of {}", index + 1, path.display()), bytes)?);
    }
    let turns = messages.into_iter().map(|message| match message {
        SavedMessage::System { content } => Turn::System(content),
        SavedMessage::User { content } => Turn::User(content),
        SavedMessage::Assistant { content, reasoning_content } => {
            Turn::Assistant(Said { thinking: reasoning_content, text: content, calls: Vec::new() })
        }
    });
    conversation.turns = turns.collect();
    Ok(())
}
