//! Works out the daemon's configuration. A flag wins over the file, and the file over the default.

use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use protocol::error::OrAbsent;
use serde::{Deserialize, Serialize};

use super::settings::{LogLevel, Settings};
use super::size::Size;
use super::traces::Collector;
use crate::bundle::{Quirk, SeccompDialect, Ulimit};
use crate::flavour::Flavours;
use crate::launch;
use crate::pod::CgroupLayout;
use crate::support::{disk, text};

const PULL_STALL_SECONDS: NonZeroU32 = NonZeroU32::new(60).unwrap();
const NRI_TIMEOUT_SECONDS: NonZeroU32 = NonZeroU32::new(2).unwrap();

/// The configuration file, below the user's directory for those.
const DEFAULT_FILE: &str = "nacelle/config.toml";
/// The file in the state directory that says what the last daemon ran with, including its flags.
const IN_EFFECT: &str = "config.json";

/// The settings with their defaults filled in and their paths made absolute. It is serialized with
/// the keys of the file. [`Settings`] describes each field.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Config {
    pub listen: PathBuf,
    pub root: PathBuf,
    pub state: PathBuf,
    pub launcher: launch::LauncherKind,
    #[serde(default)]
    pub log_level: LogLevel,
    #[serde(default)]
    pub cgroup_layout: CgroupLayout,
    #[serde(default)]
    pub no_containerd_socket: bool,
    #[serde(default)]
    pub no_nri: bool,
    #[serde(default)]
    pub nri_socket: PathBuf,
    #[serde(default = "default_nri_timeout")]
    pub nri_timeout_seconds: NonZeroU32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tracing_endpoint: Option<Collector>,
    pub cni_conf_dir: PathBuf,
    #[serde(rename = "cni-bin-dir")]
    pub cni_bin_dirs: Vec<PathBuf>,
    #[serde(default)]
    pub cni_proxy: bool,
    pub registry_config_dir: PathBuf,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub registry_auth_file: Option<PathBuf>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signature_policy: Option<PathBuf>,
    pub pull_stall_seconds: NonZeroU32,
    #[serde(default)]
    pub unpack_like_containerd: bool,
    pub stream_address: SocketAddr,
    #[serde(default)]
    pub exec_sync_awaits_output: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metrics_address: Option<SocketAddr>,
    pub stage1_dir: PathBuf,
    #[serde(rename = "handler-alias")]
    pub handler_aliases: Vec<String>,
    #[serde(rename = "cdi-spec-dir")]
    pub cdi_spec_dirs: Vec<PathBuf>,
    #[serde(default)]
    pub seccomp_dialect: SeccompDialect,
    #[serde(default, rename = "default-ulimit")]
    pub default_ulimits: Vec<Ulimit>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub writable_layer_quota: Option<Size>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub log_rate_limit: Option<Size>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub log_size_limit: Option<Size>,
    #[serde(default, rename = "hooks-dir")]
    pub hook_dirs: Vec<PathBuf>,
    #[serde(default)]
    pub max_real_time_priority: u8,
    #[serde(default)]
    pub device_ownership_from_security_context: bool,
    #[serde(default, rename = "containerd-quirk")]
    pub containerd_quirks: Vec<Quirk>,
    pub selinux: bool,
    pub emulate_mknod: bool,
    pub ignore_limits: bool,
}

impl Config {
    /// Returns the configuration for verbs other than `daemon`. That is the last daemon's, if one
    /// has run since the boot and no file is named. Otherwise it is what a daemon would get without
    /// flags.
    pub fn in_effect(state: Option<PathBuf>, file: Option<&Path>) -> Result<Self> {
        let flags = Settings {
            state,
            ..Settings::default()
        };
        let loaded = Self::load(flags, file)?;
        match text::read_json(&loaded.state.join(IN_EFFECT)) {
            Ok(published) if file.is_none() => Ok(published),
            _ => Ok(loaded),
        }
    }

    /// Returns the state directory in which to look for the daemon.
    pub fn state_dir(state: Option<PathBuf>, file: Option<&Path>) -> Result<PathBuf> {
        if let Some(state) = state {
            return Ok(state);
        }
        let error = match Self::load(Settings::default(), file) {
            Ok(config) => return Ok(config.state),
            Err(error) => error,
        };

        // A mistake in the default file must not keep anyone from a daemon that is running, so try
        // the default directory.
        if let Ok(bases) = BaseDirs::of_this_user() {
            let default_dir = bases.runtime.join("nacelle");
            if file.is_none() && default_dir.join(IN_EFFECT).exists() {
                return Ok(default_dir);
            }
        }
        Err(error)
    }

