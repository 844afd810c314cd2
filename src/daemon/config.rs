//! The daemon's settings. Each is a flag, and a key of the same name in the file; the flag wins.

use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use protocol::error::OrAbsent;
use serde::{Deserialize, Serialize};

use crate::bundle::{Quirk, SeccompDialect, Ulimit};
use crate::flavour::Flavours;
use crate::launch;
use crate::support::text;

const PULL_STALL_SECONDS: NonZeroU32 = NonZeroU32::new(60).unwrap();

/// The directories that the default paths are in.
struct Bases {
    config: PathBuf,
    data: PathBuf,
    runtime: PathBuf,
}

impl Bases {
    fn of_this_user() -> Result<Self> {
        if nix::unistd::geteuid().is_root() {
            return Ok(Self {
                config: "/etc".into(),
                data: "/var/lib".into(),
                runtime: "/run".into(),
            });
        }
        let variable = |name: &str| {
            std::env::var_os(name)
                .map(PathBuf::from)
                .filter(|path| path.is_absolute())
        };
        let or_home = |name, below| {
            variable(name)
                .or_else(|| Some(variable("HOME")?.join(below)))
                .context("HOME is not set")
        };
        let runtime = variable("XDG_RUNTIME_DIR")
            .context("XDG_RUNTIME_DIR is not set; log in rather than use su")?;
        Ok(Self {
            config: or_home("XDG_CONFIG_HOME", ".config")?,
            data: or_home("XDG_DATA_HOME", ".local/share")?,
            runtime,
        })
    }
}

#[derive(Default, Deserialize, clap::Args)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Settings {
    /// The CRI socket [default: /run/nacelle/nacelle.sock]
    #[arg(long, value_name = "PATH")]
    listen: Option<PathBuf>,

    /// Where images, records and writable layers are kept [default: /var/lib/nacelle]
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,

    /// Every verb has this flag.
    #[arg(skip)]
    pub state: Option<PathBuf>,

    /// How pods are started [default: auto]
    #[arg(long)]
    launcher: Option<launch::Choice>,

    /// Where the CNI configuration is [default: /etc/cni/net.d]
    #[arg(long, value_name = "DIR")]
    cni_conf_dir: Option<PathBuf>,

    /// Where CNI plugins are; may be repeated [default: /opt/cni/bin and /usr/lib/cni]
    #[arg(long, value_name = "DIR")]
    cni_bin_dir: Vec<PathBuf>,

    /// Give CNI plugins the daemon's HTTPS_PROXY, HTTP_PROXY, ALL_PROXY and NO_PROXY
    #[arg(long)]
    cni_proxy: bool,

    /// Mirrors and certificates, in containerd's certs.d layout [default: /etc/nacelle/certs.d]
    #[arg(long, value_name = "DIR")]
    registry_config_dir: Option<PathBuf>,
    /// Give up on a connection to a registry that brings less than 64 KiB in this long [default: 60]
    #[arg(long, value_name = "SECONDS")]
    pull_stall_seconds: Option<NonZeroU32>,
    /// Stack new layers as containerd does, even where that departs from the image specification
    #[arg(long)]
    unpack_like_containerd: bool,
    /// Where exec, attach and port-forward are served; kubelet must be able to reach it [default: 127.0.0.1:0]
    #[arg(long, value_name = "IP:PORT")]
    stream_address: Option<SocketAddr>,
    /// Let a probe or a hook last until its children in the background have closed its output
    #[arg(long)]
    exec_sync_awaits_output: bool,
    /// Serve Prometheus metrics there [default: nowhere]
    #[arg(long, value_name = "IP:PORT")]
    metrics_address: Option<SocketAddr>,
    /// Where the manifests of flavours are [default: /etc/nacelle/stage1.d]
    #[arg(long, value_name = "DIR")]
    stage1_dir: Option<PathBuf>,
    /// Another name for a runtime handler, such as nvidia=ns; may be repeated
    #[arg(long, value_name = "ALIAS=HANDLER")]
    handler_alias: Vec<String>,
    /// Where CDI specs are; may be repeated, and later ones win [default: /etc/cdi and /var/run/cdi]
    #[arg(long, value_name = "DIR")]
    cdi_spec_dir: Vec<PathBuf>,
    /// How Docker's additions to a seccomp profile are read [default: strictest]
    #[arg(long, value_name = "DIALECT")]
    seccomp_dialect: Option<SeccompDialect>,
    /// A resource limit for every app, such as memlock=unlimited or nofile=1024:524288; may be repeated
    #[arg(long, value_name = "NAME=SOFT[:HARD]")]
    default_ulimit: Vec<Ulimit>,
    /// Give a device's node to the app's runAsUser and runAsGroup, rather than to its owner on the host
    #[arg(long)]
    device_ownership_from_security_context: bool,
    /// Do one of these as containerd does, although it is less safe; may be repeated
    #[arg(long, value_name = "QUIRK")]
    containerd_quirk: Vec<Quirk>,
    /// Give every unprivileged app SELinux labels, not only those that ask
    #[arg(long)]
    selinux: bool,
    /// Let apps in user namespaces mknod null, zero, full, random, urandom and tty
    #[arg(long)]
    emulate_mknod: bool,
    /// Without root: run apps even if their limits cannot be enforced
    #[arg(long)]
    ignore_limits: bool,
}

