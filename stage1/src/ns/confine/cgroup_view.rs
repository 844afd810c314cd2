//! The cgroup filesystems that an app sees.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result};
use linux::cgroup::Cgroup;
use linux::mounts::{self, Options};
use linux::paths::{self, Kind};
use linux::sys::mount::Change;
use oci_spec::runtime::{LinuxNamespaceType, Spec};
use protocol::oci;
use rustix::fs;

/// What the app sees at `/sys/fs/cgroup`. These are copies of the host's mounts: mounting v2 afresh from the host's
/// cgroup namespace would reset its options, such as `nsdelegate`, for the whole machine.
pub enum CgroupView {
    Unified(OwnedFd),
    /// Each with the name of its directory.
    Several(Vec<(String, OwnedFd)>),
}

impl CgroupView {
    pub fn open(cgroup: &Cgroup, spec: &Spec) -> Result<Self> {
        // An app in the host's cgroup namespace finds itself by the full path in /proc/self/cgroup.
        let whole = cgroup.is_unified() && !oci::makes(spec, LinuxNamespaceType::Cgroup);
        let mut views = Vec::new();
        // Beside v1, the v2 tree only tracks processes and filters devices. That is not the app's to see or change.
        for hierarchy in cgroup
            .hierarchies()
            .iter()
            .filter(|hierarchy| cgroup.is_unified() || !hierarchy.v2)
        {
            let dir = if whole {
                hierarchy.mount_point.clone().into()
            } else {
                cgroup.dir_in(hierarchy)
            };
            let view = mounts::copy_private(&dir)
                .with_context(|| format!("open the cgroup {}", dir.display()))?;
            if cgroup.is_unified() {
                return Ok(Self::Unified(view));
            }
            views.push((
                hierarchy
                    .mount_point
                    .rsplit('/')
                    .next()
                    .unwrap_or_default()
                    .to_owned(),
                view,
            ));
        }
        Ok(Self::Several(views))
    }

    /// For a user namespace, which owns no cgroup and so has no use for writing.
    pub fn read_only_trees(&mut self) -> Result<Vec<&mut OwnedFd>> {
        let trees = match self {
            Self::Unified(view) => vec![view],
            Self::Several(views) => views.iter_mut().map(|(_, view)| view).collect(),
        };
        trees
            .iter()
            .try_for_each(|tree| Change::read_only().apply(tree))?;
        Ok(trees)
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        match self {
            Self::Unified(view) => vec![view.as_fd()].into_iter(),
            Self::Several(views) => views
                .iter()
                .map(|(_, view)| view.as_fd())
                .collect::<Vec<_>>()
                .into_iter(),
        }
    }

    /// Returns the directory that holds v1's hierarchies if it is to be read-only. The caller makes it so once the volumes
    /// have their mount points.
    pub fn attach(&self, target: &OwnedFd, options: &Options<'_>) -> Result<Option<OwnedFd>> {
        let views = match self {
            Self::Unified(view) => {
                options.apply(view)?;
                mounts::attach(view, target)?;
                return Ok(None);
            }
            Self::Several(views) => views,
        };
        let top = Options::parse(["nosuid", "nodev", "noexec", "mode=755"]).create("tmpfs")?;
        mounts::attach(&top, target)?;
        for (name, view) in views {
            options.apply(view)?;
            mounts::attach(view, paths::ensure(&top, Path::new(name), Kind::Directory)?)?;
            for controller in name.split(',').filter(|controller| controller != name) {
                fs::symlinkat(name, &top, controller)?;
            }
        }
        Ok(options.is_read_only().then_some(top))
    }
}
