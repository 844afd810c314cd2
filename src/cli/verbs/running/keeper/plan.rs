//! What a keeper must know about a pod, beyond what the daemon does.

use std::collections::BTreeMap;
use std::str::FromStr;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use crate::admin::api::Pod;
use crate::cli::support::names;

/// The order in which a pod's apps start, and what follows their exits. It holds no secret.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Plan {
    pub apps: Vec<PlannedApp>,
    /// Whether the pod is removed once it has stopped.
    pub remove: bool,
    pub grace_seconds: u32,
    pub memory_volumes: Vec<MemoryVolume>,
    /// What cannot change about each of the pod's own volumes, as a text to compare.
    pub volume_shapes: BTreeMap<String, String>,
    /// Whether the apps have been told the pod's address.
    pub uses_address: bool,
    /// The digest of what the manifest says about the pod itself, which cannot change.
    pub pod_digest: String,
}

/// One app of a plan.
#[derive(Clone, Serialize, Deserialize)]
pub struct PlannedApp {
    pub name: String,
    pub role: Role,
    pub restart: Restart,
}

/// A volume that a reboot empties.
#[derive(Clone, Serialize, Deserialize)]
pub struct MemoryVolume {
    pub name: String,
    pub size: u64,
    pub group: Option<u32>,
    pub has_secrets: bool,
}

/// What the apps that follow an app wait for.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// They wait for its success.
    Init,
    /// They wait for its start, and it is stopped once they have finished.
    Sidecar,
    Main,
}

/// When an app that has exited is started again.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Restart {
    Never,
    /// After a failure, up to this many times.
    OnFailure(Option<u32>),
    Always,
}

impl Restart {
    /// Returns whether an exit with this code is followed by a start, after `restarts` of those.
    pub fn follows(self, exit_code: i32, restarts: u32) -> bool {
        match self {
            Self::Never => false,
            Self::OnFailure(limit) => exit_code != 0 && limit.is_none_or(|limit| restarts < limit),
            Self::Always => true,
        }
    }
}

impl FromStr for Restart {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        const HINT: &str = "write no, always, unless-stopped, on-failure or on-failure:3";

        if let Some(times) = text.strip_prefix("on-failure:") {
            return Ok(Self::OnFailure(Some(times.parse().ok().context(HINT)?)));
        }
        match text {
            "no" => Ok(Self::Never),
            "always" | "unless-stopped" => Ok(Self::Always),
            "on-failure" => Ok(Self::OnFailure(None)),
            _ => bail!(HINT),
        }
    }
}

impl Plan {
    /// Returns the role of an app. One that was added later is a main app.
    pub fn role_of(&self, name: &str) -> Role {
        let planned = self.apps.iter().find(|app| app.name == name);
        planned.map_or(Role::Main, |app| app.role)
    }

    /// Returns a finished pod's exit code, which is that of its first app that failed. Sidecars do
    /// not count.
    pub fn exit_code(&self, pod: &Pod) -> Option<i32> {
        let mut apps = names::current_apps(pod);
        apps.retain(|app| app.state == "exited" && self.role_of(&app.name) != Role::Sidecar);
        apps.sort_by_key(|app| {
            let position = self
                .apps
                .iter()
                .position(|planned| planned.name == app.name);
            (app.exit_code == 0, position.unwrap_or(usize::MAX))
        });
        apps.first().map(|app| app.exit_code)
    }
}
