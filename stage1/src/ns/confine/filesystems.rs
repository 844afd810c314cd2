//! Mounts the kernel's filesystems and the volumes inside an app's root, in the order of its spec,
//! and pivots into the result.

use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Context, Result};
use linux::mount_table;
use linux::mounts::{self, Options};
use linux::paths::{self, Kind};
use linux::sys::mount::Change;
use oci_spec::runtime::{Mount, Spec};
use protocol::error::{Code, ContextWithCode};
use protocol::{App, bail_with_code, oci};
use rustix::fs::{self, AtFlags, Mode, OFlags, ResolveFlags, StatxFlags};
use rustix::io::Errno;
use rustix::mount::MountPropagationFlags as Propagation;

use super::cgroup_view::CgroupView;
use super::report::Reporter;
use crate::assemble::Tree;

/// The only files in `/proc` that a volume may replace. None of them affects confinement. lxcfs
/// replaces most of them, a pod sets its FIPS mode with `fips_enabled`, and CRIU needs
/// `ns_last_pid`.
const REPLACEABLE_IN_PROC: [&str; 11] = [
    "cpuinfo",
    "diskstats",
    "loadavg",
    "meminfo",
    "net/dev",
    "slabinfo",
    "stat",
    "swaps",
    "uptime",
    "sys/crypto/fips_enabled",
    "sys/kernel/ns_last_pid",
];

/// Identifies one place in the tree of mounts, whichever path leads to it.
#[derive(Clone, Copy, PartialEq)]
struct Location {
    mount: u64,
    inode: u64,
}

impl Location {
    fn of(file: &OwnedFd) -> rustix::io::Result<Self> {
        let found = fs::statx(
            file,
            "",
            AtFlags::EMPTY_PATH,
            StatxFlags::MNT_ID | StatxFlags::INO,
        )?;
        Ok(Self {
            mount: found.stx_mnt_id,
            inode: found.stx_ino,
        })
    }

    /// Returns where `path` leads inside `root`, if anywhere.
    fn find(root: &OwnedFd, path: impl AsRef<Path>) -> Option<Self> {
        let file = paths::resolve(root, path.as_ref()).ok()?;
        Self::of(&file).ok()
    }
}

/// Makes all of the spec's mounts. Returns the app's `/dev` if that is a fresh tmpfs, which the
/// caller may fill, rather than a volume.
pub fn mount_all(
    app: &App,
    spec: &Spec,
    tree: &Tree,
    cgroup_view: &CgroupView,
    reporter: &Reporter,
) -> Result<Option<OwnedFd>> {
    let root = &tree.root;
    let mut own_dev = None;
    let mut read_only_later = Vec::new();
    let mut follows_shared_volume = false;

    for (mount, volume) in spec.mounts().iter().flatten().zip(&tree.volumes) {
        let destination = mount.destination();
        let action = format!("mount {}", destination.display());

        if let Some(volume) = volume {
            reporter.step(&action);
            let propagation = Options::of(mount).propagation;
            let attached = if follows_shared_volume {
                let is_implied = is_implied_mount(app, destination);
                attach_after_shared_volume(root, destination, volume, propagation, is_implied)
            } else {
                attach_volume(root, destination, volume)
            };
            attached.with_context(|| action.clone())?;
            follows_shared_volume |= propagation == Propagation::SHARED;
        } else {
            let mounted = mount_kernel_filesystem(root, mount, cgroup_view, oci::mount_label(spec));
            if let Some(dir) = mounted.with_context(|| action.clone())? {
                read_only_later.push(dir);
            }
        }

        if destination == Path::new("/dev") {
            let is_fresh = mount.typ().as_deref() == Some("tmpfs");
            own_dev = if is_fresh {
                Some(paths::resolve(root, destination)?)
            } else {
                None
            };
        } else if let Some(dev) = &own_dev {
            check_dev(root, dev).context(action)?;
        }
    }

    for dir in read_only_later {
        Change::read_only()
            .apply(dir)
            .context("make the cgroups' directory read-only")?;
    }
    Ok(own_dev)
}

/// Makes the finished tree at `root` the root of this mount namespace.
pub fn enter_root(spec: &Spec, root: &OwnedFd) -> Result<()> {
    let ordered = copy_in_order(root).context("put the mounts in order")?;
    mounts::pivot_into(&ordered).context("pivot into the root filesystem")?;
    // Programs that mount things for other pods check that their root is shared.
    if oci::has_shared_root(spec) {
        Change::propagation(Propagation::SHARED)
            .apply_recursively(&ordered)
            .context("make the root shared")?;
    }
    Ok(())
}

/// Covers `root` with a copy in which each mount is younger than its parent, and returns the copy.
/// Since Linux 6.8 `mountinfo` lists mounts by age, and the volumes are older than the root.
/// Storage drivers take the last line that matches a path as its mount, so they would find `/`.
fn copy_in_order(root: &OwnedFd) -> std::io::Result<OwnedFd> {
    let copy = mounts::copy_tree(root)?;
    // The pivot unmounts the original. That must not propagate to the host through a bidirectional
    // volume.
    Change::propagation(Propagation::PRIVATE).apply_recursively(root)?;
    mounts::attach(&copy, root)?;
    Ok(copy)
}

fn is_implied_mount(app: &App, destination: &Path) -> bool {
    app.implied_mounts
        .iter()
        .any(|implied| destination == Path::new(implied))
}

fn attach_volume(root: &OwnedFd, destination: &Path, volume: &OwnedFd) -> Result<()> {
    let target = volume_mount_point(root, destination, volume)?;
    Ok(mounts::attach(volume, target)?)
}

