//! Builds an app's root and opens its volumes.
//!
//! This runs on the host in a forked helper, because any path that it touches may hang. It leaves
//! that helper in a mount namespace of its own.

pub mod handover;
mod overlay;
mod pod_mounts;
mod seed;
mod volume;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result};
use linux::cgroup::devices::allows_everything;
use linux::mounts::{self, Options};
use linux::paths;
use linux::sys::mount::Change;
use linux::users::UserNamespace;
use oci_spec::runtime::{LinuxNamespaceType, Mount, Spec};
pub use overlay::MAX_LAYERS;
pub use pod_mounts::{HANDOVER, PodMountNamespace, SHARE};
use protocol::error::{Code, ContextWithCode};
use protocol::{App, bundle, oci, source};
use rustix::mount::MountAttrFlags;

use self::overlay::Overlays;

/// An app's root and volumes, before the volumes are mounted in the root.
pub struct Tree {
    /// The root. It is attached, and nothing is mounted in it yet.
    pub root: OwnedFd,
    /// For each of the spec's mounts, the detached tree that goes there, if it is a volume.
    pub volumes: Vec<Option<OwnedFd>>,
}

impl Tree {
    /// Returns the descriptors of the volumes and the root.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.volumes
            .iter()
            .flatten()
            .chain([&self.root])
            .map(AsFd::as_fd)
    }
}

/// Whether an image's device nodes can be opened, in the app's root and in its `VOLUME`s.
#[derive(Clone, Copy, PartialEq)]
pub enum RootDevices {
    /// The app's cgroup decides which ones.
    Allowed,
    /// None can. This is for a root that is served to a guest, since the file server has no such
    /// cgroup.
    Denied,
}

/// Mounts the app's root in a new copy of `pod_mounts`, and opens its volumes. Calls `step` before
/// each action that might hang.
pub fn assemble(
    app: &App,
    spec: &Spec,
    pod_mounts: &PodMountNamespace,
    users: Option<&UserNamespace>,
    devices: RootDevices,
    step: impl Fn(&str),
) -> Result<Tree> {
    let spec_mounts = oci::mounts(spec);

    // The host's volumes are opened in the host's own namespace. Otherwise nothing that is mounted
    // in them could propagate back to it.
    let mut volumes = Vec::new();
    for mount in spec_mounts {
        volumes.push(open_host_volume(app, mount, users, &step)?);
    }

    step("assemble the root filesystem");
    let descriptors = paths::open_dir("/proc/self/fd").context("open /proc/self/fd")?;
    let given_root = if app.has_root {
        Some(copy_given_root(app).context("open the root filesystem")?)
    } else {
        None
    };
    let app_mounts = pod_mounts.enter(app, users)?;
    let overlays = Overlays::new(&app_mounts, descriptors, oci::mount_label(spec), users)?;

    // Image volumes come before the root, because each overlay is mounted in the same place.
    fill_volumes(app, spec_mounts, &mut volumes, |source, _| match source {
        source::Kind::PodShm(_) => Ok(Some(mounts::copy_private(pod_mounts::SHM)?)),
        source::Kind::Image(image) => {
            open_image_volume(&overlays, &image.layers, &image.sub_path).map(Some)
        }
        source::Kind::SeededDirectory(_) => Ok(None),
    })?;

    let root = match given_root {
        Some(root) => attach_given_root(root, paths::open_dir(pod_mounts::ROOT)?),
        None => overlays.mount_writable(&app.layers, devices),
    };
    let root = root.context("mount the root filesystem")?;

    // Seeded directories come after the root, because their files are copied from it.
    fill_volumes(app, spec_mounts, &mut volumes, |source, mount| {
        let source::Kind::SeededDirectory(name) = source else {
            return Ok(None);
        };
        let seeded = seed::directory(&app_mounts.bundle, name, &root, mount.destination(), users)?;
        if devices == RootDevices::Denied {
            Change::flags(MountAttrFlags::MOUNT_ATTR_NODEV, MountAttrFlags::empty())
                .apply(&seeded)?;
        }
        Ok(Some(seeded))
    })?;

    // Others can see the app's process as soon as it exists, unless it has its own PID namespace.
    if !oci::makes(spec, LinuxNamespaceType::Pid) {
        app_mounts.hide_store()?;
    }
    Ok(Tree { root, volumes })
}

/// Opens the path of the host that `mount` binds. Returns `None` for any other kind of mount.
fn open_host_volume(
    app: &App,
    mount: &Mount,
    users: Option<&UserNamespace>,
    step: impl Fn(&str),
) -> Result<Option<OwnedFd>> {
    let Some(path) = mount.source() else {
        return Ok(None);
    };
    if !oci::is_bind(mount) || oci::described_source(app, mount).is_some() {
        return Ok(None);
    }
    let options = Options::of(mount).writable_if(app.remounts_volumes);
    volume::open(path, &options, users, step).map(Some)
}

/// Calls `open` for each mount that has a described source. Each tree that it returns gets the
/// mount's options, and goes into the mount's place in `volumes`.
fn fill_volumes(
    app: &App,
    spec_mounts: &[Mount],
    volumes: &mut [Option<OwnedFd>],
    open: impl Fn(&source::Kind, &Mount) -> Result<Option<OwnedFd>>,
) -> Result<()> {
    for (mount, volume) in spec_mounts.iter().zip(volumes) {
        let Some(source) = oci::described_source(app, mount) else {
            continue;
        };
        let action = || format!("prepare the volume for {}", mount.destination().display());
        if let Some(tree) = open(source, mount).with_context(action)? {
            Options::of(mount).apply(&tree).with_context(action)?;
            *volume = Some(tree);
        }
    }
    Ok(())
}

/// Mounts an image's layers, and returns a detached copy of `sub_path` in them.
fn open_image_volume(
    overlays: &Overlays<'_>,
    layers: &[String],
    sub_path: &str,
) -> Result<OwnedFd> {
    let image = overlays.mount_read_only(layers)?;
    let part = paths::resolve(&image, Path::new(sub_path))
        .context_with_code(Code::InvalidArgument, || {
            format!("find {sub_path} in the image")
        })?;
    Ok(mounts::copy_tree(part)?)
}

/// Returns a detached copy of a root that is mounted in the bundle already, as it is in a guest.
fn copy_given_root(app: &App) -> std::io::Result<OwnedFd> {
    let rootfs = paths::open_dir(Path::new(&app.bundle).join(bundle::ROOTFS))?;
    mounts::copy_tree(rootfs)
}

fn attach_given_root(root: OwnedFd, target: OwnedFd) -> Result<OwnedFd> {
    mounts::attach(&root, target)?;
    Ok(root)
}

/// Returns whether the spec has a rule that allows every device, as a privileged app's has.
pub fn may_use_any_device(spec: &Spec) -> bool {
    oci::device_rules(spec).iter().any(allows_everything)
}
