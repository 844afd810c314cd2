//! Reads logins in the format of Docker's `config.json`.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::Credentials;
use crate::support::go;

/// A key that Docker has and nacelle ignores. It is listed so that only a misspelt key gets a
/// warning.
type Unused = Option<IgnoredAny>;

/// Docker's `config.json`.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct File {
    pub auths: BTreeMap<String, Entry>,
    pub cred_helpers: BTreeMap<String, String>,
    pub creds_store: String,
    _aliases: Unused,
    _cli_plugins_extra_dirs: Unused,
    _config_format: Unused,
    _current_context: Unused,
    _detach_keys: Unused,
    _experimental: Unused,
    _features: Unused,
    _http_headers: Unused,
    _images_format: Unused,
    _networks_format: Unused,
    _nodes_format: Unused,
    _plugins: Unused,
    _plugins_format: Unused,
    _proxies: Unused,
    _prune_filters: Unused,
    _ps_format: Unused,
    _secret_format: Unused,
    _service_inspect_format: Unused,
    _services_format: Unused,
    _stats_format: Unused,
    _tasks_format: Unused,
    _volumes_format: Unused,
}

/// A login that is kept in the file itself.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    auth: String,
    username: String,
    password: String,
    identitytoken: String,
    registrytoken: String,
    _email: Unused,
    _serveraddress: Unused,
}

impl Entry {
    /// Returns the entry's secrets, as those of the host `server`.
    pub fn credentials(&self, server: &str) -> Result<Credentials> {
        let mut login = None;
        if !self.auth.is_empty() {
            let decoded = Credentials::decode_login(&self.auth).with_context(|| {
                format!("the login for {server} is not user:password in base64")
            })?;
            login = Some(decoded);
        } else if !self.username.is_empty() {
            login = Some(format!("{}:{}", self.username, self.password));
        }

        let if_set = |token: &String| Some(token.clone()).filter(|token| !token.is_empty());
        Ok(Credentials {
            follows_server: false,
            server: server.into(),
            login,
            identity_token: if_set(&self.identitytoken),
            registry_token: if_set(&self.registrytoken),
            is_unreadable: false,
        })
    }
}

/// Reads the node's own logins, each for one host.
pub fn read_node_logins(path: &Path) -> Result<Vec<Credentials>> {
    let action = || format!("read {}", path.display());
    let content = std::fs::read(path).with_context(action)?;
    let file: File = go::Reader::new(path.display())
        .warn_of_unknown_keys()
        .first_json(&content)?;
    node_logins(&file).with_context(action)
}

fn node_logins(file: &File) -> Result<Vec<Credentials>> {
    ensure!(
        file.creds_store.is_empty() && file.cred_helpers.values().all(String::is_empty),
        "it has credsStore or credHelpers, but the daemon runs no credential helper; put each \
         login under auths"
    );

    let mut logins = Vec::new();
    for (server, entry) in &file.auths {
        let host_and_path = server.rsplit("://").next().unwrap_or_default();
        let (host, path) = host_and_path.split_once('/').unwrap_or((host_and_path, ""));
        // An empty name would stand for any image's registry.
        ensure!(!host.is_empty(), "auths has a login for no host");
        // Podman's files have such keys. To use the login for the whole host would widen it.
        ensure!(
            matches!(path.trim_matches('/'), "" | "v1" | "v2"),
            "auths has a login for {server}, but a login can only be for a whole host"
        );
        logins.push(entry.credentials(server)?);
    }
    logins.retain(|login| !login.is_empty());
    Ok(logins)
}
