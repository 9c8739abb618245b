//! Reads the proxy variables. A proxy that is set is used or is an error, and is never bypassed.

use ureq::Proxy;

use super::HubError;

/// The variables in the order in which they count. As in curl and Python, a scheme's own comes before `ALL_PROXY`.
const FOR_HTTPS: [&str; 6] = ["https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY", "http_proxy", "HTTP_PROXY"];
const FOR_HTTP: [&str; 6] = ["http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY", "https_proxy", "HTTPS_PROXY"];

/// The values of `HTTPS_PROXY` or its like, and of `NO_PROXY`.
pub(super) struct ProxySettings {
    /// A variable and its value.
    address: Option<(&'static str, String)>,
    exempt_hosts: String,
}

impl ProxySettings {
    pub fn read(variable: impl Fn(&str) -> Option<String>, endpoint: &str) -> Self {
        let names = if endpoint.starts_with("http:") { FOR_HTTP } else { FOR_HTTPS };
        Self {
            address: names.into_iter().find_map(|name| Some((name, variable(name)?))),
            exempt_hosts: variable("no_proxy").or_else(|| variable("NO_PROXY")).unwrap_or_default(),
        }
    }

    /// The address is parsed only now, since a cached model needs no proxy.
    pub fn proxy(&self) -> Result<Option<Proxy>, HubError> {
        let Some((variable, address)) = &self.address else { return Ok(None) };
        // The value is not quoted, since it may hold a password.
        let problem = "is not a proxy's address, such as http://host:3128 or socks5h://host:1080";
        let proxy = Proxy::new(address).and_then(|proxy| self.with_exemptions(&proxy));
        proxy.map(Some).map_err(|_| HubError::BadSetting { variable, problem })
    }

    fn with_exemptions(&self, proxy: &Proxy) -> Result<Proxy, ureq::Error> {
        let mut builder = Proxy::builder(proxy.protocol()).host(proxy.host()).port(proxy.port());
        if let Some(username) = proxy.username() {
            builder = builder.username(username);
        }
        if let Some(password) = proxy.password() {
            builder = builder.password(password);
        }
        for host in self.exempt_hosts.split(',').map(str::trim).filter(|host| !host.is_empty()) {
            // As in curl, a name covers the hosts under it too.
            builder = builder.no_proxy(host).no_proxy(&format!(".{host}"));
        }
        builder.build()
    }
}
