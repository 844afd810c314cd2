//! Everything that is mounted inside an app's root: kernel filesystems, volumes, masks.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result};
use oci_spec::runtime::{Linux, LinuxNamespaceType, Mount, Root, Spec};
use rustix::fs::{self, Mode};
use rustix::io::Errno;

use super::devices;
use super::report::Reporter;
use crate::assemble::Tree;
use crate::cgroup::Cgroup;
use crate::error::{Blame, Code, OrAbsent};
use crate::mounts::{self, Options};
use crate::paths::{self, Kind};
use crate::sys::mount::Change;
use crate::{oci, refuse};

/// Files that tools such as lxcfs replace, and that decide nothing about confinement.
const REPLACEABLE_IN_PROC: [&str; 9] =
    ["cpuinfo", "diskstats", "loadavg", "meminfo", "net/dev", "slabinfo", "stat", "swaps", "uptime"];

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
        for hierarchy in cgroup.hierarchies() {
            let dir = if whole { hierarchy.mount_point.clone().into() } else { cgroup.dir_in(hierarchy) };
            let view = mounts::copy_private(&dir).with_context(|| format!("open the cgroup {}", dir.display()))?;
            if cgroup.is_unified() {
                return Ok(Self::Unified(view));
            }
            views.push((hierarchy.mount_point.rsplit('/').next().unwrap_or_default().to_owned(), view));
        }
        Ok(Self::Several(views))
    }

    /// For a user namespace, which owns no cgroup and so has no use for writing.
    pub fn read_only_trees(&mut self) -> Result<Vec<&mut OwnedFd>> {
        let trees = match self {
            Self::Unified(view) => vec![view],
            Self::Several(views) => views.iter_mut().map(|(_, view)| view).collect(),
        };
        trees.iter().try_for_each(|tree| Change::read_only().apply(tree))?;
        Ok(trees)
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        match self {
            Self::Unified(view) => vec![view.as_fd()].into_iter(),
            Self::Several(views) => views.iter().map(|(_, view)| view.as_fd()).collect::<Vec<_>>().into_iter(),
        }
    }

    fn attach(&self, target: &OwnedFd, options: &Options<'_>) -> Result<()> {
        let views = match self {
            Self::Unified(view) => return Ok(options.apply(view).and_then(|()| mounts::attach(view, target))?),
            Self::Several(views) => views,
        };
        let top = Options::parse(["nosuid", "nodev", "noexec", "mode=755"]).create("tmpfs")?;
        mounts::attach(&top, target)?;
        for (name, view) in views {
            mounts::attach(view, paths::ensure(&top, Path::new(name), Kind::Directory)?)?;
            for controller in name.split(',').filter(|controller| controller != name) {
                fs::symlinkat(name, &top, controller)?;
            }
        }
        if options.is_read_only() {
            Change::read_only().apply_recursively(&top)?;
        }
        Ok(())
    }
}

/// Whether `/dev` is a fresh tmpfs rather than a volume.
pub fn has_own_dev(spec: &Spec) -> bool {
    let last = spec.mounts().iter().flatten().rfind(|mount| mount.destination() == Path::new("/dev"));
    last.is_some_and(|mount| mount.typ().as_deref() == Some("tmpfs"))
}

pub fn mount_all(spec: &Spec, tree: &Tree, cgroup_view: &CgroupView, reporter: &Reporter) -> Result<()> {
    for (mount, volume) in spec.mounts().iter().flatten().zip(&tree.volumes) {
        let action = format!("mount {}", mount.destination().display());
        let mounted = match volume {
            Some(volume) => {
                reporter.step(&action);
                attach_volume(&tree.root, mount.destination(), volume)
            }
            None => mount_kernel_filesystem(&tree.root, mount, cgroup_view, oci::mount_label(spec)),
        };
        mounted.context(action)?;
    }
    Ok(())
}

