//! Creates and enters the pod's own mount namespace.
//!
//! Its root is a read-only tmpfs with the pod's `/dev/shm` and a few empty directories. Each app's
//! namespace starts as a copy of it, so starting an app costs the same however many mounts the host
//! has.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result};
use linux::mount_table;
use linux::mounts::{self, Options};
use linux::paths::{Kind, ensure, open_dir, open_subdir};
use linux::sys::mount::Change;
use linux::users::{UserNamespace, idmap, is_rootless};
use nix::sched::{CloneFlags, setns, unshare};
use protocol::App;
use rustix::fs::{Mode, OFlags, mkdirat, openat};
use rustix::mount::{MountPropagationFlags, UnmountFlags, mount_change, unmount};

/// The pod's `/dev/shm`.
pub(super) const SHM: &str = "/shm";
/// Where an app's root is mounted, in the app's copy of the namespace.
pub(super) const ROOT: &str = "/root";
/// The directory that is shared with a guest. Mounts below it reach every copy of the namespace.
pub const SHARE: &str = "/share";
/// Where a helper attaches mounts for a moment, to hand them to a user namespace or a guest.
pub const HANDOVER: &str = "/handover";
/// Where the mounts from [`visible_kernel_mounts`] are attached.
const KERNEL_MOUNTS: &str = "/kernel";
const LAYERS: &str = "/layers";
const BUNDLE: &str = "/bundle";

/// A handle on the pod's mount namespace, which keeps it alive.
pub struct PodMountNamespace {
    namespace: File,
    shm: OwnedFd,
}

/// The layer store and the app's bundle, as mounted in the namespace that the helper has entered.
/// overlayfs takes layers from no other namespace.
pub(super) struct AppMounts {
    pub layers: OwnedFd,
    pub bundle: OwnedFd,
}

impl PodMountNamespace {
    /// Creates the namespace, and leaves the caller in the host's. `scratch` is any directory to
    /// mount on, and the host never sees that mount.
    pub fn create(
        scratch: &Path,
        label: Option<&str>,
        users: Option<&UserNamespace>,
    ) -> Result<Self> {
        let own_namespaces = open_dir("/proc/self/ns").context("open /proc/self/ns")?;
        let host = current_namespace(&own_namespaces)?;
        unshare(CloneFlags::CLONE_NEWNS).context("create the pod's mount namespace")?;

        // The caller returns to the host's namespace even if this fails.
        let created = populate(scratch, label, users)
            .and_then(|()| Self::open_current(&own_namespaces))
            .context("set up the pod's mount namespace");
        setns(host, CloneFlags::CLONE_NEWNS).context("return to the host's mount namespace")?;
        created
    }

    fn open_current(own_namespaces: &OwnedFd) -> Result<Self> {
        Ok(Self {
            namespace: current_namespace(own_namespaces)?,
            shm: open_dir(SHM)?,
        })
    }

    /// Returns the pod's `/dev/shm`.
    pub fn shm(&self) -> BorrowedFd<'_> {
        self.shm.as_fd()
    }

    /// Mounts a tmpfs on [`SHARE`]. Returns it, and a detached read-only view of it. Mounts that
    /// are made in the share also appear in the view.
    pub fn create_share(&self) -> Result<(OwnedFd, OwnedFd)> {
        let host = File::open("/proc/self/ns/mnt")?;
        setns(&self.namespace, CloneFlags::CLONE_NEWNS)?;
        let created = mount_share();
        setns(host, CloneFlags::CLONE_NEWNS).context("return to the host's mount namespace")?;
        created
    }

    /// Moves the caller into this namespace, with an empty, read-only directory as its root.
    pub fn enter_empty_root(&self) -> Result<()> {
        setns(&self.namespace, CloneFlags::CLONE_NEWNS)
            .context("enter the pod's mount namespace")?;
        rustix::process::chroot(ROOT)
            .and_then(|()| rustix::process::chdir("/"))
            .context("enter an empty root")
    }

    /// Moves the caller into a new copy of this namespace, and mounts the layer store and the app's
    /// bundle there.
    pub(super) fn enter(&self, app: &App, users: Option<&UserNamespace>) -> Result<AppMounts> {
        let copy = |path: &str| mounts::copy_private(path).with_context(|| format!("open {path}"));
        let app_mounts = AppMounts {
            layers: copy(&app.layer_store)?,
            bundle: copy(&app.bundle)?,
        };
        if let Some(users) = users {
            idmap(&app_mounts.layers, users).context("map the IDs of the image's layers")?;
        }

        setns(&self.namespace, CloneFlags::CLONE_NEWNS)
            .context("enter the pod's mount namespace")?;
        unshare(CloneFlags::CLONE_NEWNS).context("create the app's mount namespace")?;

        mounts::attach(&app_mounts.layers, open_dir(LAYERS)?).context("attach the layers")?;
        mounts::attach(&app_mounts.bundle, open_dir(BUNDLE)?).context("attach the bundle")?;
        Ok(app_mounts)
    }
}

