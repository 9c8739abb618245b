//! The hub's HTTP interface, for one repository.

use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::http::{Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::listing::{Entry, Listing, is_checksum};
use super::settings::Settings;
use super::{HubError, ModelId};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// A mirror may fetch a whole file before it sends the first byte.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_REDIRECTS: usize = 10;
const MAX_PAGES: usize = 1000;
const ESCAPED_IN_PATHS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

#[derive(Deserialize)]
struct Revision {
    sha: String,
}

#[derive(Deserialize)]
struct TreeItem {
    r#type: String,
    path: String,
    #[serde(default)]
    oid: String,
    #[serde(default)]
    size: u64,
    lfs: Option<LargeFile>,
    #[serde(rename = "xetHash")]
    xet_hash: Option<String>,
}

#[derive(Deserialize)]
struct LargeFile {
    oid: String,
}

pub(super) struct Client<'a> {
    agent: Agent,
    endpoint: &'a str,
    origin: String,
    token: Option<String>,
    id: &'a ModelId,
}

impl<'a> Client<'a> {
    pub fn new(settings: &'a Settings, id: &'a ModelId) -> Result<Self, HubError> {
        let origin = origin_of(&settings.endpoint)
            .ok_or(HubError::BadSetting { variable: "HF_ENDPOINT", problem: "must start with https:// or http://" })?;
        let config = Agent::config_builder()
            .tls_config(tls())
            .https_only(origin.starts_with("https:"))
            .user_agent(concat!("offload/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            // `get` follows redirects, since ureq would hand the token to another port of the same host.
            .max_redirects(0)
            .timeout_resolve(Some(CONNECT_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(SILENCE_TIMEOUT))
            .build();
        Ok(Self { agent: config.new_agent(), endpoint: &settings.endpoint, origin, token: settings.token()?, id })
    }

    /// The files at the head of the main branch.
    pub fn list(&self) -> Result<Listing, HubError> {
        let repository = &self.id.repository;
        let api = format!("{}/api/models/{repository}", self.endpoint);
        let (Revision { sha: commit }, _) = self.get_json(format!("{api}/revision/main"))?;
        if !is_checksum(&commit) {
            return Err(HubError::bad_answer(repository, "its commit is not a checksum"));
        }
        let mut files = Vec::new();
        let mut url = format!("{api}/tree/{commit}?recursive=true&expand=false");
        for _ in 0..MAX_PAGES {
            let (items, next): (Vec<TreeItem>, _) = self.get_json(url)?;
            for item in items.into_iter().filter(|item| item.r#type == "file") {
                files.push(self.entry(item)?);
            }
            match next {
                Some(next) => url = next,
                None => return Ok(Listing::new(commit, files)),
            }
        }
        Err(HubError::bad_answer(repository, "its list of files does not end"))
    }

    fn entry(&self, item: TreeItem) -> Result<(String, Entry), HubError> {
        let entry = Entry {
            size: item.size,
            blob_id: item.oid,
            lfs_size: item.lfs.is_some().then_some(item.size),
            lfs_sha256: item.lfs.map(|lfs| lfs.oid),
            xet_hash: item.xet_hash,
        };
        match entry.checksum() {
            checksum if is_checksum(checksum) => Ok((item.path, entry)),
            // The hub masks the checksums of files that the caller may not read.
            checksum if checksum.starts_with('*') => Err(self.gated()),
            _ => Err(HubError::bad_answer(&item.path, "it has no checksum")),
        }
    }

    /// A file's content from `offset`, or from the start if the server cannot resume. Also returns which it is.
    pub fn open(&self, commit: &str, file: &str, offset: u64) -> Result<(Body, u64), HubError> {
        let path = utf8_percent_encode(file, ESCAPED_IN_PATHS);
        let url = format!("{}/{}/resolve/{commit}/{path}", self.endpoint, self.id.repository);
        let response = self.get(url, offset, file)?;
        let start = match header(&response, "content-range") {
            _ if response.status() != 206 => 0,
            Some(range) if range.starts_with(&format!("bytes {offset}-")) => offset,
            _ => return Err(HubError::bad_answer(file, "it is not the range that was asked for")),
        };
        Ok((response.into_body(), start))
    }

    /// An answer of the API, and the address of its next page.
    fn get_json<T: DeserializeOwned>(&self, url: String) -> Result<(T, Option<String>), HubError> {
        let what = &self.id.repository;
        let mut response = self.get(url.clone(), 0, what).map_err(|error| match error {
            // The hub does not tell a private repository from one that does not exist.
            HubError::Status { status: 401 | 404, .. } => {
                HubError::NotFound { repository: what.clone(), endpoint: self.endpoint.to_owned() }
            }
            error => error,
        })?;
        let next = header(&response, "link").and_then(next_page).map(|next| resolve(&url, next));
        let bytes = response.body_mut().read_to_vec().map_err(|error| self.unreachable(error))?;
        Ok((serde_json::from_slice(&bytes).map_err(|error| HubError::bad_answer(what, error))?, next))
    }

    fn get(&self, mut url: String, offset: u64, what: &str) -> Result<Response<Body>, HubError> {
        let mut token = self.token.as_ref();
        for _ in 0..=MAX_REDIRECTS {
            token = token.filter(|_| origin_of(&url).as_ref() == Some(&self.origin));
            let mut request = self.agent.get(&url).header("accept-encoding", "identity");
            if let Some(token) = token {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if offset > 0 {
                request = request.header("range", format!("bytes={offset}-"));
            }
            let response = request.call().map_err(|error| self.unreachable(error))?;
            let status = response.status();
            match header(&response, "location") {
                _ if status.is_success() => return Ok(response),
                Some(location) if status.is_redirection() => url = resolve(&url, location),
                _ if header(&response, "x-error-code") == Some("GatedRepo") => return Err(self.gated()),
                _ => return Err(HubError::Status { status: status.as_u16(), what: what.to_owned() }),
            }
        }
        Err(HubError::bad_answer(what, "it redirects without end"))
    }

    fn gated(&self) -> HubError {
        HubError::Gated { repository: self.id.repository.clone(), endpoint: self.endpoint.to_owned() }
    }

    fn unreachable(&self, cause: ureq::Error) -> HubError {
        HubError::Unreachable { id: self.id.to_string(), endpoint: self.endpoint.to_owned(), cause: cause.to_string() }
    }
}

#[cfg(any(windows, target_os = "macos"))]
fn tls() -> TlsConfig {
    TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).provider(ureq::tls::TlsProvider::NativeTls).build()
}

#[cfg(not(any(windows, target_os = "macos")))]
#[allow(deprecated, reason = "ring lacks only post-quantum key exchange, and is far lighter to build than aws-lc")]
fn tls() -> TlsConfig {
    let ring = rustls::crypto::ring::default_provider().into();
    TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).unversioned_rustls_crypto_provider(ring).build()
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// Scheme, host and port.
fn origin_of(url: &str) -> Option<String> {
    let uri: Uri = url.parse().ok()?;
    let scheme = uri.scheme_str().filter(|scheme| matches!(*scheme, "http" | "https"))?;
    Some(format!("{scheme}://{}", uri.authority()?))
}

/// The address that `reference` means in an answer from `base`. The hub's own are relative to its root.
fn resolve(base: &str, reference: &str) -> String {
    match origin_of(base) {
        Some(origin) if reference.starts_with("//") => origin.split_inclusive(':').take(1).chain([reference]).collect(),
        Some(origin) if reference.starts_with('/') => origin + reference,
        _ => reference.to_owned(),
    }
}

fn next_page(links: &str) -> Option<&str> {
    let mut links = links.split('<').filter_map(|link| link.split_once('>'));
    links.find(|(_, parameters)| parameters.contains(r#"rel="next""#)).map(|(url, _)| url)
}