fn attach_volume(root: &OwnedFd, destination: &Path, volume: &OwnedFd) -> Result<()> {
    let kind = Kind::of(volume)?;
    let target = mount_point(root, destination, kind)?;
    if Kind::of(&target)? != kind {
        refuse!(InvalidArgument, "the volume and its destination must both be directories, or neither");
    }
    Ok(mounts::attach(volume, target)?)
}

fn mount_kernel_filesystem(root: &OwnedFd, mount: &Mount, cgroup_view: &CgroupView, label: Option<&str>) -> Result<()> {
    let destination = mount.destination();
    let target = match destination.to_str() {
        Some(top @ ("/proc" | "/sys" | "/dev")) => real_directory(root, &top[1..])?,
        _ => mount_point(root, destination, Kind::Directory)?,
    };
    match mount.typ().as_deref().context("it has no type")? {
        "cgroup" | "cgroup2" => cgroup_view.attach(&target, &Options::of(mount)),
        filesystem => Ok(mounts::attach(Options::of(mount).labelled(label).create(filesystem)?, target)?),
    }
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
    opened.blame(Code::InvalidArgument, || "in the image, it must be a directory and no link".into())
}

/// Judged by what the destination resolves to, since a link in the image may lead anywhere.
fn mount_point(root: &OwnedFd, destination: &Path, kind: Kind) -> Result<OwnedFd> {
    let target =
        paths::ensure(root, destination, kind).blame(Code::InvalidArgument, || "create the mount point".into())?;
    let identity = |fd| fs::statx(fd, "", fs::AtFlags::EMPTY_PATH, fs::StatxFlags::MNT_ID | fs::StatxFlags::INO);
    let (found, top) = (identity(&target)?, identity(root)?);
    if (found.stx_mnt_id, found.stx_ino) == (top.stx_mnt_id, top.stx_ino) {
        refuse!(InvalidArgument, "nothing may be mounted over the root");
    }
    // Or it would be filled with the app's devices.
    let dev = paths::open_subdir(root, "dev").ok().filter(|_| destination != Path::new("/dev"));
    if dev
        .as_ref()
        .map(identity)
        .transpose()?
        .is_some_and(|dev| (dev.stx_mnt_id, dev.stx_ino) == (found.stx_mnt_id, found.stx_ino))
    {
        refuse!(InvalidArgument, "a link in the image leads it to /dev");
    }
    let replaceable = || REPLACEABLE_IN_PROC.iter().any(|file| destination == Path::new("/proc").join(file));
    if fs::fstatfs(&target)?.f_type == fs::PROC_SUPER_MAGIC && !replaceable() {
        refuse!(InvalidArgument, "nothing may be mounted over or inside /proc");
    }
    Ok(target)
}

/// The last step before the pivot: nothing can be created in the root afterwards.
pub fn restrict(spec: &Spec, root: &OwnedFd) -> Result<()> {
    let find = |path: &String| paths::resolve(root, Path::new(path)).or_absent();
    for path in oci::list(spec, Linux::readonly_paths) {
        let protect = || find(path)?.map(make_read_only).transpose();
        protect().with_context(|| format!("make {path} read-only"))?;
    }
    for path in oci::list(spec, Linux::masked_paths) {
        let hide = || find(path)?.map(|target| mask(root, &target)).transpose();
        hide().with_context(|| format!("mask {path}"))?;
    }
    if spec.root().as_ref().and_then(Root::readonly) == Some(true) {
        Change::read_only().apply(root).context("make the root read-only")?;
    }
    Ok(())
}

fn make_read_only(target: OwnedFd) -> std::io::Result<()> {
    let copy = mounts::copy_tree(&target)?;
    Change::read_only().apply_recursively(&copy)?;
    mounts::attach(copy, target)
}

fn mask(root: &OwnedFd, target: &OwnedFd) -> Result<()> {
    let cover = match Kind::of(target)? {
        Kind::Directory => Options::parse(["ro", "nosuid", "nodev", "noexec"]).create("tmpfs")?,
        Kind::File => {
            let null = mounts::copy_tree(devices::open_null(root)?)?;
            Options::parse(["rprivate"]).apply(&null)?;
            null
        }
    };
    Ok(mounts::attach(cover, target)?)
}
