//! The user's logins, as `docker login` leaves them.

use std::collections::HashMap;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;

use crate::admin::api::PullRequest;
use crate::image::Reference;
use crate::support::text;

/// What Docker calls its own registry in there.
const DOCKER_HUB: &str = "https://index.docker.io/v1/";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct File {
    auths: HashMap<String, Entry>,
    cred_helpers: HashMap<String, String>,
    creds_store: Option<String>,
}

/// The capitalised names are those of a helper's answer.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Entry {
    auth: String,
    #[serde(alias = "Username")]
    username: String,
    #[serde(alias = "Secret")]
    password: String,
    identitytoken: String,
}

pub fn request_for(reference: &Reference) -> Result<PullRequest> {
    let dir =
        std::env::var_os("DOCKER_CONFIG").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".docker")));
    let path = dir.map(|dir| dir.join("config.json")).filter(|path| path.exists());
    let file: File = path.as_deref().map(text::read_json).transpose()?.unwrap_or_default();
    let server = if reference.registry == "docker.io" { DOCKER_HUB } else { &reference.registry };
    let is_ours = |key: &String| [host_of(server), &reference.registry].contains(&host_of(key));
    let entry = match file
        .cred_helpers
        .iter()
        .find(|(key, _)| is_ours(key))
        .map(|(_, helper)| helper)
        .or(file.creds_store.as_ref())
    {
        Some(helper) => ask(helper, server).with_context(|| format!("ask docker-credential-{helper}"))?,
        None => file.auths.iter().find(|(key, _)| is_ours(key)).map(|(_, entry)| entry.clone()).unwrap_or_default(),
    };

    let Entry { auth, username, password, identitytoken } = entry;
    let (login, identity_token) = match username.as_str() {
        "<token>" => (String::new(), password),
        "" => (
            BASE64_STANDARD
                .decode(auth.trim())
                .ok()
                .and_then(|bytes| String::from_utf8(bytes).ok())
                .with_context(|| format!("the login for {server} is not base64"))?,
            identitytoken,
        ),
        _ => (format!("{username}:{password}"), identitytoken),
    };
    Ok(PullRequest { name: reference.to_string(), login, identity_token })
}

fn host_of(key: &str) -> &str {
    key.rsplit("://").next().and_then(|rest| rest.split('/').next()).unwrap_or(key)
}

fn ask(helper: &str, server: &str) -> Result<Entry> {
    let mut child = Command::new(format!("docker-credential-{helper}"))
        .arg("get")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    // One that does not read it says why.
    let _ = child.stdin.take().map(|mut stdin| stdin.write_all(server.as_bytes()));
    let output = child.wait_with_output()?;
    let said = String::from_utf8_lossy(&output.stdout);
    ensure!(output.status.success() || said.contains("credentials not found"), "{}", said.trim());
    Ok(if output.status.success() { serde_json::from_str(&said)? } else { Entry::default() })
}
