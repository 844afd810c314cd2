//! Chooses the proxy for a request. The environment variables are read as Go reads them, since they
//! were written for containerd.

use std::net::IpAddr;

use ipnet::IpNet;
use reqwest::Url;

use super::hosts::is_loopback;
use crate::support::go;

/// The proxy for each scheme, and the hosts that are reached without one.
pub struct Proxies {
    http: Option<Url>,
    https: Option<Url>,
    exceptions: Vec<Exception>,
}

/// An entry of `NO_PROXY`.
enum Exception {
    All,
    Network(IpNet),
    /// A name or an address. With no port, it matches every port.
    Host {
        pattern: String,
        port: Option<u16>,
    },
}

impl Proxies {
    /// Reads `HTTP_PROXY`, `HTTPS_PROXY`, `ALL_PROXY` and `NO_PROXY`, in upper or lower case.
    pub fn from_environment() -> Self {
        Self::from_variables(|name| std::env::var(name).ok())
    }

    fn from_variables(lookup: impl Fn(&str) -> Option<String>) -> Self {
        let no_proxy = read_variable(&lookup, "NO_PROXY").unwrap_or_default();
        Self {
            http: read_proxy(&lookup, "HTTP_PROXY"),
            https: read_proxy(&lookup, "HTTPS_PROXY"),
            exceptions: no_proxy.split(',').filter_map(Exception::parse).collect(),
        }
    }

    /// Returns the proxy for `url`, or `None` for a direct connection.
    pub fn for_url(&self, url: &Url) -> Option<&Url> {
        if is_loopback(url) || self.exceptions.iter().any(|entry| entry.covers(url)) {
            return None;
        }
        if url.scheme() == "https" {
            self.https.as_ref()
        } else {
            self.http.as_ref()
        }
    }
}

/// Returns the variable `name`, or else its lower-case form. An empty value does not count.
fn read_variable(lookup: &impl Fn(&str) -> Option<String>, name: &str) -> Option<String> {
    let values = [lookup(name), lookup(&name.to_lowercase())];
    values.into_iter().flatten().find(|value| !value.is_empty())
}

/// Returns the proxy in the variable `name`, or else the one in `ALL_PROXY`.
fn read_proxy(lookup: &impl Fn(&str) -> Option<String>, name: &str) -> Option<Url> {
    let value = read_variable(lookup, name).or_else(|| read_variable(lookup, "ALL_PROXY"))?;
    let url = parse_proxy(&value);
    if url.is_none() {
        go::warn_once(&format!("{name} is not a proxy's address, and is ignored"));
    }
    url
}

fn parse_proxy(text: &str) -> Option<Url> {
    let text = text.trim();
    let full = match text.split_once("://") {
        // Go leaves it to a SOCKS proxy to look names up.
        Some(("socks5", rest)) => format!("socks5h://{rest}"),
        Some(_) => text.to_owned(),
        None => format!("http://{text}"),
    };
    full.parse().ok()
}

impl Exception {
    fn parse(entry: &str) -> Option<Self> {
        let entry = entry.trim().to_lowercase();
        if entry == "*" {
            return Some(Self::All);
        }
        if let Ok(network) = entry.parse() {
            return Some(Self::Network(network));
        }

        let is_bare_address = to_address(&entry).is_some();
        let (host, port) = match entry.rsplit_once(':') {
            Some((host, "")) if !is_bare_address => (host, None),
            Some((host, port)) if !is_bare_address => (host, Some(port.parse().ok()?)),
            _ => (entry.as_str(), None),
        };

        // `*.corp` and `.corp` both mean the names below `corp`.
        let pattern = if host.starts_with("*.") {
            &host[1..]
        } else {
            host
        };
        if pattern.is_empty() {
            return None;
        }
        Some(Self::Host {
            pattern: pattern.into(),
            port,
        })
    }

    fn covers(&self, url: &Url) -> bool {
        let host = url.host_str().unwrap_or_default();
        match self {
            Self::All => true,
            Self::Network(network) => {
                to_address(host).is_some_and(|address| network.contains(&address))
            }
            Self::Host {
                port: Some(port), ..
            } if url.port_or_known_default() != Some(*port) => false,
            Self::Host { pattern, .. } => match to_address(host) {
                Some(address) => to_address(pattern) == Some(address),
                None if pattern.starts_with('.') => host.ends_with(pattern),
                None => host == pattern || host.ends_with(&format!(".{pattern}")),
            },
        }
    }
}

fn to_address(host: &str) -> Option<IpAddr> {
    let address: IpAddr = host
        .trim_start_matches('[')
        .trim_end_matches(']')
        .parse()
        .ok()?;
    Some(address.to_canonical())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn proxy_for(variables: &[(&str, &str)], url: &str) -> Option<String> {
        let lookup = |name: &str| {
            variables
                .iter()
                .find(|(key, _)| *key == name)
                .map(|(_, value)| value.to_string())
        };
        Proxies::from_variables(lookup)
            .for_url(&url.parse().unwrap())
            .map(Url::to_string)
    }

    #[test]
    fn no_proxy_has_names_ports_addresses_and_networks() {
        for (no_proxy, url, is_direct) in [
            ("*.corp.example", "https://reg.corp.example", true),
            ("*.corp.example", "https://corp.example", false),
            (".corp.example", "https://corp.example", false),
            ("a, CORP.example ,", "https://reg.corp.example", true),
            ("corp.example", "https://notcorp.example", false),
            ("reg.corp:5000", "https://reg.corp:5000", true),
            ("reg.corp:5000", "https://reg.corp", false),
            ("reg.corp:443", "https://reg.corp", true),
            ("10.1.2.3/8", "https://10.9.9.9", true),
            ("10.0.0.1:5000", "https://10.0.0.1:5001", false),
            ("0.1", "https://10.0.0.1", false),
            ("2001:db8::1", "https://[2001:db8:0::1]:5000", true),
            ("[2001:db8::1]:5000", "https://[2001:db8::1]:5000", true),
            ("a,*", "https://10.0.0.1", true),
            ("", "https://localhost:5000", true),
            (":443", "https://a.example", false),
        ] {
            let proxy = proxy_for(&[("HTTPS_PROXY", "p:1"), ("no_proxy", no_proxy)], url);
            assert_eq!(proxy.is_none(), is_direct, "{no_proxy} and {url}");
        }
    }

    #[test]
    fn each_scheme_has_its_variable_and_an_empty_one_does_not_count() {
        let variables = [
            ("HTTPS_PROXY", ""),
            ("https_proxy", "socks5://p:1"),
            ("HTTP_PROXY", "q:2"),
        ];
        assert_eq!(
            proxy_for(&variables, "https://a").as_deref(),
            Some("socks5h://p:1")
        );
        assert_eq!(
            proxy_for(&variables, "http://a").as_deref(),
            Some("http://q:2/")
        );
        assert_eq!(proxy_for(&variables[2..], "https://a"), None);
    }
}
