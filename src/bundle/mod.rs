//! From what was asked for and what the image says, to the OCI runtime spec that a stage1 runs. A request that cannot
//! be honoured is refused here, before anything is made.

mod apparmor;
pub mod capabilities;
mod cdi;
mod devices;
mod environment;
pub mod fit;
mod mounts;
pub mod pod_file;
mod policy;
mod resources;
mod seccomp;
pub mod selinux;
pub mod signal;
pub mod sysctl;
mod ulimits;
pub mod unprivileged;
mod user;

use std::collections::{BTreeMap, HashMap};
use std::path::{Component, Path};
use std::sync::Arc;

use anyhow::Result;
use oci_spec::runtime::{
    LinuxBuilder, LinuxNamespace, LinuxNamespaceBuilder, LinuxNamespaceType, LinuxResources,
    ProcessBuilder, RootBuilder, Spec, SpecBuilder, UserBuilder,
};
pub use policy::{Policy, Quirk};
use protocol::{bail_with_code, bundle};
pub use seccomp::Dialect as SeccompDialect;
pub use ulimits::Ulimit;
pub use user::Identity;

use crate::flavour::{Feature, FlavourInfo};
use crate::image::{Image, Layer};
use crate::request::{AppConfig, PodConfig, Resources, Scope};
use crate::support::{disk, text};

/// kubelet's annotation on each app. It is only used when the node shuts down without kubelet's help.
const GRACE_ANNOTATION: &str = "io.kubernetes.pod.terminationGracePeriod";
const DEFAULT_GRACE_SECONDS: u32 = 30;
const MAX_GRACE_SECONDS: u32 = 80;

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
    pub flavour: &'a FlavourInfo,
    pub image: &'a Image,
    /// The images that volumes name.
    pub volume_images: &'a BTreeMap<String, Arc<Image>>,
    pub pod_id: &'a str,
    pub pod_selinux_level: Option<&'a str>,
    pub pod_dir: &'a Path,
    pub pod_cgroup: &'a str,
    /// Whether the host has cgroup v2 alone.
    pub has_unified_cgroups: bool,
    pub bundle: &'a Path,
    pub layer_store: &'a Path,
}

