//! From what was asked for and what the image says, to the OCI runtime spec that a stage1 runs. A request that cannot
//! be honoured is refused here, before anything is made.

mod apparmor;
mod capabilities;
mod cdi;
mod config;
mod devices;
mod environment;
pub mod fit;
mod mounts;
mod resources;
mod seccomp;
pub mod selinux;
pub mod signal;
pub mod sysctl;
pub mod unprivileged;
mod user;

use std::collections::{BTreeMap, HashMap};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
pub use config::*;
use oci_spec::runtime::{
    LinuxBuilder, LinuxNamespace, LinuxNamespaceBuilder, LinuxNamespaceType, LinuxResources, PosixRlimit,
    PosixRlimitBuilder, PosixRlimitType, ProcessBuilder, RootBuilder, Spec, SpecBuilder, UserBuilder,
};
pub use resources::Resources;
pub use seccomp::Dialect as SeccompDialect;
use stage1::protocol::{self, bundle};
use stage1::refuse;
pub use unprivileged::{IdMap, IdRange};
pub use user::Identity;

use crate::flavour::{Feature, Traits};
use crate::image::{Image, Layer};
use crate::support::disk;

/// kubelet's annotation on each app. It is only used when the node shuts down without kubelet's help.
const GRACE_ANNOTATION: &str = "io.kubernetes.pod.terminationGracePeriod";
const DEFAULT_GRACE_SECONDS: u32 = 30;
const MAX_GRACE_SECONDS: u32 = 80;

/// What the operator has decided for all apps.
pub struct Policy {
    pub cdi_dirs: Vec<PathBuf>,
    pub seccomp_dialect: SeccompDialect,
    pub label_all: bool,
    pub emulate_mknod: bool,
    /// The only cgroup controllers that there are, where the daemon is rootless.
    pub delegated: Option<Vec<String>>,
    pub ignore_limits: bool,
}

/// What this machine can do, and the seccomp programs compiled so far.
pub struct Builder {
    capabilities: capabilities::Held,
    seccomp: seccomp::Cache,
    apparmor: apparmor::AppArmor,
    pub selinux: selinux::SeLinux,
    policy: Policy,
}

/// Everything that goes into one app's spec.
pub struct Request<'a> {
    pub id: &'a str,
    pub app: &'a AppConfig,
    pub pod: &'a PodConfig,
    pub flavour: &'a Traits,
    pub image: &'a Image,
    /// The images that volumes name.
    pub volume_images: &'a BTreeMap<String, Arc<Image>>,
    pub pod_id: &'a str,
    pub pod_selinux_level: Option<&'a str>,
    pub pod_dir: &'a Path,
    pub pod_cgroup: &'a str,
    pub bundle: &'a Path,
    pub layer_store: &'a Path,
}

pub struct Blueprint {
    pub spec: Spec,
    /// What the stage1 is sent to start the app.
    pub start: protocol::App,
    pub identity: Identity,
    /// The SELinux label for the volumes that ask to be relabelled.
    pub files_label: Option<String>,
}

impl Builder {
    pub fn new(policy: Policy) -> Result<Self> {
        Ok(Self {
            capabilities: capabilities::Held::probe()?,
            seccomp: seccomp::Cache::new(policy.seccomp_dialect),
            apparmor: apparmor::AppArmor::probe(),
            selinux: selinux::SeLinux::probe(policy.label_all)?,
            policy,
        })
    }

    pub fn limits(&self, asked: &Resources) -> Result<LinuxResources> {
        let Some(delegated) = &self.policy.delegated else { return asked.to_oci() };
        let (enforceable, lacking) = asked.within(delegated);
        if let Some(controller) = lacking.filter(|_| !self.policy.ignore_limits) {
            refuse!(
                FailedPrecondition,
                "its limits need the {controller} controller, which is not delegated to this user; see --ignore-limits"
            );
        }
        enforceable.to_oci()
    }

