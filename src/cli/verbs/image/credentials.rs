//! Finds the user's login for a registry, where `docker login` or `podman login` leaves it.

use std::collections::BTreeMap;
use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use protocol::error::OrAbsent;
use serde::Deserialize;

use crate::admin::api::PullRequest;
use crate::image::Reference;
use crate::image::docker_config::{Entry, File};
use crate::support::go;

/// The name under which Docker keeps the login for its own registry.
const DOCKER_HUB: &str = "https://index.docker.io/v1/";

/// What a credential helper prints.
#[derive(Deserialize)]
struct HelperAnswer {
    username: String,
    secret: String,
}

/// Returns a request for the image, with the user's login for its registry if there is one.
pub fn request_for(reference: &Reference) -> Result<PullRequest> {
    let anonymous = PullRequest {
        name: reference.to_string(),
        ..PullRequest::default()
    };
    for path in login_files() {
        let mut request = anonymous.clone();
        add_login(&mut request, &read_file(&path)?, reference)?;
        if request != anonymous {
            return Ok(request);
        }
    }
    Ok(anonymous)
}

/// Returns a request for the image, with the value of `--creds` as its login.
pub fn request_with(reference: &Reference, mut login: String) -> Result<PullRequest> {
    if !login.contains(':') {
        ensure!(
            !std::io::stdin().is_terminal(),
            "give the password after a colon, or through a pipe"
        );
        let password = std::io::read_to_string(std::io::stdin()).context("read the password")?;
        login = format!("{login}:{}", password.trim_end_matches(['\r', '\n']));
    }
    Ok(PullRequest {
        name: reference.to_string(),
        login,
        ..PullRequest::default()
    })
}

fn add_login(request: &mut PullRequest, file: &File, reference: &Reference) -> Result<()> {
    let server = if reference.registry == "docker.io" {
        DOCKER_HUB
    } else {
        &reference.registry
    };

    // An empty helper for one registry turns the general store off for it.
    let helper = look_up(&file.cred_helpers, server, reference).unwrap_or(&file.creds_store);
    if !helper.is_empty() {
        add_helper_login(request, helper, server)?;
    } else if let Some(entry) = look_up(&file.auths, server, reference) {
        add_file_login(request, entry, server)?;
    }
    Ok(())
}

fn add_helper_login(request: &mut PullRequest, helper: &str, server: &str) -> Result<()> {
    let answer =
        ask_helper(helper, server).with_context(|| format!("ask docker-credential-{helper}"))?;
    let Some(answer) = answer else {
        return Ok(());
    };

    if answer.username == "<token>" {
        request.identity_token = answer.secret;
    } else if !answer.username.is_empty() {
        request.login = format!("{}:{}", answer.username, answer.secret);
    }
    Ok(())
}

fn add_file_login(request: &mut PullRequest, entry: &Entry, server: &str) -> Result<()> {
    let credentials = entry.credentials(server)?;
    request.login = credentials.login.unwrap_or_default();
    request.identity_token = credentials.identity_token.unwrap_or_default();
    request.registry_token = credentials.registry_token.unwrap_or_default();
    Ok(())
}

fn docker_config_dir() -> Option<PathBuf> {
    match std::env::var_os("DOCKER_CONFIG") {
        Some(dir) if !dir.is_empty() => Some(dir.into()),
        _ => Some(std::env::home_dir()?.join(".docker")),
    }
}

/// Returns Podman's file, if the environment names one, and then Docker's.
fn login_files() -> Vec<PathBuf> {
    let podmans = std::env::var_os("REGISTRY_AUTH_FILE").map(PathBuf::from);
    let dockers = docker_config_dir().map(|dir| dir.join("config.json"));
    podmans.into_iter().chain(dockers).collect()
}

fn read_file(path: &Path) -> Result<File> {
    let content = std::fs::read(path)
        .or_absent()
        .with_context(|| format!("read {}", path.display()))?
        .unwrap_or_default();

    // Only the daemon has a log, so set one up here to show the reader's warnings.
    let log = tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .without_time()
        .with_target(false)
        .finish();
    tracing::subscriber::with_default(log, || {
        go::Reader::new(path.display())
            .warn_of_unknown_keys()
            .first_json(&content)
    })
}

/// Returns the entry for the image's repository or the nearest path above it, as Podman writes them.
/// Failing that, it is the one whose key is `server`, or else a URL of the same registry.
fn look_up<'a, T>(
    entries: &'a BTreeMap<String, T>,
    server: &str,
    reference: &Reference,
) -> Option<&'a T> {
    let mut scope = format!("{}/{}", reference.registry, reference.repository);
    while let Some(last_slash) = scope.rfind('/') {
        if let Some(entry) = entries.get(&scope) {
            return Some(entry);
        }
        scope.truncate(last_slash);
    }
    if let Some(entry) = entries.get(server) {
        return Some(entry);
    }

    let hosts = [host_of(server), &reference.registry];
    let (_, entry) = entries
        .iter()
        .find(|(key, _)| hosts.contains(&host_of(key)))?;
    Some(entry)
}

fn host_of(key: &str) -> &str {
    let without_scheme = key.rsplit("://").next().unwrap_or(key);
    without_scheme.split('/').next().unwrap_or(key)
}

/// Runs a credential helper. Returns `None` if it has no login for the server.
fn ask_helper(helper: &str, server: &str) -> Result<Option<HelperAnswer>> {
    let mut child = Command::new(format!("docker-credential-{helper}"))
        .arg("get")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    if let Some(mut stdin) = child.stdin.take() {
        // A failure is ignored. A helper that does not read its input says why in its output.
        let _ = stdin.write_all(server.as_bytes());
    }

    let output = child.wait_with_output()?;
    if output.status.success() {
        let answer = go::Reader::new("its answer").first_json(&output.stdout)?;
        return Ok(Some(answer));
    }

    let message = String::from_utf8_lossy(&output.stdout);
    ensure!(
        message.contains("credentials not found"),
        "{}",
        message.trim()
    );
    Ok(None)
}