impl AsFd for PodMountNamespace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.namespace.as_fd()
    }
}

impl AppMounts {
    /// Unmounts the layer store and the bundle. This puts other images' layers and the daemon's
    /// records out of reach now, rather than at the pivot.
    pub fn hide_store(&self) -> Result<()> {
        for dir in [LAYERS, BUNDLE] {
            unmount(dir, UnmountFlags::DETACH).context("detach the store")?;
        }
        Ok(())
    }
}

/// Opens the caller's mount namespace. `own_namespaces` is a handle on `/proc/self/ns`.
fn current_namespace(own_namespaces: &OwnedFd) -> Result<File> {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    Ok(openat(own_namespaces, "mnt", flags, Mode::empty())?.into())
}

fn mount_share() -> Result<(OwnedFd, OwnedFd)> {
    let share = Options::parse(["nosuid", "nodev", "mode=755"]).create("tmpfs")?;
    mounts::attach(&share, open_dir(SHARE)?)?;
    Change::propagation(MountPropagationFlags::SHARED).apply(&share)?;

    let view = mounts::copy_tree(&share)?;
    Change::read_only().apply(&view)?;
    Ok((share, view))
}

/// Returns detached mounts of sysfs and procfs. A user namespace may mount one of those only where
/// another is fully visible already. Apps lose these mounts at the pivot.
fn visible_kernel_mounts() -> Result<Vec<OwnedFd>> {
    let mut found = vec![Options::parse([]).create("sysfs")?];
    if !is_rootless() {
        found.push(Options::parse([]).create("proc")?);
        return Ok(found);
    }

    // Without root, no procfs can be made for the host's PIDs, so any of the host's own may have to
    // do.
    for mount in mount_table::read()? {
        if mount.filesystem == "proc"
            && let Ok(copy) = open_dir(&mount.point).and_then(mounts::copy_tree)
        {
            found.push(copy);
        }
    }
    Ok(found)
}

/// Builds the root of the caller's new mount namespace on `scratch`, and pivots into it.
fn populate(scratch: &Path, label: Option<&str>, users: Option<&UserNamespace>) -> Result<()> {
    mount_change(
        "/",
        MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
    )?;
    let kernel_mounts = if users.is_some() || is_rootless() {
        visible_kernel_mounts().context("find /proc and /sys")?
    } else {
        Vec::new()
    };

    let root = Options::parse(["nosuid", "nodev", "noexec", "mode=755"]).create("tmpfs")?;
    mounts::attach(&root, open_dir(scratch)?)?;
    for dir in [SHM, ROOT, LAYERS, BUNDLE, HANDOVER, SHARE] {
        mkdirat(&root, &dir[1..], Mode::from_raw_mode(0o755))?;
    }

    if label.is_some() {
        // This becomes the root of the pod's init, which the apps can look at through /proc/1.
        let empty = Options::parse(["ro", "nosuid", "nodev", "noexec", "mode=755"])
            .labelled(label)
            .create("tmpfs")?;
        mounts::attach(empty, open_subdir(&root, &ROOT[1..])?)?;
    }

    let shm = Options::parse(["nosuid", "nodev", "noexec", "mode=1777", "size=65536k"])
        .labelled(label)
        .create("tmpfs")?;
    if let Some(users) = users {
        users.give_to_root(&shm)?;
    }
    mounts::attach(shm, open_subdir(&root, &SHM[1..])?)?;

    for (index, mount) in kernel_mounts.iter().enumerate() {
        let path = Path::new(KERNEL_MOUNTS).join(index.to_string());
        mounts::attach(mount, ensure(&root, &path, Kind::Directory)?)?;
    }

    Change::read_only().apply(&root)?;
    Ok(mounts::pivot_into(root)?)
}