/// Returns the mount point for `volume`, which is created if it is missing.
fn volume_mount_point(root: &OwnedFd, destination: &Path, volume: &OwnedFd) -> Result<OwnedFd> {
    let kind = Kind::of(volume)?;
    let target = mount_point(root, destination, kind)?;
    if Kind::of(&target)? != kind {
        bail_with_code!(
            InvalidArgument,
            "the volume and its destination must both be directories, or neither"
        );
    }
    check_proc(root, &target, is_in_procfs(volume)?)?;
    Ok(target)
}

/// Attaches a volume that might land inside a shared one. Such a mount propagates to the host and
/// stays there, so it is left out if it is only implied. The check goes by where the mount would
/// land, because a link in the image may lead into a shared volume.
fn attach_after_shared_volume(
    root: &OwnedFd,
    destination: &Path,
    volume: &OwnedFd,
    propagation: Propagation,
    is_implied: bool,
) -> Result<()> {
    let target = volume_mount_point(root, destination, volume)?;
    if is_implied && is_on_shared_mount(root, &target)? {
        return Ok(());
    }
    mounts::attach(volume, target)?;

    // The kernel makes any mount shared when it is attached inside a shared one, so the
    // propagation is set again.
    Ok(Change::propagation(propagation).apply_recursively(volume)?)
}

fn is_on_shared_mount(root: &OwnedFd, file: &OwnedFd) -> Result<bool> {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    let opened = fs::openat2(
        root,
        "/proc/self/mountinfo",
        flags,
        Mode::empty(),
        ResolveFlags::IN_ROOT,
    );
    let mut table = Vec::new();
    File::from(opened.context("open the mount table")?)
        .read_to_end(&mut table)
        .context("read the mount table")?;

    let id = Location::of(file)?.mount;
    let entries = mount_table::parse_all(&table);
    Ok(entries
        .iter()
        .any(|mount| mount.id == id && is_shared(mount)))
}

fn is_shared(mount: &mount_table::Entry) -> bool {
    mount
        .propagation
        .iter()
        .any(|tag| tag.starts_with("shared:"))
}

/// Fails if `/dev` is no longer `own_dev`. A volume may be a folder of the host, and later steps
/// would put mounts and devices in it if it covered `/dev`.
fn check_dev(root: &OwnedFd, own_dev: &OwnedFd) -> Result<()> {
    if Location::find(root, "/dev") != Some(Location::of(own_dev)?) {
        bail_with_code!(InvalidArgument, "a link in the image leads it to /dev");
    }
    Ok(())
}

/// Mounts a filesystem such as proc or tmpfs. Returns a mount that the caller must make read-only
/// later, if there is one.
fn mount_kernel_filesystem(
    root: &OwnedFd,
    mount: &Mount,
    cgroup_view: &CgroupView,
    label: Option<&str>,
) -> Result<Option<OwnedFd>> {
    let filesystem = mount.typ().as_deref().context("it has no type")?;
    let target = match mount.destination().to_str() {
        Some(top @ ("/proc" | "/sys")) => real_directory(root, &top[1..])?,
        _ => mount_point(root, mount.destination(), Kind::Directory)?,
    };
    check_proc(root, &target, filesystem == "proc")?;

    if matches!(filesystem, "cgroup" | "cgroup2") {
        return cgroup_view.attach(&target, &Options::of(mount));
    }
    let created = Options::of(mount).labelled(label).create(filesystem)?;
    mounts::attach(created, target)?;
    Ok(None)
}

/// Opens or creates the directory `name` in `root`, and rejects a link. Masked and read-only paths
/// rely on `/proc` and `/sys` being where their names say.
fn real_directory(root: &OwnedFd, name: &str) -> Result<OwnedFd> {
    let opened = match paths::open_subdir(root, name) {
        Err(Errno::NOENT) => {
            fs::mkdirat(root, name, Mode::from_raw_mode(0o755)).context("create its directory")?;
            paths::open_subdir(root, name)
        }
        opened => opened,
    };
    opened.context_with_code(Code::InvalidArgument, || {
        "in the image, it must be a directory and no link".into()
    })
}

fn mount_point(root: &OwnedFd, destination: &Path, kind: Kind) -> Result<OwnedFd> {
    let target = paths::ensure(root, destination, kind)
        .context_with_code(Code::InvalidArgument, || "create the mount point".into())?;
    if Location::of(&target)? == Location::of(root)? {
        bail_with_code!(InvalidArgument, "nothing may be mounted over the root");
    }
    Ok(target)
}

/// Rejects a mount at `target` that would falsify the app's `/proc`. The check goes by where the
/// mount lands, because a link in the image may lead anywhere. The host's procfs at another place,
/// such as `/host/proc`, is a volume like any other.
fn check_proc(root: &OwnedFd, target: &OwnedFd, mounts_procfs: bool) -> Result<()> {
    let Ok(proc) = paths::open_subdir(root, "proc") else {
        return Ok(());
    };
    let place = Location::of(target)?;
    let top = Location::of(&proc)?;

    if place == top {
        if !mounts_procfs {
            bail_with_code!(
                InvalidArgument,
                "nothing but a procfs, such as the host's /proc, may take the place of /proc"
            );
        }
    } else if place.mount == top.mount && is_in_procfs(target)? {
        let is_replaceable = REPLACEABLE_IN_PROC
            .iter()
            .any(|file| Location::find(&proc, file) == Some(place));
        if !is_replaceable {
            bail_with_code!(InvalidArgument, "nothing may be mounted inside /proc");
        }
    }
    Ok(())
}

fn is_in_procfs(file: &OwnedFd) -> Result<bool> {
    Ok(fs::fstatfs(file)?.f_type == fs::PROC_SUPER_MAGIC)
}
