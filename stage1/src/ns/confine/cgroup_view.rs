//! Prepares and mounts the cgroup filesystems that an app sees.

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

/// What the app sees at `/sys/fs/cgroup`. These are copies of the host's mounts. Mounting v2 afresh
/// from the host's cgroup namespace would reset its options, such as `nsdelegate`, for the whole
/// machine.
pub enum CgroupView {
    /// The single hierarchy of cgroup v2.
    Unified(OwnedFd),
    /// The hierarchies of cgroup v1, each with the name of its directory.
    Several(Vec<(String, OwnedFd)>),
}

impl CgroupView {
    /// Makes detached copies of the app's part of each hierarchy.
    pub fn open(cgroup: &Cgroup, spec: &Spec) -> Result<Self> {
        // An app in the host's cgroup namespace finds itself by the full path in
        // /proc/self/cgroup, so it needs the whole tree.
        let shows_whole_tree = cgroup.is_unified() && !oci::makes(spec, LinuxNamespaceType::Cgroup);

        let mut views = Vec::new();
        for hierarchy in cgroup.hierarchies() {
            // Beside v1, the v2 tree only tracks processes and filters devices. The app must not
            // see or change that.
            if hierarchy.v2 && !cgroup.is_unified() {
                continue;
            }

            let dir = if shows_whole_tree {
                hierarchy.mount_point.clone().into()
            } else {
                cgroup.dir_in(hierarchy)
            };
            let view = mounts::copy_private(&dir)
                .with_context(|| format!("open the cgroup {}", dir.display()))?;
            if cgroup.is_unified() {
                return Ok(Self::Unified(view));
            }

            let name = hierarchy.mount_point.rsplit('/').next().unwrap_or_default();
            views.push((name.to_owned(), view));
        }
        Ok(Self::Several(views))
    }

    /// Returns the detached mounts.
    pub fn mounts(&mut self) -> Vec<&mut OwnedFd> {
        match self {
            Self::Unified(view) => vec![view],
            Self::Several(views) => views.iter_mut().map(|(_, view)| view).collect(),
        }
    }

    /// Makes every mount read-only. This is for an app in a user namespace that owns no cgroup, and
    /// so has no use for writing.
    pub fn make_read_only(&mut self) -> Result<()> {
        for tree in self.mounts() {
            Change::read_only().apply(&*tree)?;
        }
        Ok(())
    }

    /// Returns the descriptors that must stay open until the view is attached.
    pub fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        match self {
            Self::Unified(view) => vec![view.as_fd()],
            Self::Several(views) => views.iter().map(|(_, view)| view.as_fd()).collect(),
        }
    }

    /// Mounts the view on `target`. Returns the directory that holds v1's hierarchies if it is to
    /// be read-only. The caller makes it so once the volumes have their mount points.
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
            // A hierarchy such as `cpu,cpuacct` gets a link for each of its controllers.
            for controller in name.split(',').filter(|controller| controller != name) {
                fs::symlinkat(name, &top, controller)?;
            }
        }

        if options.is_read_only() {
            Ok(Some(top))
        } else {
            Ok(None)
        }
    }
}
