//! What a migration would write, and what it would leave behind.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use anyhow::Result;
use serde::Serialize;
use toml::{Table, Value};

use super::source::{Setting, Source};
use crate::bundle::Ulimit;

/// The outcome of a translation.
#[derive(Serialize)]
pub struct Plan {
    /// The other runtime's files.
    pub sources: Vec<PathBuf>,
    /// nacelle's configuration file, and the settings to add to it.
    pub config_file: PathBuf,
    pub settings: Table,
    /// The `hosts.toml` files to create, with their text.
    pub registry_files: BTreeMap<PathBuf, String>,
    /// What does not carry over, with the gravest first.
    pub remarks: Vec<Remark>,
    /// Where containerd listens. This is `None` if the settings are CRI-O's.
    #[serde(skip)]
    pub containerd_socket: Option<PathBuf>,
}

/// A setting that does not carry over, or not in full.
#[derive(PartialEq, Serialize)]
pub struct Remark {
    /// The key, as its file spells it. The value is left out, since it may be a secret.
    pub setting: String,
    pub effect: Effect,
    pub explanation: String,
}

/// What it means that a setting does not carry over.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Debug, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Effect {
    /// Pods get more access under nacelle.
    LessStrict,
    /// Something works differently under nacelle, or not at all.
    Lost,
    /// Pods will not notice.
    Unneeded,
}

impl Plan {
    pub(super) fn new(config_file: PathBuf) -> Self {
        Self {
            sources: Vec::new(),
            config_file,
            settings: Table::new(),
            registry_files: BTreeMap::new(),
            remarks: Vec::new(),
            containerd_socket: None,
        }
    }

    pub(super) fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.settings.insert(key.into(), value.into());
    }

    pub(super) fn remark(&mut self, setting: String, effect: Effect, explanation: &str) {
        let remark = Remark {
            setting,
            effect,
            explanation: explanation.into(),
        };
        if !self.remarks.contains(&remark) {
            self.remarks.push(remark);
        }
    }

    /// Carries over a setting whose value, of the type `T`, means the same in nacelle.
    pub(super) fn copy<T>(&mut self, source: &mut Source, from: &str, to: &str) -> Result<()>
    where
        T: Into<Value> + serde::de::DeserializeOwned,
    {
        if let Some(value) = source.take_value::<T>(from)? {
            self.set(to, value);
        }
        Ok(())
    }

    /// Sets the log level from one of logrus's, which both other runtimes use.
    pub(super) fn set_log_level(&mut self, setting: &Setting) -> Result<()> {
        match setting.parse::<String>()?.to_lowercase().as_str() {
            "panic" | "fatal" | "error" => self.set("log-level", "error"),
            "warn" | "warning" => self.set("log-level", "warn"),
            "info" => {}
            "debug" | "trace" => self.set("log-level", "debug"),
            _ => return Err(setting.error("there is no such level")),
        }
        Ok(())
    }

    /// Sets an address to listen on. `setting` is the one to name if it cannot be carried over.
    pub(super) fn set_address(&mut self, key: &str, host: &str, port: &str, setting: String) {
        let host = match host {
            "" => "0.0.0.0",
            "localhost" => "127.0.0.1",
            other => other.trim_matches(['[', ']']),
        };
        if let (Ok(ip), Ok(port)) = (host.parse::<IpAddr>(), port.parse()) {
            self.set(key, SocketAddr::new(ip, port).to_string());
        } else {
            let explanation = format!("Set {key} to an IP address and a port.");
            self.remark(setting, Effect::Lost, &explanation);
        }
    }

    /// Sets how long a pull may stall.
    pub(super) fn set_pull_stall(&mut self, setting: &Setting) -> Result<()> {
        match u32::try_from(setting.parse_duration()?.as_secs()) {
            Ok(0) | Err(_) => self.remark(
                setting.name(),
                Effect::Lost,
                "A connection that stalls is always given up, after pull-stall-seconds.",
            ),
            Ok(seconds) => self.set("pull-stall-seconds", seconds),
        }
        Ok(())
    }

    /// Sets the apps' rlimits, each of which is `NAME=SOFT:HARD`.
    pub(super) fn set_ulimits(&mut self, limits: Vec<String>, setting: &Setting) -> Result<()> {
        for limit in &limits {
            limit
                .parse::<Ulimit>()
                .map_err(|problem| setting.error(&problem))?;
        }
        if !limits.is_empty() {
            self.set("default-ulimit", limits);
        }
        Ok(())
    }
}
