//! Stacks an image's layers with overlayfs.

use std::ffi::CString;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result};
use linux::paths::{open_dir, open_subdir};
use linux::users::UserNamespace;
use protocol::{bail_with_code, bundle};
use rustix::fs::{Mode, StatVfsMountFlags, fstatvfs, mkdirat};
use rustix::mount::{MountFlags, mount};

use super::RootDevices;
use super::pod_mounts::{AppMounts, ROOT};

/// Options that keep whole files and directories in the writable layer, whatever the kernel's
/// default. The layer can then be measured and exported.
const PLAIN_FILES: &str = ",metacopy=off,redirect_dir=nofollow";
/// The most layers that overlayfs can stack.
pub const MAX_LAYERS: usize = 500;

/// Mounts the overlays of one app: its root, and its image volumes.
pub struct Overlays<'a> {
    app_mounts: &'a AppMounts,
    /// `/proc/self/fd`. The mount options must fit in a page, so each layer is named by its
    /// descriptor's number in this directory.
    descriptors: OwnedFd,
    /// An empty directory. It stands in where overlayfs wants more lower layers than there are. As
    /// the top layer, it gives `/` a plain mode and owner.
    empty: OwnedFd,
    /// The SELinux label as a mount option with its leading comma, or else empty.
    label: String,
    users: Option<&'a UserNamespace>,
}

impl<'a> Overlays<'a> {
    /// Prepares to mount. `descriptors` is a handle on `/proc/self/fd`.
    pub fn new(
        app_mounts: &'a AppMounts,
        descriptors: OwnedFd,
        label: Option<&str>,
        users: Option<&'a UserNamespace>,
    ) -> Result<Self> {
        let label = label
            .map(|label| format!(",context=\"{label}\""))
            .unwrap_or_default();
        Ok(Self {
            app_mounts,
            descriptors,
            label,
            users,
            empty: make_dir(&app_mounts.bundle, bundle::ROOTFS)?,
        })
    }

    /// Mounts `layers` under the app's writable layer, and returns the mount. That layer is thrown
    /// away with the app, so it is `volatile`: unmounting it syncs nothing.
    pub fn mount_writable(&self, layers: &[String], devices: RootDevices) -> Result<OwnedFd> {
        let mut lower = self.open_top_first(layers)?;
        if lower.is_empty() {
            lower.push(self.empty.try_clone()?);
        }

        let upper = make_dir(&self.app_mounts.bundle, bundle::UPPER)?;
        let work = make_dir(&self.app_mounts.bundle, bundle::WORK)?;
        // The upper directory becomes the app's `/`, which belongs to root and has mode 0755.
        // Archives often have another mode for it by accident.
        self.give_to_root(&upper)?;

        let options = format!(
            ",upperdir={},workdir={},volatile{PLAIN_FILES}",
            upper.as_raw_fd(),
            work.as_raw_fd()
        );
        let flags = match devices {
            RootDevices::Allowed => MountFlags::empty(),
            RootDevices::Denied => MountFlags::NODEV,
        };
        let root = self.mount(&lower, flags, &options)?;

        // If overlayfs cannot write, it mounts read-only without an error, and says why only in the
        // kernel's log.
        if fstatvfs(&root)?.f_flag.contains(StatVfsMountFlags::RDONLY) {
            bail_with_code!(
                Unknown,
                "overlayfs cannot set up the writable layer; the disk may be full"
            );
        }
        Ok(root)
    }

    /// Mounts `layers` for an image volume, and returns the mount.
    pub fn mount_read_only(&self, layers: &[String]) -> Result<OwnedFd> {
        self.give_to_root(&self.empty)?;
        if layers.is_empty() {
            return Ok(self.empty.try_clone()?);
        }
        let mut lower = self.open_top_first(layers)?;
        if lower.len() < MAX_LAYERS {
            lower.insert(0, self.empty.try_clone()?);
        }
        self.mount(&lower, MountFlags::RDONLY | MountFlags::NODEV, "")
    }

    /// Gives `dir` to the root of the pod's user namespace, if it has one.
    fn give_to_root(&self, dir: &OwnedFd) -> Result<()> {
        if let Some(users) = self.users {
            users
                .give_to_root(dir)
                .context("give / to the pod's root")?;
        }
        Ok(())
    }

    fn open_top_first(&self, layers: &[String]) -> Result<Vec<OwnedFd>> {
        if layers.len() > MAX_LAYERS {
            bail_with_code!(
                FailedPrecondition,
                "the image has {} layers, and the kernel mounts at most {MAX_LAYERS}",
                layers.len()
            );
        }

        let mut opened = Vec::new();
        for name in layers.iter().rev() {
            let layer = open_subdir(&self.app_mounts.layers, name)
                .with_context(|| format!("open the layer {name}"))?;
            opened.push(layer);
        }
        Ok(opened)
    }

    /// Mounts an overlay on `ROOT`. It covers any earlier one, so the caller must have copied that.
    fn mount(&self, lower: &[OwnedFd], flags: MountFlags, more_options: &str) -> Result<OwnedFd> {
        let lower: Vec<_> = lower
            .iter()
            .map(|layer| layer.as_raw_fd().to_string())
            .collect();
        let attributes = if linux::users::is_rootless() {
            ",userxattr"
        } else {
            ""
        };
        let options = CString::new(format!(
            "lowerdir={},index=off{attributes}{more_options}{}",
            lower.join(":"),
            self.label
        ))?;

        rustix::process::fchdir(&self.descriptors)?;
        let mounted = mount("overlay", ROOT, "overlay", flags, options.as_c_str());
        rustix::process::chdir("/")?;
        mounted.context("mount an overlay")?;
        Ok(open_dir(Path::new(ROOT))?)
    }
}

/// Opens the directory `name` in `parent`, and creates it first if it cannot be opened.
pub(super) fn make_dir(parent: &OwnedFd, name: &str) -> Result<OwnedFd> {
    if let Ok(dir) = open_subdir(parent, name) {
        return Ok(dir);
    }
    let action = || format!("create the directory {name}");
    mkdirat(parent, name, Mode::from_raw_mode(0o755)).with_context(action)?;
    open_subdir(parent, name).with_context(action)
}
