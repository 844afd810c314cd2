//! Layers, stacked with overlayfs.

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
use super::stage::{ROOT, Site};

/// Whatever the kernel's default, the writable layer then has whole files and directories, and can be measured and exported.
const PLAIN_FILES: &str = ",metacopy=off,redirect_dir=nofollow";
/// overlayfs's limit.
pub const MAX_LAYERS: usize = 500;

pub struct Overlays<'a> {
    site: &'a Site,
    /// `/proc/self/fd`. The options must fit in a page, so each layer is named by its descriptor's number in here.
    descriptors: OwnedFd,
    /// Stands in where overlayfs wants more lower layers than there are. On top, it gives `/` a plain mode and owner.
    empty: OwnedFd,
    /// For SELinux, as a mount option with its comma.
    label: String,
    users: Option<&'a UserNamespace>,
}

impl<'a> Overlays<'a> {
    pub fn new(
        site: &'a Site,
        descriptors: OwnedFd,
        label: Option<&str>,
        users: Option<&'a UserNamespace>,
    ) -> Result<Self> {
        let label = label
            .map(|label| format!(",context=\"{label}\""))
            .unwrap_or_default();
        Ok(Self {
            site,
            descriptors,
            label,
            users,
            empty: make_dir(&site.bundle, bundle::ROOTFS)?,
        })
    }

    /// The writable layer is thrown away with the app, so it is `volatile`: unmounting it syncs nothing.
    pub fn mount_writable(&self, layers: &[String], devices: RootDevices) -> Result<OwnedFd> {
        let mut lower = self.open_top_first(layers)?;
        if lower.is_empty() {
            lower.push(self.empty.try_clone()?);
        }
        let (upper, work) = (
            make_dir(&self.site.bundle, bundle::UPPER)?,
            make_dir(&self.site.bundle, bundle::WORK)?,
        );
        // This becomes the app's `/`, which is root's with mode 0755. Archives often have another mode for it by accident.
        self.give_to_root(&upper)?;
        let options = format!(
            ",upperdir={},workdir={},volatile{PLAIN_FILES}",
            upper.as_raw_fd(),
            work.as_raw_fd()
        );
        let flags = if devices == RootDevices::Allowed {
            MountFlags::empty()
        } else {
            MountFlags::NODEV
        };
        let root = self.mount(&lower, flags, &options)?;
        // It gives no error then, and tells only the kernel's log why.
        if fstatvfs(&root)?.f_flag.contains(StatVfsMountFlags::RDONLY) {
            bail_with_code!(
                Unknown,
                "overlayfs cannot set up the writable layer; the disk may be full"
            );
        }
        Ok(root)
    }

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

    fn give_to_root(&self, dir: &OwnedFd) -> Result<()> {
        if let Some(users) = self.users {
            users.hand_over(dir).context("give / to the pod's root")?;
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
        let open = |name: &String| {
            open_subdir(&self.site.layers, name).with_context(|| format!("open the layer {name}"))
        };
        layers.iter().rev().map(open).collect()
    }

    /// Each overlay covers the one before it, of which the caller has taken a copy by then.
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

pub(super) fn make_dir(parent: &OwnedFd, name: &str) -> Result<OwnedFd> {
    let made = open_subdir(parent, name).or_else(|_| {
        mkdirat(parent, name, Mode::from_raw_mode(0o755)).and_then(|()| open_subdir(parent, name))
    });
    made.with_context(|| format!("create the directory {name}"))
}
