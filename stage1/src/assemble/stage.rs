//! The pod's own mount namespace: a read-only tmpfs with the pod's `/dev/shm` and a few empty directories. Each app's
//! namespace starts as a copy of it, so starting an app costs the same however many mounts the host has.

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
use rustix::fs::{Mode, mkdirat};
use rustix::mount::{MountPropagationFlags, UnmountFlags, mount_change, unmount};

pub(super) const SHM: &str = "/shm";
pub(super) const ROOT: &str = "/root";
/// For a guest. Mounts below it reach every copy.
pub const SHARE: &str = "/share";
pub const HANDOVER: &str = "/handover";
const WITNESSES: &str = "/witnesses";
const LAYERS: &str = "/layers";
const BUNDLE: &str = "/bundle";

pub struct Stage {
    namespace: File,
}

/// The app's files, as mounted in the namespace that the helper has entered. overlayfs takes layers from no other.
pub(super) struct Site {
    pub layers: OwnedFd,
    pub bundle: OwnedFd,
}

impl Stage {
    /// `scratch` is any directory to mount on; the host never sees that mount.
    pub fn create(
        scratch: &Path,
        label: Option<&str>,
        users: Option<&UserNamespace>,
    ) -> Result<Self> {
        let proc = open_dir("/proc/self/ns").context("open /proc/self/ns")?;
        let current = || -> Result<File> {
            let flags = rustix::fs::OFlags::RDONLY | rustix::fs::OFlags::CLOEXEC;
            Ok(rustix::fs::openat(&proc, "mnt", flags, Mode::empty())?.into())
        };
        let host = current()?;
        unshare(CloneFlags::CLONE_NEWNS).context("create the pod's mount namespace")?;
        let namespace = furnish(scratch, label, users)
            .and_then(|()| current())
            .context("set up the pod's mount namespace");
        setns(host, CloneFlags::CLONE_NEWNS).context("return to the host's mount namespace")?;
        Ok(Self {
            namespace: namespace?,
        })
    }

    /// Returns the share, and a detached read-only view of it that the mounts made in it reach.
    pub fn create_share(&self) -> Result<(OwnedFd, OwnedFd)> {
        let host = File::open("/proc/self/ns/mnt")?;
        setns(&self.namespace, CloneFlags::CLONE_NEWNS)?;
        let create = || -> Result<_> {
            let share = Options::parse(["nosuid", "nodev", "mode=755"]).create("tmpfs")?;
            mounts::attach(&share, open_dir(SHARE)?)?;
            Change::propagation(MountPropagationFlags::SHARED).apply(&share)?;
            let view = mounts::copy_tree(&share)?;
            Change::read_only().apply(&view)?;
            Ok((share, view))
        };
        let created = create();
        setns(host, CloneFlags::CLONE_NEWNS).context("return to the host's mount namespace")?;
        created
    }

    /// Leaves the calling process with nothing but an empty, read-only directory.
    pub fn enter_void(&self) -> Result<()> {
        setns(&self.namespace, CloneFlags::CLONE_NEWNS)
            .context("enter the pod's mount namespace")?;
        rustix::process::chroot(ROOT)
            .and_then(|()| rustix::process::chdir("/"))
            .context("enter an empty root")
    }

    pub(super) fn enter(&self, app: &App, users: Option<&UserNamespace>) -> Result<Site> {
        let copy = |path: &str| mounts::copy_private(path).with_context(|| format!("open {path}"));
        let site = Site {
            layers: copy(&app.layer_store)?,
            bundle: copy(&app.bundle)?,
        };
        users
            .map(|users| idmap(&site.layers, users))
            .transpose()
            .context("map the IDs of the image's layers")?;
        setns(&self.namespace, CloneFlags::CLONE_NEWNS)
            .context("enter the pod's mount namespace")?;
        unshare(CloneFlags::CLONE_NEWNS).context("create the app's mount namespace")?;
        mounts::attach(&site.layers, open_dir(LAYERS)?).context("attach the layers")?;
        mounts::attach(&site.bundle, open_dir(BUNDLE)?).context("attach the bundle")?;
        Ok(site)
    }
}

impl AsFd for Stage {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.namespace.as_fd()
    }
}

impl Site {
    /// Takes other images' layers and our records out of reach now, rather than at the pivot.
    pub fn hide_store(&self) -> Result<()> {
        [LAYERS, BUNDLE]
            .into_iter()
            .try_for_each(|dir| unmount(dir, UnmountFlags::DETACH))
            .context("detach the store")
    }
}

/// A user namespace may mount a procfs or a sysfs only where one is in full view already. Apps lose these at the pivot.
fn witnesses() -> Result<Vec<OwnedFd>> {
    let mut found = vec![Options::parse([]).create("sysfs")?];
    if !is_rootless() {
        found.push(Options::parse([]).create("proc")?);
        return Ok(found);
    }
    // Without root there is no making one for the host's PIDs, so any of the host's own may have to do.
    for mount in mount_table::read()?
        .iter()
        .filter(|mount| mount.filesystem == "proc")
    {
        found.extend(open_dir(&mount.point).and_then(mounts::copy_tree).ok());
    }
    Ok(found)
}

fn furnish(scratch: &Path, label: Option<&str>, users: Option<&UserNamespace>) -> Result<()> {
    mount_change(
        "/",
        MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
    )?;
    let witnesses = if users.is_some() || is_rootless() {
        witnesses().context("find /proc and /sys")?
    } else {
        Vec::new()
    };
    let root = Options::parse(["nosuid", "nodev", "noexec", "mode=755"]).create("tmpfs")?;
    mounts::attach(&root, open_dir(scratch)?)?;
    for dir in [SHM, ROOT, LAYERS, BUNDLE, HANDOVER, SHARE] {
        mkdirat(&root, &dir[1..], Mode::from_raw_mode(0o755))?;
    }
    let shm = Options::parse(["nosuid", "nodev", "noexec", "mode=1777", "size=65536k"])
        .labelled(label)
        .create("tmpfs")?;
    users.map(|users| users.hand_over(&shm)).transpose()?;
    mounts::attach(shm, open_subdir(&root, &SHM[1..])?)?;
    for (place, witness) in witnesses.iter().enumerate() {
        mounts::attach(
            witness,
            ensure(
                &root,
                &Path::new(WITNESSES).join(place.to_string()),
                Kind::Directory,
            )?,
        )?;
    }
    Change::read_only().apply(&root)?;
    Ok(mounts::pivot_into(root)?)
}