    /// Returns the file that is read if none is named.
    pub fn default_file() -> Result<PathBuf> {
        Ok(BaseDirs::of_this_user()?.config.join(DEFAULT_FILE))
    }

    /// Saves the configuration where `in_effect` finds it.
    pub(super) fn publish(&self) -> Result<()> {
        disk::save(&self.state.join(IN_EFFECT), self)
    }

    /// Returns the flavours that these settings make available, with their aliases.
    pub fn flavours(&self) -> Result<Flavours> {
        Flavours::new(self.stage1_dir.clone(), &self.handler_aliases)
    }

    /// Reads the file, and combines it with the flags. A file that is named must exist, but the
    /// default one need not.
    pub fn load(flags: Settings, file: Option<&Path>) -> Result<Self> {
        let bases = BaseDirs::of_this_user()?;
        let file_settings = read_settings(file, &bases)?;
        Self::combine(flags, file_settings, &bases)
    }

    fn combine(flags: Settings, file: Settings, bases: &BaseDirs) -> Result<Self> {
        let BaseDirs {
            config,
            data,
            runtime,
        } = bases;
        Ok(Self {
            listen: pick_path(
                flags.listen.map(without_unix_scheme),
                file.listen.map(without_unix_scheme),
                runtime.join("nacelle/nacelle.sock"),
            )?,
            root: pick_path(flags.root, file.root, data.join("nacelle"))?,
            state: pick_path(flags.state, file.state, runtime.join("nacelle"))?,
            launcher: flags.launcher.or(file.launcher).unwrap_or_default(),
            log_level: flags.log_level.or(file.log_level).unwrap_or_default(),
            cgroup_layout: flags
                .cgroup_layout
                .or(file.cgroup_layout)
                .unwrap_or_default(),
            no_containerd_socket: flags.no_containerd_socket || file.no_containerd_socket,
            no_nri: flags.no_nri || file.no_nri,
            nri_socket: pick_path(
                flags.nri_socket,
                file.nri_socket,
                runtime.join("nri/nri.sock"),
            )?,
            nri_timeout_seconds: flags
                .nri_timeout_seconds
                .or(file.nri_timeout_seconds)
                .unwrap_or(NRI_TIMEOUT_SECONDS),
            tracing_endpoint: flags.tracing_endpoint.or(file.tracing_endpoint),
            registry_auth_file: flags
                .registry_auth_file
                .or(file.registry_auth_file)
                .map(absolute)
                .transpose()?,
            signature_policy: flags
                .signature_policy
                .or(file.signature_policy)
                .map(absolute)
                .transpose()?,
            writable_layer_quota: flags.writable_layer_quota.or(file.writable_layer_quota),
            log_rate_limit: flags.log_rate_limit.or(file.log_rate_limit),
            log_size_limit: flags.log_size_limit.or(file.log_size_limit),
            hook_dirs: pick_paths(flags.hooks_dir, file.hooks_dir, &[])?,
            max_real_time_priority: flags
                .max_real_time_priority
                .or(file.max_real_time_priority)
                .unwrap_or(0),
            cni_conf_dir: pick_path(
                flags.cni_conf_dir,
                file.cni_conf_dir,
                config.join("cni/net.d"),
            )?,
            cni_bin_dirs: pick_paths(
                flags.cni_bin_dir,
                file.cni_bin_dir,
                &["/opt/cni/bin", "/usr/lib/cni", "/usr/libexec/cni"],
            )?,
            cni_proxy: flags.cni_proxy || file.cni_proxy,
            stream_address: flags
                .stream_address
                .or(file.stream_address)
                .unwrap_or((Ipv4Addr::LOCALHOST, 0).into()),
            pull_stall_seconds: flags
                .pull_stall_seconds
                .or(file.pull_stall_seconds)
                .unwrap_or(PULL_STALL_SECONDS),
            exec_sync_awaits_output: flags.exec_sync_awaits_output || file.exec_sync_awaits_output,
            unpack_like_containerd: flags.unpack_like_containerd || file.unpack_like_containerd,
            metrics_address: flags.metrics_address.or(file.metrics_address),
            stage1_dir: pick_path(
                flags.stage1_dir,
                file.stage1_dir,
                config.join("nacelle/stage1.d"),
            )?,
            handler_aliases: pick_list(flags.handler_alias, file.handler_alias),
            cdi_spec_dirs: pick_paths(
                flags.cdi_spec_dir,
                file.cdi_spec_dir,
                &["/etc/cdi", "/var/run/cdi"],
            )?,
            seccomp_dialect: flags
                .seccomp_dialect
                .or(file.seccomp_dialect)
                .unwrap_or_default(),
            default_ulimits: pick_list(flags.default_ulimit, file.default_ulimit),
            device_ownership_from_security_context: flags.device_ownership_from_security_context
                || file.device_ownership_from_security_context,
            containerd_quirks: pick_list(flags.containerd_quirk, file.containerd_quirk),
            selinux: flags.selinux || file.selinux,
            emulate_mknod: flags.emulate_mknod || file.emulate_mknod,
            ignore_limits: flags.ignore_limits || file.ignore_limits,
            registry_config_dir: pick_path(
                flags.registry_config_dir,
                file.registry_config_dir,
                config.join("nacelle/certs.d"),
            )?,
        })
    }
}