    pub fn build(&self, request: &Request<'_>) -> Result<Blueprint> {
        let request = &Request { app: &fit::app(request.app, request.flavour)?, ..*request };
        let Request { app, pod, image, flavour, .. } = *request;
        let on_host = flavour.has(Feature::HostKernel);
        let security = &app.security;
        if security.privileged && !pod.privileged {
            refuse!(InvalidArgument, "a privileged app needs a privileged pod");
        }
        let identity = user::resolve(security, &image.run.user, image.accounts()?)?;
        let capabilities =
            if on_host { self.capabilities.grant(security)? } else { capabilities::Held::all().grant(security)? };
        let filter =
            if security.privileged { None } else { self.seccomp.filter(&security.seccomp, &capabilities.bounding)? };
        let environment = environment::build(app, &image.run, &pod.effective_hostname(), &identity.home)?;
        let (mounts, sources) = mounts::build(request)?;
        let (devices, device_rules) = devices::build(app, on_host)?;
        let mut resources = self.limits(&app.resources)?;
        resources.set_devices(Some(device_rules));
        let unless_privileged = |paths: &[String]| if security.privileged { Vec::new() } else { paths.to_vec() };

        let user = UserBuilder::default().uid(identity.uid).gid(identity.gid).additional_gids(identity.groups.clone());
        let process = ProcessBuilder::default()
            .args(environment::command(app, &image.run)?)
            .env(environment.text)
            .cwd(environment::working_directory(app, &image.run))
            .terminal(app.terminal)
            .user(user.build()?)
            .capabilities(capabilities.to_oci()?)
            .no_new_privileges(security.no_new_privileges)
            .oom_score_adj(app.resources.oom_score()?)
            .rlimits(rlimits()?);
        let linux = LinuxBuilder::default()
            .namespaces(namespaces(request)?)
            .cgroups_path(format!("{}/{}", request.pod_cgroup, request.id))
            .resources(resources)
            .devices(devices)
            .masked_paths(unless_privileged(&security.masked_paths))
            .readonly_paths(unless_privileged(&security.readonly_paths));
        let root = RootBuilder::default().path(request.bundle.join(bundle::ROOTFS)).readonly(security.readonly_root);
        let contexts = self.selinux.contexts_for(security, request.pod_selinux_level)?.filter(|_| on_host);
        let (process_label, files_label) = contexts.map(|it| (it.process, it.files)).unzip();
        let (mut process, mut linux) = (process.build()?, linux.build()?);
        process
            .set_apparmor_profile(if on_host { self.apparmor.profile_for(security)? } else { None })
            .set_selinux_label(process_label);
        linux.set_mount_label(files_label.clone());
        let mut spec = SpecBuilder::default()
            .annotations(annotations(request))
            .root(root.build()?)
            .hostname(pod.effective_hostname())
            .process(process)
            .mounts(mounts)
            .linux(linux)
            .build()?;
        cdi::inject(&mut spec, request, &self.policy.cdi_dirs)?;
        unprivileged::adapt(&mut spec, request, &identity)?;

        let start = protocol::App {
            id: request.id.into(),
            bundle: disk::to_text(request.bundle),
            layer_store: disk::to_text(request.layer_store),
            layers: layer_names(image),
            sources,
            seccomp: filter.as_ref().map(|filter| filter.program.clone()).unwrap_or_default(),
            seccomp_flags: filter.map_or(0, |filter| filter.flags),
            raw_env: environment.raw,
            log: log(pod, app)?,
            emulate_mknod: self.policy.emulate_mknod && pod.namespaces.users.is_some(),
            has_root: false,
            attach: None,
            has_hooks: spec.hooks().is_some(),
            stdin: app.stdin,
            stdin_once: app.stdin_once,
            terminal: app.terminal,
            stop_signal: app.stop_signal.map_or_else(|| signal::for_stop(&image.run.stop_signal), Ok)?,
            grace_seconds: grace_seconds(app),
            pid_target: if let Scope::Target(id) = &security.pid { id.clone() } else { String::new() },
        };
        Ok(Blueprint { spec, start, identity, files_label })
    }
}

