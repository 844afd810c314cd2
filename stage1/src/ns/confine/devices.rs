//! The nodes in an app's `/dev`. Which of them it may open is its cgroup's business.

use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use linux::mounts;
use linux::paths::{self, Kind};
use oci_spec::runtime::{LinuxDevice, LinuxDeviceType};
use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, ResolveFlags, Uid, makedev};
use rustix::io::Errno;

pub(super) const STANDARD: [(&str, u32, u32); 6] = [
    ("null", 1, 3),
    ("zero", 1, 5),
    ("full", 1, 7),
    ("random", 1, 8),
    ("urandom", 1, 9),
    ("tty", 5, 0),
];

const LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];

/// A `/dev` that is a volume, not the app's `own_dev`, is somebody else's and is left as it is.
pub fn create(root: &OwnedFd, requested: &[LinuxDevice], own_dev: Option<&OwnedFd>) -> Result<()> {
    nix::sys::stat::umask(nix::sys::stat::Mode::empty());
    for device in requested
        .iter()
        .filter(|device| own_dev.is_some() || !device.path().starts_with("/dev"))
    {
        create_node(root, device)
            .with_context(|| format!("create the device {}", device.path().display()))?;
    }
    if let Some(dev) = own_dev {
        create_standard(root, dev).context("fill /dev")?;
    }
    nix::sys::stat::umask(super::inheritance::UMASK);
    Ok(())
}

fn create_standard(root: &OwnedFd, dev: &OwnedFd) -> rustix::io::Result<()> {
    for (name, major, minor) in STANDARD {
        let mode = Mode::from_raw_mode(0o666);
        unless_taken(fs::mknodat(
            dev,
            name,
            FileType::CharacterDevice,
            mode,
            makedev(major, minor),
        ))?;
    }
    for (name, target) in LINKS {
        unless_taken(fs::symlinkat(target, dev, name))?;
    }
    if paths::resolve(root, Path::new("/proc/kcore")).is_ok() {
        unless_taken(fs::symlinkat("/proc/kcore", dev, "core"))?;
    }
    Ok(())
}

fn create_node(root: &OwnedFd, device: &LinuxDevice) -> Result<()> {
    let kind = match device.typ() {
        LinuxDeviceType::B => FileType::BlockDevice,
        LinuxDeviceType::P => FileType::Fifo,
        _ => FileType::CharacterDevice,
    };
    let (dir, name) = paths::ensure_parent(root, device.path())?;
    let mode = Mode::from_raw_mode(device.file_mode().unwrap_or(0o666) & 0o777);
    let number = makedev(device.major().try_into()?, device.minor().try_into()?);
    let (uid, gid) = (
        device.uid().map(Uid::from_raw),
        device.gid().map(Gid::from_raw),
    );
    let made = fs::mknodat(&dir, name, kind, mode, number);
    Ok(unless_taken(made.and_then(|()| {
        fs::chownat(&dir, name, uid, gid, AtFlags::SYMLINK_NOFOLLOW)
    }))?)
}

/// A volume or a requested device takes precedence over what we would put there.
fn unless_taken(made: rustix::io::Result<()>) -> rustix::io::Result<()> {
    if made == Err(Errno::EXIST) {
        Ok(())
    } else {
        made
    }
}

pub fn make_console(root: &OwnedFd, terminal: &OwnedFd) -> Result<()> {
    let bind = || {
        mounts::attach(
            mounts::copy_tree(terminal)?,
            paths::ensure(root, Path::new("/dev/console"), Kind::File)?,
        )
    };
    bind().context("create /dev/console")
}

pub fn open_null(root: &OwnedFd) -> Result<OwnedFd> {
    open_verified(root, "/dev/null", 1, 3)
}

pub fn open_ptmx(root: &OwnedFd) -> Result<OwnedFd> {
    open_verified(root, "/dev/pts/ptmx", 5, 2)
}

/// The app controls these paths, so what they lead to is checked before it is opened, and again after.
fn open_verified(root: &OwnedFd, path: &str, major: u32, minor: u32) -> Result<OwnedFd> {
    let open = |flags| {
        let confined = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
        let opened = fs::openat2(root, path, flags | OFlags::CLOEXEC, Mode::empty(), confined)?;
        let stat = fs::fstat(&opened)?;
        let genuine = FileType::from_raw_mode(stat.st_mode).is_char_device()
            && stat.st_rdev == makedev(major, minor);
        ensure!(genuine, "it is not the device {major}:{minor}");
        Ok(opened)
    };
    open(OFlags::PATH)
        .and_then(|_| open(OFlags::RDWR | OFlags::NOCTTY))
        .with_context(|| format!("open {path}"))
}