pub struct PreparedBundle {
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
        let mut asked = asked.clone();
        if self.policy.has(Quirk::IgnoreHugepageLimits) {
            asked.hugepages.clear();
        }
        let Some(delegated) = &self.policy.delegated else {
            return resources::to_oci(&asked);
        };
        let (enforceable, lacking) = resources::within(&asked, delegated);
        if let Some(controller) = lacking.filter(|_| !self.policy.ignore_limits) {
            bail_with_code!(
                FailedPrecondition,
                "its limits need the {controller} controller, which is not delegated to this user; see --ignore-limits"
            );
        }
        resources::to_oci(&enforceable)
    }

    pub fn build(&self, request: &Request<'_>) -> Result<PreparedBundle> {
        let request = &Request {
            app: &fit::app(request.app, request.flavour)?,
            ..*request
        };
        let Request {
            app,
            pod,
            image,
            flavour,
            ..
        } = *request;
        let on_host = flavour.has(Feature::HostKernel);
        let security = &app.security;
        if security.privileged && !pod.privileged && !app.pod_is_privileged {
            bail_with_code!(InvalidArgument, "a privileged app needs a privileged pod");
        }
        let identity = user::resolve(security, &image.run.user, image.accounts()?)?;
        let available = if on_host {
            &self.capabilities
        } else {
            &capabilities::Held::all()
        };
        let capabilities =
            available.grant(security, self.policy.has(Quirk::IgnorePrefixedDrops))?;
        for name in &capabilities.unknown {
            request.warn(&format!(
                "there is no capability {name:?}, so it is ignored; names have no CAP_ in front"
            ));
        }
        let filter = if security.privileged {
            None
        } else {
            self.seccomp
                .filter(&security.seccomp, &capabilities.bounding)?
        };
        let environment =
            environment::build(app, &image.run, &pod.effective_hostname(), &identity.home)?;
        let mounts = mounts::build(request)?;
        let (devices, device_rules) = devices::build(app, on_host, &self.policy)?;
        let mut resources = self.limits(&app.resources)?;
        resources.set_devices(Some(device_rules));
        let unless_privileged = |paths: &[String]| {
            if security.privileged {
                Vec::new()
            } else {
                paths.to_vec()
            }
        };

        let user = UserBuilder::default()
            .uid(identity.uid)
            .gid(identity.gid)
            .additional_gids(identity.groups.clone());
        let process = ProcessBuilder::default()
            .args(environment::command(app, &image.run)?)
            .env(environment.text)
            .cwd(environment::working_directory(app, &image.run))
            .terminal(app.terminal)
            .user(user.build()?)
            .capabilities(capabilities.to_oci()?)
            .no_new_privileges(security.no_new_privileges)
            .oom_score_adj(resources::oom_score(&app.resources)?)
            .rlimits(ulimits::for_app(&self.policy.ulimits)?);
        let linux = LinuxBuilder::default()
            .namespaces(namespaces(request)?)
            .cgroups_path(format!("{}/{}", request.pod_cgroup, request.id))
            .resources(resources)
            .devices(devices)
            .masked_paths(unless_privileged(&security.masked_paths))
            .readonly_paths(unless_privileged(&security.readonly_paths));
        let root = RootBuilder::default()
            .path(request.bundle.join(bundle::ROOTFS))
            .readonly(security.readonly_root);
        let contexts = self
            .selinux
            .contexts_for(security, request.pod_selinux_level)?
            .filter(|_| on_host);
        let (process_label, files_label) = contexts.map(|it| (it.process, it.files)).unzip();
        let (mut process, mut linux) = (process.build()?, linux.build()?);
        process
            .set_apparmor_profile(if on_host {
                self.apparmor.profile_for(security)?
            } else {
                None
            })
            .set_selinux_label(process_label);
        linux.set_rootfs_propagation(mounts::root_propagation(app));
        linux.set_mount_label(files_label.clone());
        let mut spec = SpecBuilder::default()
            .annotations(annotations(request))
            .root(root.build()?)
            .hostname(pod.effective_hostname())
            .process(process)
            .mounts(mounts.list)
            .linux(linux)
            .build()?;
        cdi::inject(&mut spec, request, &self.policy.cdi_dirs)?;
        unprivileged::adapt(&mut spec, request, &identity)?;

        let start = protocol::App {
            id: request.id.into(),
            bundle: disk::to_text(request.bundle),
            layer_store: disk::to_text(request.layer_store),
            layers: layer_names(image),
            sources: mounts.sources,
            implied_mounts: mounts.implied,
            remounts_volumes: self.policy.has(Quirk::RemountReadOnlyVolumes),
            seccomp: filter
                .as_ref()
                .map(|filter| filter.program.clone())
                .unwrap_or_default(),
            seccomp_flags: filter.map_or(0, |filter| filter.flags),
            finds_home: environment
                .home_entry
                .is_some_and(|entry| has_variable(&spec, &entry)),
            raw_env: environment.raw,
            log: log(pod, app)?,
            emulate_mknod: self.policy.emulate_mknod && pod.namespaces.users.is_some(),
            has_root: false,
            attach: None,
            has_hooks: spec.hooks().is_some(),
            stdin: app.stdin,
            stdin_once: app.stdin_once,
            terminal: app.terminal,
            stop_signal: stop_signal(request),
            grace_seconds: grace_seconds(app),
            pid_target: if let Scope::Target(id) = &security.pid {
                id.clone()
            } else {
                String::new()
            },
        };
        Ok(PreparedBundle {
            spec,
            start,
            identity,
            files_label,
        })
    }
}

impl Request<'_> {
    /// For a mistake in a pod or an image that does not keep the app from running.
    fn warn(&self, mistake: &str) {
        let line = format!(
            "create app {} in pod {}: {mistake}",
            self.app.name.name, self.pod.name
        );
        tracing::warn!("{}", text::printable(&line));
    }
}

/// False if a CDI device has replaced it.
fn has_variable(spec: &Spec, entry: &String) -> bool {
    spec.process()
        .iter()
        .flat_map(|process| process.env())
        .any(|entries| entries.contains(entry))
}

