//! Builds the OCI runtime spec that a stage1 runs, from a request and an image. A request that
//! cannot be honoured is refused here, before anything is created.

mod apparmor;
pub mod capabilities;
mod cdi;
pub mod check_flavour;
mod devices;
mod environment;
mod mounts;
mod namespaces;
pub mod pod_file;
mod policy;
mod resources;
mod seccomp;
pub mod selinux;
pub mod signal;
mod spec;
mod start;
pub mod sysctl;
mod ulimits;
pub mod unprivileged;
mod user;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use oci_spec::runtime::{LinuxResources, Spec};
pub use policy::{Policy, Quirk};
use protocol::bail_with_code;
pub use seccomp::Dialect as SeccompDialect;
pub use ulimits::Ulimit;
pub use user::Identity;

use self::capabilities::{AvailableCapabilities, GrantedCapabilities};
use crate::flavour::{Feature, FlavourInfo};
use crate::image::{Image, Layer};
use crate::request::{AppConfig, PodConfig, Resources};
use crate::support::{disk, text};

/// Builds the bundles of apps. It knows what this machine can do, and keeps the seccomp programs
/// that it has compiled.
pub struct Builder {
    capabilities: AvailableCapabilities,
    seccomp: seccomp::Cache,
    apparmor: apparmor::AppArmor,
    pub selinux: selinux::SeLinux,
    policy: Policy,
}

/// Everything that goes into one app's spec.
pub struct Request<'a> {
    /// The app's ID.
    pub id: &'a str,
    pub app: &'a AppConfig,
    pub pod: &'a PodConfig,
    pub flavour: &'a FlavourInfo,
    pub image: &'a Image,
    /// The images that volumes name, by their references.
    pub volume_images: &'a BTreeMap<String, Arc<Image>>,
    pub pod_id: &'a str,
    pub pod_selinux_level: Option<&'a str>,
    pub pod_dir: &'a Path,
    pub pod_cgroup: &'a str,
    /// Whether the host has cgroup v2 alone.
    pub has_unified_cgroups: bool,
    /// The directory of the app's bundle.
    pub bundle: &'a Path,
    pub layer_store: &'a Path,
}

/// All that is needed to write an app's bundle and to start the app.
pub struct PreparedBundle {
    pub spec: Spec,
    /// The message that tells the stage1 to start the app.
    pub start: protocol::App,
    pub identity: Identity,
    /// The SELinux label for the volumes that ask to be relabelled.
    pub files_label: Option<String>,
}

impl Builder {
    /// Finds out which capabilities and security modules this machine has.
    pub fn new(policy: Policy) -> Result<Self> {
        Ok(Self {
            capabilities: AvailableCapabilities::probe()?,
            seccomp: seccomp::Cache::new(policy.seccomp_dialect),
            apparmor: apparmor::AppArmor::probe(),
            selinux: selinux::SeLinux::probe(policy.label_all)?,
            policy,
        })
    }

    /// Converts an app's limits to the OCI form.
    ///
    /// A limit whose controller is not delegated to a rootless daemon is an error, unless the
    /// operator has chosen to ignore such limits.
    pub fn limits(&self, requested: &Resources) -> Result<LinuxResources> {
        let mut requested = requested.clone();
        if self.policy.has(Quirk::IgnoreHugepageLimits) {
            requested.hugepages.clear();
        }

        let Some(delegated) = &self.policy.delegated_controllers else {
            return resources::to_oci(&requested);
        };
        let (enforceable, missing_controller) = resources::enforceable(&requested, delegated);
        if let Some(controller) = missing_controller
            && !self.policy.ignore_limits
        {
            bail_with_code!(
                FailedPrecondition,
                "its limits need the {controller} controller, which is not delegated to this \
                 user; see --ignore-limits"
            );
        }
        resources::to_oci(&enforceable)
    }

