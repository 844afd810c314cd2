//! Mounting the kernel's filesystems and the volumes inside an app's root, in the order of its spec.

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

/// The only files in `/proc` that a volume may replace. None of them decides anything about confinement: lxcfs replaces
/// most, a pod sets its FIPS mode with one, and CRIU needs the last.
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

/// What tells one place in the tree of mounts from every other.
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

    /// Where `path` leads inside `root`, if anywhere.
    fn find(root: &OwnedFd, path: impl AsRef<Path>) -> Option<Self> {
        Self::of(&paths::resolve(root, path.as_ref()).ok()?).ok()
    }
}

/// Returns the app's `/dev` if that is a fresh tmpfs, which is ours to fill, rather than a volume.
pub fn mount_all(
    app: &App,
    spec: &Spec,
    tree: &Tree,
    cgroup_view: &CgroupView,
    reporter: &Reporter,
) -> Result<Option<OwnedFd>> {
    let root = &tree.root;
    let (mut own_dev, mut read_only_later, mut follows_shared_volume) = (None, Vec::new(), false);
    for (mount, volume) in spec.mounts().iter().flatten().zip(&tree.volumes) {
        let destination = mount.destination();
        let action = format!("mount {}", destination.display());
        if let Some(volume) = volume {
            reporter.step(&action);
            let propagation = Options::of(mount).propagation;
            let attached = if follows_shared_volume {
                let is_implied = app
                    .implied_mounts
                    .iter()
                    .any(|implied| destination == Path::new(implied));
                attach_beside_shared_volumes(root, destination, volume, propagation, is_implied)
            } else {
                place_for(root, destination, volume)
                    .and_then(|target| Ok(mounts::attach(volume, target)?))
            };
            attached.with_context(|| action.clone())?;
            follows_shared_volume |= propagation == Propagation::SHARED;
        } else {
            let mounted = mount_kernel_filesystem(root, mount, cgroup_view, oci::mount_label(spec));
            read_only_later.extend(mounted.with_context(|| action.clone())?);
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

/// Since Linux 6.8 `mountinfo` lists mounts by their age, and the volumes are older than the root. Storage drivers take
/// the last line that fits a path for its mount, and would find `/`. In a copy, each mount is younger than its parent.
fn copy_in_order(root: &OwnedFd) -> std::io::Result<OwnedFd> {
    let copy = mounts::copy_tree(root)?;
    // The pivot unmounts the original. That must not spread to the host through a bidirectional volume.
    Change::propagation(Propagation::PRIVATE).apply_recursively(root)?;
    mounts::attach(&copy, root)?;
    Ok(copy)
}

/// The mount point for `volume`, created if need be.
fn place_for(root: &OwnedFd, destination: &Path, volume: &OwnedFd) -> Result<OwnedFd> {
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

/// What is mounted inside a shared volume spreads to the host, and stays there. A link in the image may lead there, so an
/// implied mount is judged by where it would land.
fn attach_beside_shared_volumes(
    root: &OwnedFd,
    destination: &Path,
    volume: &OwnedFd,
    propagation: Propagation,
    is_implied: bool,
) -> Result<()> {
    let target = place_for(root, destination, volume)?;
    if is_implied && is_on_shared_mount(root, &target)? {
        return Ok(());
    }
    mounts::attach(volume, target)?;
    // The kernel makes a mount shared when it is attached inside a shared one, whatever it was before.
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
    let is_shared = |mount: &mount_table::Entry| {
        mount
            .propagation
            .iter()
            .any(|tag| tag.starts_with("shared:"))
    };
    Ok(mount_table::parse_all(&table)
        .iter()
        .any(|mount| mount.id == id && is_shared(mount)))
}

/// A volume may be a folder of the host. If it came to be `/dev`, we would go on to put mounts and devices in it.
fn check_dev(root: &OwnedFd, own_dev: &OwnedFd) -> Result<()> {
    if Location::find(root, "/dev") != Some(Location::of(own_dev)?) {
        bail_with_code!(InvalidArgument, "a link in the image leads it to /dev");
    }
    Ok(())
}

/// Returns a mount that is yet to be made read-only, if there is one.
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
    mounts::attach(
        Options::of(mount).labelled(label).create(filesystem)?,
        target,
    )?;
    Ok(None)
}

/// Masks and read-only paths trust these to be what they are named.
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

/// Keeps the app's `/proc` genuine. A mount is judged by where it lands, since a link in the image may lead anywhere.
/// The host's procfs at another place, such as `/host/proc`, is a volume like any other.
fn check_proc(root: &OwnedFd, target: &OwnedFd, mounts_procfs: bool) -> Result<()> {
    let Ok(proc) = paths::open_subdir(root, "proc") else {
        return Ok(());
    };
    let (place, top) = (Location::of(target)?, Location::of(&proc)?);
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