fn stop_signal(request: &Request<'_>) -> i32 {
    if let Some(asked) = request.app.stop_signal {
        return asked;
    }
    let from_image = &request.image.run.stop_signal;
    let parsed = signal::parse(from_image);
    if parsed.is_none() && !from_image.is_empty() {
        request.warn(&format!(
            "the image's stop signal {from_image:?} is not a signal, so SIGTERM is used"
        ));
    }
    parsed.unwrap_or(nix::libc::SIGTERM)
}

/// What hooks know an app by, under containerd's keys. Nothing that a pod or an image says can add one.
fn annotations(
    Request {
        app, pod, pod_id, ..
    }: &Request<'_>,
) -> HashMap<String, String> {
    let facts = [
        ("container-type", "container"),
        ("container-name", &app.name.name),
        ("image-name", &app.image.as_written),
        ("sandbox-id", pod_id),
        ("sandbox-name", &pod.name.name),
        ("sandbox-namespace", &pod.name.namespace),
        ("sandbox-uid", &pod.name.uid),
    ];
    facts
        .map(|(key, value)| (format!("io.kubernetes.cri.{key}"), value.to_owned()))
        .into()
}

fn layer_names(image: &Image) -> Vec<String> {
    image
        .layers
        .iter()
        .map(|layer| Layer::name(&layer.chain_id))
        .collect()
}

/// A path stands for a namespace that the stage1 holds; it needs none to find it.
fn namespaces(
    Request {
        app,
        pod,
        flavour,
        has_unified_cgroups,
        ..
    }: &Request<'_>,
) -> Result<Vec<LinuxNamespace>> {
    let (own, pods) = (Some(None), Some(Some("pod")));
    let pid = match (&app.security.pid, &pod.namespaces.pid) {
        (Scope::Target(_), _) => Some(Some("target")),
        // An app gets the host's processes only through a pod that has asked for them.
        (Scope::Pod | Scope::Node, Scope::Node) => None,
        (Scope::Pod | Scope::Node, Scope::Pod) => pods,
        _ => own,
    };
    // On cgroup v1, programs find their app's ID and their limits by the full paths in /proc/self/cgroup.
    let is_on_v2 = *has_unified_cgroups || !flavour.has(Feature::HostKernel);
    let has_own_cgroups =
        is_on_v2 && !app.security.privileged && flavour.has(Feature::OwnNamespaces);
    let network = pods.filter(|_| pod.has_own_network());
    let wanted = [
        (LinuxNamespaceType::Mount, own),
        (LinuxNamespaceType::Pid, pid),
        (LinuxNamespaceType::Network, network),
        (LinuxNamespaceType::Uts, network),
        (LinuxNamespaceType::Ipc, pods.filter(|_| pod.has_own_ipc())),
        (LinuxNamespaceType::Cgroup, own.filter(|_| has_own_cgroups)),
    ];
    let build = |kind, path: Option<&str>| {
        let mut namespace = LinuxNamespaceBuilder::default().typ(kind).build()?;
        namespace.set_path(path.map(Into::into));
        Ok(namespace)
    };
    wanted
        .into_iter()
        .filter_map(|(kind, path)| Some(build(kind, path?)))
        .collect()
}

fn log(pod: &PodConfig, app: &AppConfig) -> Result<Option<protocol::Log>> {
    if pod.log_directory.is_empty() || app.log_path.is_empty() {
        return Ok(None);
    }
    let path = Path::new(&app.log_path);
    if path.file_name().is_none() || path.components().any(|part| part == Component::ParentDir) {
        bail_with_code!(
            InvalidArgument,
            "the log path {} is no file beneath the pod's log directory",
            app.log_path
        );
    }
    Ok(Some(protocol::Log {
        directory: pod.log_directory.clone(),
        path: app.log_path.trim_start_matches('/').into(),
    }))
}

fn grace_seconds(app: &AppConfig) -> u32 {
    let asked = app
        .annotations
        .get(GRACE_ANNOTATION)
        .and_then(|seconds| seconds.parse().ok());
    asked
        .unwrap_or(DEFAULT_GRACE_SECONDS)
        .min(MAX_GRACE_SECONDS)
}
