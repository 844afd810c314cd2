//! The settings as the operator gives them. Each is a flag, and also a key of the same name in the
//! file.

use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::path::PathBuf;

use serde::{Deserialize, Deserializer, Serialize, de};

use super::size::Size;
use super::traces::Collector;
use crate::bundle::{Quirk, SeccompDialect, Ulimit};
use crate::launch;
use crate::pod::CgroupLayout;

/// The highest of the kernel's real-time priorities.
const HIGHEST_PRIORITY: i64 = 99;

/// How much the daemon logs. Each level includes those before it.
#[derive(Clone, Copy, Default, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum LogLevel {
    /// Damage, and what cannot be read
    Error,
    /// Calls that fail
    Warn,
    /// Each change to a pod, an app or an image
    #[default]
    Info,
    /// Every call, with the time that it took
    Debug,
}

/// The settings that were given in one place, which is the command line or the file.
#[derive(Default, Deserialize, clap::Args)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Settings {
    /// The CRI socket [default: /run/nacelle/nacelle.sock]
    #[arg(long, value_name = "PATH")]
    pub(super) listen: Option<PathBuf>,

    /// Where images, records and writable layers are kept [default: /var/lib/nacelle]
    #[arg(long, value_name = "DIR")]
    pub(super) root: Option<PathBuf>,

    /// Every verb has this flag.
    #[arg(skip)]
    pub state: Option<PathBuf>,

    /// How pods are started [default: auto]
    #[arg(long)]
    pub(super) launcher: Option<launch::LauncherKind>,

    /// How much is logged [default: info]
    #[arg(long, value_name = "LEVEL")]
    pub(super) log_level: Option<LogLevel>,

    /// Where an app's cgroup is; Tetragon and Cilium need flat [default: nested]
    #[arg(long, value_name = "LAYOUT")]
    pub(super) cgroup_layout: Option<CgroupLayout>,

    /// Serve nothing at containerd's socket, where kubelet's cAdvisor and agents look
    #[arg(long)]
    pub(super) no_containerd_socket: bool,

    /// Serve no NRI plugins
    #[arg(long)]
    pub(super) no_nri: bool,

    /// The socket for NRI plugins [default: /run/nri/nri.sock]
    #[arg(long, value_name = "PATH")]
    pub(super) nri_socket: Option<PathBuf>,

    /// How long an NRI plugin has to answer a call [default: 2]
    #[arg(long, value_name = "SECONDS")]
    pub(super) nri_timeout_seconds: Option<NonZeroU32>,

    /// Send the spans of kubelet's traced calls to this OTLP collector, by gRPC [default: nowhere]
    #[arg(long, value_name = "HOST:PORT")]
    pub(super) tracing_endpoint: Option<Collector>,

    /// Where the CNI configuration is [default: /etc/cni/net.d]
    #[arg(long, value_name = "DIR")]
    pub(super) cni_conf_dir: Option<PathBuf>,

    /// Where CNI plugins are; may be repeated [default: /opt/cni/bin, /usr/lib/cni and
    /// /usr/libexec/cni]
    #[arg(long, value_name = "DIR")]
    pub(super) cni_bin_dir: Vec<PathBuf>,

    /// Give CNI plugins the daemon's HTTPS_PROXY, HTTP_PROXY, ALL_PROXY and NO_PROXY
    #[arg(long)]
    pub(super) cni_proxy: bool,

    /// Mirrors and certificates, in containerd's certs.d layout [default: /etc/nacelle/certs.d]
    #[arg(long, value_name = "DIR")]
    pub(super) registry_config_dir: Option<PathBuf>,
    /// The node's own logins for registries and mirrors, in the format of Docker's config.json
    #[arg(long, value_name = "FILE")]
    pub(super) registry_auth_file: Option<PathBuf>,
    /// Allow only the images that this file allows, in the format of containers-policy.json
    #[arg(long, value_name = "FILE")]
    pub(super) signature_policy: Option<PathBuf>,
    /// Give up on a connection to a registry that brings less than 64 KiB in this long [default: 60]
    #[arg(long, value_name = "SECONDS")]
    pub(super) pull_stall_seconds: Option<NonZeroU32>,
    /// Stack new layers as containerd does, even where that departs from the image specification
    #[arg(long)]
    pub(super) unpack_like_containerd: bool,
    /// Where exec, attach and port-forward are served; kubelet must be able to reach it [default: 127.0.0.1:0]
    #[arg(long, value_name = "IP:PORT")]
    pub(super) stream_address: Option<SocketAddr>,
    /// Let a probe or a hook last until its children in the background have closed its output
    #[arg(long)]
    pub(super) exec_sync_awaits_output: bool,
    /// Serve Prometheus metrics there [default: nowhere]
    #[arg(long, value_name = "IP:PORT")]
    pub(super) metrics_address: Option<SocketAddr>,
    /// Where the manifests of flavours are [default: /etc/nacelle/stage1.d]
    #[arg(long, value_name = "DIR")]
    pub(super) stage1_dir: Option<PathBuf>,
    /// Another name for a runtime handler, such as nvidia=ns; may be repeated
    #[arg(long, value_name = "ALIAS=HANDLER")]
    pub(super) handler_alias: Vec<String>,
    /// Where CDI specs are; may be repeated, and later ones win [default: /etc/cdi and /var/run/cdi]
    #[arg(long, value_name = "DIR")]
    pub(super) cdi_spec_dir: Vec<PathBuf>,
    /// How Docker's additions to a seccomp profile are read [default: strictest]
    #[arg(long, value_name = "DIALECT")]
    pub(super) seccomp_dialect: Option<SeccompDialect>,
    /// A resource limit for every app, such as memlock=unlimited or nofile=1024:524288; may be repeated
    #[arg(long, value_name = "NAME=SOFT[:HARD]")]
    pub(super) default_ulimit: Vec<Ulimit>,
    /// The most that an app may store in its writable layer and its image's VOLUMEs, such as 10GiB
    #[arg(long, value_name = "SIZE")]
    pub(super) writable_layer_quota: Option<Size>,
    /// The most that is written to an app's log in a second, such as 1MiB; the rest is dropped
    #[arg(long, value_name = "SIZE")]
    pub(super) log_rate_limit: Option<Size>,
    /// The largest that an app's log may get before it is rotated, such as 100MiB; the rest is dropped
    #[arg(long, value_name = "SIZE")]
    pub(super) log_size_limit: Option<Size>,
    /// Where OCI hook files are, such as /etc/containers/oci/hooks.d; may be repeated, and later ones win
    #[arg(long, value_name = "DIR")]
    pub(super) hooks_dir: Vec<PathBuf>,
    /// The highest real-time priority that a pod may ask for, up to 99 [default: 0, which is none]
    #[arg(long, value_name = "PRIORITY", value_parser = clap::value_parser!(u8).range(..=HIGHEST_PRIORITY))]
    #[serde(deserialize_with = "priority")]
    pub(super) max_real_time_priority: Option<u8>,
    /// Give a device's node to the app's runAsUser and runAsGroup, rather than to its owner on the host
    #[arg(long)]
    pub(super) device_ownership_from_security_context: bool,
    /// Do one of these as containerd does, although it is less safe; may be repeated
    #[arg(long, value_name = "QUIRK")]
    pub(super) containerd_quirk: Vec<Quirk>,
    /// Give every unprivileged app SELinux labels; without this, no app gets any
    #[arg(long)]
    pub(super) selinux: bool,
    /// Let apps in user namespaces mknod null, zero, full, random, urandom and tty
    #[arg(long)]
    pub(super) emulate_mknod: bool,
    /// Without root: run apps even if their limits cannot be enforced
    #[arg(long)]
    pub(super) ignore_limits: bool,
}

fn priority<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u8>, D::Error> {
    let priority = u8::deserialize(deserializer)?;
    if i64::from(priority) > HIGHEST_PRIORITY {
        return Err(de::Error::custom(format!(
            "the highest priority is {HIGHEST_PRIORITY}"
        )));
    }
    Ok(Some(priority))
}