/// It is written with the keys of the file.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Config {
    pub listen: PathBuf,
    pub root: PathBuf,
    pub state: PathBuf,
    pub launcher: launch::Choice,
    pub cni_conf_dir: PathBuf,
    #[serde(rename = "cni-bin-dir")]
    pub cni_bin_dirs: Vec<PathBuf>,
    #[serde(default)]
    pub cni_proxy: bool,
    pub registry_config_dir: PathBuf,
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
    #[serde(default)]
    pub device_ownership_from_security_context: bool,
    #[serde(default, rename = "containerd-quirk")]
    pub containerd_quirks: Vec<Quirk>,
    pub selinux: bool,
    pub emulate_mknod: bool,
    pub ignore_limits: bool,
}

/// In the state directory: what the last daemon ran with, flags and all.
const IN_EFFECT: &str = "config.json";

impl Config {
    /// For other verbs: the daemon's if one has run since the boot, and else what one would get without flags.
    pub fn in_effect(state: Option<PathBuf>, file: Option<&Path>) -> Result<Self> {
        let own = Self::load(
            Settings {
                state,
                ..Settings::default()
            },
            file,
        )?;
        Ok(text::read_json(&own.state.join(IN_EFFECT))
            .ok()
            .filter(|_| file.is_none())
            .unwrap_or(own))
    }

    /// A mistake in the file must not keep anyone from a daemon that is running.
    pub fn state_dir(state: Option<PathBuf>, file: Option<&Path>) -> Result<PathBuf> {
        let usual = || {
            Some(Bases::of_this_user().ok()?.runtime.join("nacelle"))
                .filter(|dir| file.is_none() && dir.join(IN_EFFECT).exists())
        };
        state.map_or_else(
            || {
                Self::load(Settings::default(), file)
                    .map(|config| config.state)
                    .or_else(|error| usual().ok_or(error))
            },
            Ok,
        )
    }

    pub(super) fn publish(&self) -> Result<()> {
        crate::support::disk::save(&self.state.join(IN_EFFECT), self)
    }

    pub fn flavours(&self) -> Result<Flavours> {
        Flavours::new(self.stage1_dir.clone(), &self.handler_aliases)
    }

    /// A file that was named must exist; the default one need not.
    pub fn load(flags: Settings, file: Option<&Path>) -> Result<Self> {
        let Bases {
            config,
            data,
            runtime,
        } = Bases::of_this_user()?;
        let default_file = config.join("nacelle/config.toml");
        let path = file.unwrap_or(&default_file);
        let text = if file.is_some() {
            text::read(path).map(Some)
        } else {
            text::read(path).or_absent()
        };
        let text = text
            .with_context(|| format!("read {}", path.display()))?
            .unwrap_or_default();
        let file: Settings = text::parse_toml(path, &text)?;

        let pick = |flag: Option<PathBuf>, key: Option<PathBuf>, default: PathBuf| {
            absolute(flag.or(key).unwrap_or(default))
        };
        let pick_all = |flag: Vec<PathBuf>, key: Vec<PathBuf>, default: [&str; 2]| {
            let given = [flag, key].into_iter().find(|dirs| !dirs.is_empty());
            given
                .unwrap_or_else(|| default.map(PathBuf::from).into())
                .into_iter()
                .map(absolute)
                .collect::<Result<_>>()
        };
        // kubelet's and crictl's spelling of the same socket is welcome too.
        let socket = |path: PathBuf| {
            path.to_str()
                .and_then(|text| text.strip_prefix("unix://"))
                .map_or(path.clone(), PathBuf::from)
        };
        Ok(Self {
            listen: pick(
                flags.listen.map(socket),
                file.listen.map(socket),
                runtime.join("nacelle/nacelle.sock"),
            )?,
            root: pick(flags.root, file.root, data.join("nacelle"))?,
            state: pick(flags.state, file.state, runtime.join("nacelle"))?,
            launcher: flags.launcher.or(file.launcher).unwrap_or_default(),
            cni_conf_dir: pick(
                flags.cni_conf_dir,
                file.cni_conf_dir,
                config.join("cni/net.d"),
            )?,
            cni_bin_dirs: pick_all(
                flags.cni_bin_dir,
                file.cni_bin_dir,
                ["/opt/cni/bin", "/usr/lib/cni"],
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
            stage1_dir: pick(
                flags.stage1_dir,
                file.stage1_dir,
                config.join("nacelle/stage1.d"),
            )?,
            handler_aliases: if flags.handler_alias.is_empty() {
                file.handler_alias
            } else {
                flags.handler_alias
            },
            cdi_spec_dirs: pick_all(
                flags.cdi_spec_dir,
                file.cdi_spec_dir,
                ["/etc/cdi", "/var/run/cdi"],
            )?,
            seccomp_dialect: flags
                .seccomp_dialect
                .or(file.seccomp_dialect)
                .unwrap_or_default(),
            default_ulimits: if flags.default_ulimit.is_empty() {
                file.default_ulimit
            } else {
                flags.default_ulimit
            },
            device_ownership_from_security_context: flags.device_ownership_from_security_context
                || file.device_ownership_from_security_context,
            containerd_quirks: if flags.containerd_quirk.is_empty() {
                file.containerd_quirk
            } else {
                flags.containerd_quirk
            },
            selinux: flags.selinux || file.selinux,
            emulate_mknod: flags.emulate_mknod || file.emulate_mknod,
            ignore_limits: flags.ignore_limits || file.ignore_limits,
            registry_config_dir: pick(
                flags.registry_config_dir,
                file.registry_config_dir,
                config.join("nacelle/certs.d"),
            )?,
        })
    }
}

/// Supervisors and plugins have other working directories, and get paths as text.
fn absolute(path: PathBuf) -> Result<PathBuf> {
    let absolute = std::path::absolute(&path).with_context(|| format!("make {path:?} absolute"))?;
    ensure!(
        absolute.to_str().is_some(),
        "the path {} is not UTF-8",
        absolute.display()
    );
    Ok(absolute)
}