fn default_nri_timeout() -> NonZeroU32 {
    NRI_TIMEOUT_SECONDS
}

/// The directories that the default paths are in.
struct BaseDirs {
    config: PathBuf,
    data: PathBuf,
    runtime: PathBuf,
}

impl BaseDirs {
    fn of_this_user() -> Result<Self> {
        if rustix::process::geteuid().is_root() {
            return Ok(Self {
                config: "/etc".into(),
                data: "/var/lib".into(),
                runtime: "/run".into(),
            });
        }

        let runtime = dir_from_env("XDG_RUNTIME_DIR")
            .context("XDG_RUNTIME_DIR is not set; log in rather than use su")?;
        Ok(Self {
            config: dir_from_env_or_home("XDG_CONFIG_HOME", ".config")?,
            data: dir_from_env_or_home("XDG_DATA_HOME", ".local/share")?,
            runtime,
        })
    }
}

/// Returns a variable's value, if it is an absolute path.
fn dir_from_env(variable: &str) -> Option<PathBuf> {
    std::env::var_os(variable)
        .map(PathBuf::from)
        .filter(|path| path.is_absolute())
}

fn dir_from_env_or_home(variable: &str, below_home: &str) -> Result<PathBuf> {
    if let Some(dir) = dir_from_env(variable) {
        return Ok(dir);
    }
    let home = dir_from_env("HOME").context("HOME is not set")?;
    Ok(home.join(below_home))
}

fn read_settings(named_file: Option<&Path>, bases: &BaseDirs) -> Result<Settings> {
    let default_file = bases.config.join(DEFAULT_FILE);
    let path = named_file.unwrap_or(&default_file);

    let content = if named_file.is_some() {
        text::read(path)
    } else {
        text::read(path).or_absent().map(Option::unwrap_or_default)
    };
    let content = content.with_context(|| format!("read {}", path.display()))?;
    text::parse_toml(path, &content)
}

fn pick_path(flag: Option<PathBuf>, key: Option<PathBuf>, default: PathBuf) -> Result<PathBuf> {
    absolute(flag.or(key).unwrap_or(default))
}

fn pick_paths(flag: Vec<PathBuf>, key: Vec<PathBuf>, default: &[&str]) -> Result<Vec<PathBuf>> {
    let mut paths = pick_list(flag, key);
    if paths.is_empty() {
        paths = default.iter().map(PathBuf::from).collect();
    }
    paths.into_iter().map(absolute).collect()
}

/// Returns the flag's values if it has any. They replace the file's, and are not added to them.
fn pick_list<T>(flag: Vec<T>, key: Vec<T>) -> Vec<T> {
    if flag.is_empty() { key } else { flag }
}

/// Removes a leading `unix://`, which is how kubelet and crictl write the path of a socket.
fn without_unix_scheme(path: PathBuf) -> PathBuf {
    match path.to_str().and_then(|text| text.strip_prefix("unix://")) {
        Some(rest) => rest.into(),
        None => path,
    }
}

/// Makes a path absolute, and checks that it is UTF-8. Supervisors and plugins have other working
/// directories, and get paths as text.
fn absolute(path: PathBuf) -> Result<PathBuf> {
    let absolute = std::path::absolute(&path).with_context(|| format!("make {path:?} absolute"))?;
    ensure!(
        absolute.to_str().is_some(),
        "the path {} is not UTF-8",
        absolute.display()
    );
    Ok(absolute)
}
