//! A model's name on the hub.

use std::fmt;
use std::str::FromStr;

use super::HubError;

/// `org/name`, or `org/name:TAG` for one of a repository's GGUF files.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ModelId {
    pub(super) repository: String,
    pub(super) tag: Option<String>,
}

impl FromStr for ModelId {
    type Err = HubError;

    fn from_str(text: &str) -> Result<Self, HubError> {
        let (repository, tag) = text.split_once(':').map_or((text, None), |(repository, tag)| (repository, Some(tag)));
        match repository.split_once('/') {
            Some((owner, name)) if is_name(owner) && is_name(name) && tag != Some("") => {
                Ok(Self { repository: repository.to_owned(), tag: tag.map(str::to_owned) })
            }
            _ => Err(HubError::BadId(text.to_owned())),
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
        self.tag.iter().try_for_each(|tag| write!(f, ":{tag}"))
    }
}