/// What hooks know an app by, under containerd's keys. Nothing that a pod or an image says can add one.
fn annotations(Request { app, pod, pod_id, .. }: &Request<'_>) -> HashMap<String, String> {
    let facts = [
        ("container-type", "container"),
        ("container-name", &app.name.name),
        ("image-name", &app.image.as_written),
        ("sandbox-id", pod_id),
        ("sandbox-name", &pod.name.name),
        ("sandbox-namespace", &pod.name.namespace),
        ("sandbox-uid", &pod.name.uid),
    ];
    facts.map(|(key, value)| (format!("io.kubernetes.cri.{key}"), value.to_owned())).into()
}

fn layer_names(image: &Image) -> Vec<String> {
    image.layers.iter().map(|layer| Layer::name(&layer.chain_id)).collect()
}

/// A path stands for a namespace that the stage1 holds; it needs none to find it.
fn namespaces(Request { app, pod, flavour, .. }: &Request<'_>) -> Result<Vec<LinuxNamespace>> {
    let (own, pods) = (Some(None), Some(Some("pod")));
    let pid = match (&app.security.pid, &pod.namespaces.pid) {
        (Scope::Node, _) | (Scope::Pod, Scope::Node) => None,
        (Scope::Target(_), _) => Some(Some("target")),
        (Scope::Pod, Scope::Pod) => pods,
        _ => own,
    };
    let network = pods.filter(|_| pod.has_own_network());
    let wanted = [
        (LinuxNamespaceType::Mount, own),
        (LinuxNamespaceType::Pid, pid),
        (LinuxNamespaceType::Network, network),
        (LinuxNamespaceType::Uts, network),
        (LinuxNamespaceType::Ipc, pods.filter(|_| pod.has_own_ipc())),
        (LinuxNamespaceType::Cgroup, own.filter(|_| !app.security.privileged && flavour.has(Feature::OwnNamespaces))),
    ];
    let build = |kind, path: Option<&str>| {
        let mut namespace = LinuxNamespaceBuilder::default().typ(kind).build()?;
        namespace.set_path(path.map(Into::into));
        Ok(namespace)
    };
    wanted.into_iter().filter_map(|(kind, path)| Some(build(kind, path?))).collect()
}

/// The same for every app, however the daemon was started.
fn rlimits() -> Result<Vec<PosixRlimit>> {
    const UNLIMITED: u64 = u64::MAX;
    let limits = [
        (PosixRlimitType::RlimitNofile, 1 << 20, 1 << 20),
        (PosixRlimitType::RlimitStack, 8 << 20, UNLIMITED),
        (PosixRlimitType::RlimitMemlock, 8 << 20, 8 << 20),
        (PosixRlimitType::RlimitCore, 0, UNLIMITED),
        (PosixRlimitType::RlimitNproc, UNLIMITED, UNLIMITED),
        (PosixRlimitType::RlimitAs, UNLIMITED, UNLIMITED),
        (PosixRlimitType::RlimitCpu, UNLIMITED, UNLIMITED),
        (PosixRlimitType::RlimitData, UNLIMITED, UNLIMITED),
        (PosixRlimitType::RlimitFsize, UNLIMITED, UNLIMITED),
    ];
    let build = |(kind, soft, hard): (_, u64, u64)| {
        Ok(PosixRlimitBuilder::default().typ(kind).soft(soft).hard(hard).build()?)
    };
    limits.into_iter().map(build).collect()
}

fn log(pod: &PodConfig, app: &AppConfig) -> Result<Option<protocol::Log>> {
    if pod.log_directory.is_empty() || app.log_path.is_empty() {
        return Ok(None);
    }
    let path = Path::new(&app.log_path);
    if path.file_name().is_none() || path.components().any(|part| part == Component::ParentDir) {
        refuse!(InvalidArgument, "the log path {} is no file beneath the pod's log directory", app.log_path);
    }
    Ok(Some(protocol::Log { directory: pod.log_directory.clone(), path: app.log_path.trim_start_matches('/').into() }))
}

fn grace_seconds(app: &AppConfig) -> u32 {
    let asked = app.annotations.get(GRACE_ANNOTATION).and_then(|seconds| seconds.parse().ok());
    asked.unwrap_or(DEFAULT_GRACE_SECONDS).min(MAX_GRACE_SECONDS)
}
