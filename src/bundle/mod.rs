//! Builds the OCI runtime spec that a stage1 runs, from a request and an image. A request that
//! cannot be honoured is refused here, before anything is created.
//!
//! The spec is the one description of an app. It is built in four stages, each with its own folder:
//!
//! 1. `base` translates the request and the image into a spec.
//! 2. `adjust` changes that spec, for CDI devices, hooks, NRI plugins and user namespaces.
//! 3. `validate` checks the final spec, and rejects what a stage1 would ignore.
//! 4. `derive` makes the start message and the reported identity from the final spec.
//!
//! `draft` runs the stages in that order.

mod adjust;
mod base;
pub mod check_flavour;
mod derive;
mod draft;
pub mod pod_file;
mod policy;
mod seccomp;
pub mod selinux;
pub mod signal;
pub mod sysctl;
#[cfg(test)]
mod tests;
mod validate;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

pub use adjust::hooks::count_files as count_hook_files;
pub use adjust::unprivileged;
use anyhow::Result;
pub use base::apparmor::try_parser as try_apparmor;
pub use base::capabilities;
pub use base::ulimits::Ulimit;
pub use base::user::{Identity, resolve as resolve_user};
pub use draft::Draft;
use oci_spec::runtime::{LinuxResources, Spec};
pub use policy::{LogLimits, Policy, Quirk};
use protocol::bail_with_code;
pub use seccomp::Dialect as SeccompDialect;

use self::base::{apparmor, resources};
use self::capabilities::AvailableCapabilities;
use crate::flavour::{Feature, FlavourInfo};
use crate::image::{Image, Layer};
use crate::request::{AppConfig, PodConfig, Resources};
use crate::support::text;

/// Builds the bundles of apps. It knows what this machine can do, and keeps the seccomp programs
/// that it has compiled.
pub struct Builder {
    capabilities: AvailableCapabilities,
    seccomp: seccomp::Cache,
    apparmor: apparmor::AppArmor,
    pub selinux: selinux::SeLinux,
    /// Whether the daemon's root user is not the host's.
    is_rootless: bool,
    policy: Policy,
}

/// Everything that goes into one app's spec.
#[derive(Clone, Copy)]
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
    /// The app's cgroup, relative to each hierarchy.
    pub cgroup: &'a str,
    /// What the pod's supervisor has reported. A supervisor of release 0.1.0 reports nothing.
    pub shared_paths: &'a protocol::SharedPaths,
    /// The PID of the pod's supervisor, or `None` if it has not answered since the daemon started.
    pub supervisor_pid: Option<i32>,
    /// The PID on the host of the app whose PID namespace this one joins, if it has one there.
    pub target_pid: Option<i32>,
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
    /// The app's limits, which NRI plugins may have changed.
    pub resources: Resources,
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
            selinux: selinux::SeLinux::probe(policy.selinux)?,
            is_rootless: linux::users::is_rootless(),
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

fn layer_names(image: &Image) -> Vec<String> {
    image
        .layers
        .iter()
        .map(|layer| Layer::name(&layer.chain_id))
        .collect()
}
