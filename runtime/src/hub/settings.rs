//! Reads the `HF_*` variables, with the precedence that `huggingface_hub` gives them.

use std::ffi::OsString;
use std::path::PathBuf;
use std::{env, fs, io};

use super::HubError;
use super::proxy::ProxySettings;

/// The hub's address, the cache's folder, the proxy and the token.
pub(super) struct HubSettings {
    /// Without a trailing slash.
    pub endpoint: String,
    pub cache: PathBuf,
    pub offline: bool,
    pub proxy: ProxySettings,
    token: Option<String>,
    token_file: Option<PathBuf>,
}

impl HubSettings {
    pub fn read(lookup: impl Fn(&str) -> Option<OsString>) -> Result<Self, HubError> {
        let variable = |name: &str| lookup(name).filter(|value| !value.is_empty());
        let text = |name: &str| variable(name).map(|value| value.to_string_lossy().trim().to_owned());
        let path = |name: &str| variable(name).map(PathBuf::from).map(expand_tilde);

        let home = path("HF_HOME").or_else(|| {
            Some(path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")))?.join("huggingface"))
        });
        let in_home = |name: &str| home.as_ref().map(|home| home.join(name));
        let cache = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).or_else(|| in_home("hub"));
        let endpoint = text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned());
        let offline = text("HF_HUB_OFFLINE").unwrap_or_default().to_ascii_uppercase();
        Ok(Self {
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            cache: cache.ok_or(HubError::BadSetting {
                variable: "HF_HOME",
                problem: "must be set, since this user has no home folder",
            })?,
            offline: matches!(offline.as_str(), "1" | "ON" | "YES" | "TRUE"),
            proxy: ProxySettings::read(text, &endpoint),
            token: text("HF_TOKEN"),
            token_file: path("HF_TOKEN_PATH").or_else(|| in_home("token")),
        })
    }

    /// The user's access token. Its file is read only now, since a cached model needs none.
    pub fn token(&self) -> Result<Option<String>, HubError> {
        let text = match (&self.token, &self.token_file) {
            (Some(token), _) => token.clone(),
            (None, Some(file)) => match fs::read_to_string(file) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
                text => text.map_err(HubError::at(file))?,
            },
            (None, None) => return Ok(None),
        };
        let token = text.trim_start_matches('\u{feff}').trim();
        if !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            let problem = "holds characters that no access token has";
            return Err(HubError::BadSetting { variable: "HF_TOKEN, or the token file,", problem });
        }
        Ok((!token.is_empty()).then(|| token.to_owned()))
    }
}

fn expand_tilde(path: PathBuf) -> PathBuf {
    match (path.strip_prefix("~"), env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path,
    }
}
