//! Says where the cgroups of a pod's supervisor and apps are.

use std::collections::BTreeSet;

use anyhow::Result;
use linux::cgroup::{Cgroup, SUPERVISOR};
use protocol::capability::CGROUP_NAMES;
use serde::{Deserialize, Serialize};

use super::Pod;
use crate::flavour::{Feature, FlavourInfo};
use crate::request::PodConfig;
use crate::support::{disk, id};

/// The setting that chooses where an app's cgroup is.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum CgroupLayout {
    /// In the pod's unit, so that systemd shows the app and ends it with the pod
    #[default]
    Nested,
    /// Beside the pod's unit, under the name that containerd would give it
    Flat,
}

impl CgroupLayout {
    /// Returns whether a new pod gets the flat layout. That needs a cgroup of kubelet's to hold the
    /// pod's together, and apps that have cgroups on the host.
    pub(super) fn is_flat_for(self, pod: &PodConfig, flavour: &FlavourInfo) -> bool {
        self == Self::Flat && pod.has_cgroup_parent() && flavour.has(Feature::HostKernel)
    }
}

impl Pod {
    /// Returns the cgroup that has the pod's limits and is charged for its volumes in memory. That
    /// is kubelet's cgroup for the pod, if there is one.
    pub(super) fn outer_cgroup(&self) -> Cgroup {
        if self.config.has_cgroup_parent() {
            self.cgroup.parent()
        } else {
            self.cgroup.clone()
        }
    }

    /// Returns the supervisor's cgroup. It is named by the pod's ID, so that cAdvisor takes it for
    /// that of a pause container.
    pub(super) fn supervisor_cgroup(&self) -> Cgroup {
        if self.takes_cgroup_names() {
            self.cgroup.child(&self.id)
        } else {
            self.cgroup.child(SUPERVISOR)
        }
    }

    /// Returns the cgroup of one of the pod's apps.
    pub(super) fn app_cgroup(&self, app_id: &str) -> Cgroup {
        if self.flat_cgroups && self.takes_cgroup_names() {
            self.flat_cgroup(app_id)
        } else {
            self.cgroup.child(app_id)
        }
    }

    /// Returns the cgroups that the pod's apps may have outside the pod's own. That includes apps
    /// whose records could not be read. This reads the disk.
    pub(super) fn outside_cgroups(&self) -> Result<Vec<Cgroup>> {
        if !self.flat_cgroups {
            return Ok(Vec::new());
        }
        let mut ids: BTreeSet<_> = self.apps().iter().map(|app| app.id.clone()).collect();
        let bundles = match disk::list(&self.apps_dir()) {
            // A damaged pod must still be able to stop.
            Err(error) if disk::is_damage(&error) => Vec::new(),
            listed => listed?,
        };
        for bundle in bundles {
            ids.insert(disk::name(&bundle).into());
        }
        ids.retain(|name| id::is_valid(name));
        Ok(ids.iter().map(|app_id| self.flat_cgroup(app_id)).collect())
    }

    /// Returns how many processes the pod has on the host. This reads files, so it blocks.
    pub(super) fn count_processes(&self) -> Result<u64> {
        let mut count = self.cgroup.members()?.len();
        for cgroup in self.outside_cgroups()? {
            count += cgroup.members()?.len();
        }
        Ok(count as u64)
    }

    /// Agents know these two names from containerd: one under systemd, and one without it.
    fn flat_cgroup(&self, app_id: &str) -> Cgroup {
        let parent = self.cgroup.parent();
        if self.cgroup_path.ends_with(".service") {
            parent.child(&format!("cri-containerd-{app_id}.scope"))
        } else {
            parent.child(app_id)
        }
    }

    fn takes_cgroup_names(&self) -> bool {
        let supervisor = self.supervisor_info.get();
        supervisor.is_some_and(|info| info.capabilities.iter().any(|name| name == CGROUP_NAMES))
    }
}
