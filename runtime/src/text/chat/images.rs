//! The markers that stand for images in a conversation's texts, and pass through the chat template.

use serde_json::{Value, json};

use super::Chat;

/// Two of the code points that Unicode reserves for a program's own use. A marker is a digest in hex between them.
const OPEN: char = '\u{fdd1}';
const CLOSE: char = '\u{fdd2}';
const MARKER_BYTES: usize = OPEN.len_utf8() + 64 + CLOSE.len_utf8();

pub(crate) fn image_marker(digest: &[u8; 32]) -> String {
    format!("{OPEN}{}{CLOSE}", hex::encode(digest))
}

/// The text before the first marker, the marker, and the text after it.
pub(crate) fn split_at_marker(text: &str) -> Option<[&str; 3]> {
    let marker_at = |start: usize| text.get(start..start + MARKER_BYTES).filter(|marker| marker.ends_with(CLOSE));
    let (start, marker) = text.match_indices(OPEN).find_map(|(start, _)| Some((start, marker_at(start)?)))?;
    Some([&text[..start], marker, &text[start + MARKER_BYTES..]])
}

/// Whether a template has a case for a part that is an image.
pub(super) fn knows_images(source: &str) -> bool {
    source.contains("'image'") || source.contains("\"image\"")
}

/// Gives messages their content as a list of parts, as templates expect where there are images: all of them if
/// `is_needed`, and otherwise the user's that have a marker. Each marker stays, as a text after its image.
pub(super) fn list_parts(chat: &mut Chat, is_needed: bool) {
    let text_part = |text: &str| json!({ "type": "text", "text": text });
    for message in &mut chat.messages {
        let (mut parts, mut rest) = (Vec::new(), &*message.content);
        while let Some([before, marker, after]) = split_at_marker(rest) {
            if !before.is_empty() {
                parts.push(text_part(before));
            }
            parts.extend([json!({ "type": "image" }), text_part(marker)]);
            rest = after;
        }
        if is_needed || message.role == "user" && !parts.is_empty() {
            if !rest.is_empty() || parts.is_empty() {
                parts.push(text_part(rest));
            }
            message.fields.insert("content".into(), Value::Array(parts));
        }
    }
}
