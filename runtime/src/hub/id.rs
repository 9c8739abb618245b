//! Parses a model's id on the hub, from `org/name:TAG` or from a URL.

use std::fmt;
use std::str::FromStr;

use percent_encoding::percent_decode_str;

use super::HubError;

/// What may stand before an id, as other programs and a browser's address bar write it.
const PREFIXES: [&str; 4] = ["hf://", "hf.co/", "huggingface.co/", "www.huggingface.co/"];
/// Ollama's name for the default.
const DEFAULT_TAG: &str = "latest";

/// `org/name`, or `org/name:TAG` for one of a repository's GGUF files.
///
/// It is also parsed from `hf.co/org/name:TAG`, and from the address of a repository's page or of one of its files.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ModelId {
    pub(super) repository: String,
    pub(super) tag: Option<String>,
}

impl ModelId {
    /// What follows the hub's name in `text`, if it starts with that.
    pub(crate) fn within_address(text: &str) -> Option<&str> {
        let text = text.strip_prefix("https://").or(text.strip_prefix("http://")).unwrap_or(text);
        PREFIXES.iter().find_map(|prefix| text.strip_prefix(prefix))
    }

    fn plain(text: &str) -> Option<Self> {
        let (repository, tag) = text.split_once(':').map_or((text, None), |(repository, tag)| (repository, Some(tag)));
        let (owner, name) = repository.split_once('/')?;
        let is_valid = is_name(owner) && is_name(name) && tag != Some("");
        let tag = tag.filter(|&tag| tag != DEFAULT_TAG).map(str::to_owned);
        is_valid.then(|| Self { repository: repository.to_owned(), tag })
    }

    /// `page` reads `org/name/blob/main/PATH?QUERY#PLACE`, or less.
    fn from_page(page: &str, address: &str) -> Result<Self, HubError> {
        let page = page.split('#').next().unwrap_or(page);
        let (path, query) = page.split_once('?').unwrap_or((page, ""));
        let path = path.trim_end_matches('/');
        let (id, within) = match path.splitn(5, '/').collect::<Vec<_>>()[..] {
            ["datasets" | "spaces" | "collections", ..] => (None, None),
            [_, _, "tree" | "blob" | "resolve" | "raw" | "commit", revision, ..] if revision != "main" => {
                return Err(HubError::OtherRevision { address: address.to_owned(), revision: revision.to_owned() });
            }
            [owner, name, "tree", _, folder] => (Self::plain(&format!("{owner}/{name}")), Some(folder)),
            [owner, name, ref rest @ ..] if !name.contains(':') => {
                let file = rest.last().copied().filter(|file| file.ends_with(".gguf"));
                (Self::plain(&format!("{owner}/{name}")), file)
            }
            _ => (Self::plain(path), None),
        };
        let id = id.ok_or_else(|| HubError::BadId(address.to_owned()))?;
        // The panel that a click on a quantization opens.
        let shown = query.split('&').find_map(|pair| pair.strip_prefix("show_file_info="));
        let named = shown.filter(|file| file.ends_with(".gguf")).or(within);
        let tag = named.map(|name| percent_decode_str(name).decode_utf8_lossy().into_owned());
        Ok(Self { tag: tag.or(id.tag), ..id })
    }
}

impl FromStr for ModelId {
    type Err = HubError;

    fn from_str(text: &str) -> Result<Self, HubError> {
        match Self::within_address(text) {
            Some(page) => Self::from_page(page, text),
            None => Self::plain(text).ok_or_else(|| HubError::BadId(text.to_owned())),
        }
    }
}

/// The hub's rule for names, which also keeps them safe in paths and URLs.
fn is_name(name: &str) -> bool {
    (1..=96).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        && name.trim_matches(['-', '.']) == name
        && !name.contains("--")
        && !name.contains("..")
}

impl fmt::Display for ModelId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.repository)?;
        match &self.tag {
            Some(tag) => write!(f, ":{tag}"),
            None => Ok(()),
        }
    }
}