    /// Checks a request, and builds the app's spec and start message. The caller writes the bundle.
    pub fn build(&self, request: &Request<'_>) -> Result<PreparedBundle> {
        let app = &check_flavour::app(request.app, request.flavour)?;
        let request = &Request { app, ..*request };
        let Request { pod, image, .. } = *request;
        let security = &app.security;
        if security.privileged && !pod.privileged && !app.pod_is_privileged {
            bail_with_code!(InvalidArgument, "a privileged app needs a privileged pod");
        }

        let identity = user::resolve(security, &image.run.user, image.accounts()?)?;
        let capabilities = self.grant_capabilities(request)?;
        let filter = if security.privileged {
            None
        } else {
            self.seccomp
                .filter(&security.seccomp, &capabilities.bounding)?
        };
        let environment =
            environment::build(app, &image.run, &pod.effective_hostname(), &identity.home)?;
        let mounts = mounts::build(request)?;

        let (mut spec, files_label) = self.base_spec(
            request,
            &identity,
            &capabilities,
            environment.text,
            mounts.list,
        )?;
        cdi::inject(&mut spec, request, &self.policy.cdi_dirs)?;
        unprivileged::adapt(&mut spec, request, &identity)?;

        let (seccomp, seccomp_flags) = match filter {
            Some(filter) => (filter.program.clone(), filter.flags),
            None => (Vec::new(), 0),
        };
        // A CDI device may have replaced the default entry for `HOME`.
        let finds_home = environment
            .default_home_entry
            .is_some_and(|entry| has_env_entry(&spec, &entry));
        let start = protocol::App {
            id: request.id.into(),
            bundle: disk::to_text(request.bundle),
            layer_store: disk::to_text(request.layer_store),
            layers: layer_names(image),
            sources: mounts.sources,
            implied_mounts: mounts.implied,
            remounts_volumes: self.policy.has(Quirk::RemountReadOnlyVolumes),
            seccomp,
            seccomp_flags,
            finds_home,
            raw_env: environment.raw,
            log: start::log(pod, app)?,
            emulate_mknod: self.policy.emulate_mknod && pod.namespaces.users.is_some(),
            has_root: false,
            attach: None,
            has_hooks: spec.hooks().is_some(),
            stdin: app.stdin,
            stdin_once: app.stdin_once,
            terminal: app.terminal,
            stop_signal: start::stop_signal(request),
            grace_seconds: start::grace_seconds(app),
            pid_target: start::pid_target(app),
        };
        Ok(PreparedBundle {
            spec,
            start,
            identity,
            files_label,
        })
    }

    /// Chooses the app's capabilities, and warns of each name that stands for none.
    fn grant_capabilities(&self, request: &Request<'_>) -> Result<GrantedCapabilities> {
        let available = if request.uses_host_kernel() {
            &self.capabilities
        } else {
            &AvailableCapabilities::all()
        };
        let ignore_prefixed_drops = self.policy.has(Quirk::IgnorePrefixedDrops);
        let granted = available.grant(&request.app.security, ignore_prefixed_drops)?;

        for name in &granted.unknown {
            request.warn(&format!(
                "there is no capability {name:?}, so it is ignored; names have no CAP_ in front"
            ));
        }
        Ok(granted)
    }
}

impl Request<'_> {
    fn uses_host_kernel(&self) -> bool {
        self.flavour.has(Feature::HostKernel)
    }

    /// Logs a mistake in a pod or an image that does not keep the app from running.
    fn warn(&self, mistake: &str) {
        let line = format!(
            "create app {} in pod {}: {mistake}",
            self.app.name.name, self.pod.name
        );
        tracing::warn!("{}", text::printable(&line));
    }
}

fn has_env_entry(spec: &Spec, entry: &String) -> bool {
    spec.process()
        .iter()
        .flat_map(|process| process.env())
        .any(|entries| entries.contains(entry))
}

fn layer_names(image: &Image) -> Vec<String> {
    image
        .layers
        .iter()
        .map(|layer| Layer::name(&layer.chain_id))
        .collect()
}
