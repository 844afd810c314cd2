//! The user's logins, as `docker login` leaves them.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use protocol::error::OrAbsent;
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::admin::api::PullRequest;
use crate::image::{Credentials, Reference};
use crate::support::go;

/// What Docker calls its own registry in there.
const DOCKER_HUB: &str = "https://index.docker.io/v1/";

/// A key that Docker has and we have no use for. It is listed so that only a misspelt key gets a warning.
type Unused = Option<IgnoredAny>;

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct File {
    auths: BTreeMap<String, Entry>,
    cred_helpers: BTreeMap<String, String>,
    creds_store: String,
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

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    auth: String,
    username: String,
    password: String,
    identitytoken: String,
    registrytoken: String,
    _email: Unused,
    _serveraddress: Unused,
}

#[derive(Deserialize)]
struct HelperAnswer {
    username: String,
    secret: String,
}

/// A request for the image, with the user's login for its registry if there is one.
pub fn request_for(reference: &Reference) -> Result<PullRequest> {
    let file = read_file()?;
    let server = if reference.registry == "docker.io" {
        DOCKER_HUB
    } else {
        &reference.registry
    };
    let mut request = PullRequest {
        name: reference.to_string(),
        ..PullRequest::default()
    };

    // An empty helper for one registry turns the general store off for it.
    let helper = look_up(&file.cred_helpers, server, reference).unwrap_or(&file.creds_store);
    if !helper.is_empty() {
        match ask(helper, server).with_context(|| format!("ask docker-credential-{helper}"))? {
            Some(answer) if answer.username == "<token>" => request.identity_token = answer.secret,
            Some(answer) if !answer.username.is_empty() => {
                request.login = format!("{}:{}", answer.username, answer.secret);
            }
            _ => {}
        }
    } else if let Some(entry) = look_up(&file.auths, server, reference) {
        if !entry.auth.is_empty() {
            let login = Credentials::decode_login(&entry.auth);
            request.login = login.with_context(|| {
                format!("the login for {server} is not user:password in base64")
            })?;
        } else if !entry.username.is_empty() {
            request.login = format!("{}:{}", entry.username, entry.password);
        }
        request.identity_token.clone_from(&entry.identitytoken);
        request.registry_token.clone_from(&entry.registrytoken);
    }
    Ok(request)
}

fn read_file() -> Result<File> {
    let chosen = std::env::var_os("DOCKER_CONFIG")
        .filter(|dir| !dir.is_empty())
        .map(PathBuf::from);
    let Some(dir) = chosen.or_else(|| Some(std::env::home_dir()?.join(".docker"))) else {
        return Ok(File::default());
    };
    let path = dir.join("config.json");
    let content = std::fs::read(&path)
        .or_absent()
        .with_context(|| format!("read {}", path.display()))?;
    // Outside the daemon, nothing else shows the reader's warnings.
    let warnings = tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .without_time()
        .with_target(false)
        .finish();
    tracing::subscriber::with_default(warnings, || {
        go::Reader::new(path.display())
            .warn_of_unknown_keys()
            .first_json(&content.unwrap_or_default())
    })
}

/// The entry with exactly that key, or else one whose key is a URL of the same registry.
fn look_up<'a, T>(
    entries: &'a BTreeMap<String, T>,
    server: &str,
    reference: &Reference,
) -> Option<&'a T> {
    let hosts = [host_of(server), &reference.registry];
    let similar = entries
        .iter()
        .find(|(key, _)| hosts.contains(&host_of(key)));
    entries.get(server).or(similar.map(|(_, entry)| entry))
}

fn host_of(key: &str) -> &str {
    key.rsplit("://")
        .next()
        .and_then(|rest| rest.split('/').next())
        .unwrap_or(key)
}

/// `None` if the helper has no login for that server.
fn ask(helper: &str, server: &str) -> Result<Option<HelperAnswer>> {
    let mut child = Command::new(format!("docker-credential-{helper}"))
        .arg("get")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    // One that does not read it says why.
    let _ = child
        .stdin
        .take()
        .map(|mut stdin| stdin.write_all(server.as_bytes()));
    let output = child.wait_with_output()?;
    if output.status.success() {
        return go::Reader::new("its answer")
            .first_json(&output.stdout)
            .map(Some);
    }
    let said = String::from_utf8_lossy(&output.stdout);
    ensure!(said.contains("credentials not found"), "{}", said.trim());
    Ok(None)
}
