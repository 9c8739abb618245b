//! An HTTP client for one repository on the hub.

use std::ops::Range;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::http::{Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::listing::{ListedFile, Listing, is_checksum};
use super::retry::{Backoff, Retries, asked_wait};
use super::settings::HubSettings;
use super::{HubError, ModelId};

/// Ranges of a file that are fetched at once.
pub(super) const CONNECTIONS: usize = 8;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// A mirror may fetch a whole file before it sends the first byte.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_REDIRECTS: usize = 10;
const MAX_PAGES: usize = 1000;
const ESCAPED_IN_PATHS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

/// The API's description of a branch.
#[derive(Deserialize)]
struct Revision {
    sha: String,
}

/// A file or a folder in the API's listing of a commit.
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

/// The Git LFS details of a listed file.
#[derive(Deserialize)]
struct LargeFile {
    oid: String,
}

/// A successful response.
pub(super) struct HubResponse {
    pub response: Response<Body>,
    /// Where it came from, if redirects led to another server.
    pub elsewhere: Option<String>,
}

/// Lists a repository and requests its files, with the user's token and proxy.
pub(super) struct HubClient {
    agent: Agent,
    endpoint: String,
    origin: String,
    token: Option<String>,
    is_token_refused: AtomicBool,
    id: ModelId,
    pub backoff: Backoff,
}

impl HubClient {
    pub fn new(settings: &HubSettings, id: &ModelId, backoff: Backoff) -> Result<Self, HubError> {
        let origin = origin_of(&settings.endpoint)
            .ok_or(HubError::BadSetting { variable: "HF_ENDPOINT", problem: "must start with https:// or http://" })?;
        let config = Agent::config_builder()
            .tls_config(tls())
            .proxy(settings.proxy.proxy()?)
            .https_only(origin.starts_with("https:"))
            .user_agent(concat!("offload/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            // `follow` takes the redirects, since ureq would hand the token to another port of the same host.
            .max_redirects(0)
            .max_idle_connections_per_host(CONNECTIONS)
            .timeout_resolve(Some(CONNECT_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(SILENCE_TIMEOUT))
            .build();
        Ok(Self {
            agent: config.new_agent(),
            endpoint: settings.endpoint.clone(),
            origin,
            token: settings.token()?,
            is_token_refused: AtomicBool::new(false),
            id: id.clone(),
            backoff,
        })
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

    fn entry(&self, item: TreeItem) -> Result<(String, ListedFile), HubError> {
        let entry = ListedFile {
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

    pub fn address_of(&self, commit: &str, file: &str) -> String {
        let path = utf8_percent_encode(file, ESCAPED_IN_PATHS);
        format!("{}/{}/resolve/{commit}/{path}", self.endpoint, self.id.repository)
    }

    /// An answer of the API, and the address of its next page.
    fn get_json<T: DeserializeOwned>(&self, url: String) -> Result<(T, Option<String>), HubError> {
        let (what, mut retries) = (&self.id.repository, Retries::new(&self.backoff));
        let mut response = loop {
            match self.get(&url, None, what) {
                Ok(answer) => break answer.response,
                // The hub does not tell a private repository from one that does not exist.
                Err(HubError::Status { status: 401 | 404, .. }) => {
                    return Err(HubError::NotFound { repository: what.clone(), endpoint: self.endpoint.clone() });
                }
                // Someone without a network should hear so at once.
                Err(error @ HubError::Unreachable { .. }) => return Err(error),
                Err(error) => retries.wait_after(error)?,
            }
        };
        let next = header(&response, "link").and_then(next_page).map(|next| resolve(&url, next));
        let bytes = response.body_mut().read_to_vec().map_err(|error| self.unreachable(error))?;
        Ok((serde_json::from_slice(&bytes).map_err(|error| HubError::bad_answer(what, error))?, next))
    }

    /// Asks for `url`, or a range of it. Errors call it `what`.
    pub fn get(&self, url: &str, range: Option<&Range<u64>>, what: &str) -> Result<HubResponse, HubError> {
        let token = self.token.as_deref().filter(|_| self.is_hub(url) && !self.is_token_refused.load(Relaxed));
        let mut answer = self.follow(url, range, token, what)?;
        // An expired token is refused even where none is needed.
        if token.is_some() && answer.response.status() == 401 && answer.elsewhere.is_none() {
            self.give_up_token();
            answer = self.follow(url, range, None, what)?;
        }
        let (status, what) = (answer.response.status().as_u16(), what.to_owned());
        if answer.response.status().is_success() {
            return Ok(answer);
        }
        if header(&answer.response, "x-error-code") == Some("GatedRepo") {
            return Err(self.gated());
        }
        match asked_wait(&answer.response) {
            Some(wait) => Err(HubError::Busy { status, what, wait }),
            None => Err(HubError::Status { status, what }),
        }
    }

    /// Follows redirects, and returns the last response. The token goes to no server but the hub.
    fn follow(
        &self,
        url: &str,
        range: Option<&Range<u64>>,
        mut token: Option<&str>,
        what: &str,
    ) -> Result<HubResponse, HubError> {
        let mut url = url.to_owned();
        for _ in 0..=MAX_REDIRECTS {
            let is_to_hub = self.is_hub(&url);
            token = token.filter(|_| is_to_hub);
            let mut request = self.agent.get(&url).header("accept-encoding", "identity");
            if let Some(token) = token {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if let Some(range) = range {
                request = request.header("range", format!("bytes={}-{}", range.start, range.end - 1));
            }
            let response = request.call().map_err(|error| self.unreachable(error))?;
            match header(&response, "location") {
                Some(location) if response.status().is_redirection() => url = resolve(&url, location),
                _ => return Ok(HubResponse { response, elsewhere: (!is_to_hub).then_some(url) }),
            }
        }
        Err(HubError::bad_answer(what, "it redirects without end"))
    }

    fn is_hub(&self, url: &str) -> bool {
        origin_of(url).as_ref() == Some(&self.origin)
    }

    fn give_up_token(&self) {
        // One command makes several clients.
        static WARNED: Once = Once::new();
        self.is_token_refused.store(true, Relaxed);
        WARNED.call_once(|| {
            log::warn!("the hub refused your access token, so it is left out; renew HF_TOKEN, or run `hf auth login`");
        });
    }

    fn gated(&self) -> HubError {
        HubError::Gated { repository: self.id.repository.clone(), endpoint: self.endpoint.to_owned() }
    }

    pub fn unreachable(&self, cause: impl ToString) -> HubError {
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

pub(super) fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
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
        Some(origin) if reference.starts_with("//") => {
            let (scheme, _) = origin.split_once(':').expect("an origin has a scheme");
            format!("{scheme}:{reference}")
        }
        Some(origin) if reference.starts_with('/') => origin + reference,
        _ => reference.to_owned(),
    }
}

fn next_page(links: &str) -> Option<&str> {
    let mut links = links.split('<').filter_map(|link| link.split_once('>'));
    links.find(|(_, parameters)| parameters.contains(r#"rel="next""#)).map(|(url, _)| url)
}
