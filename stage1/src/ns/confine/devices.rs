//! Creates and opens the nodes in an app's `/dev`. The app's cgroup decides which of them it may
//! open.

use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use linux::mounts;
use linux::paths::{self, Kind};
use oci_spec::runtime::{LinuxDevice, LinuxDeviceType};
use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Uid, makedev};
use rustix::io::Errno;

/// The character devices that every app gets, each with its major and minor number.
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

/// Creates the `requested` devices, and the standard ones in `own_dev`. Without `own_dev`, `/dev`
/// is a volume that belongs to somebody else, and is left as it is.
pub fn create(root: &OwnedFd, requested: &[LinuxDevice], own_dev: Option<&OwnedFd>) -> Result<()> {
    rustix::process::umask(rustix::fs::Mode::empty());
    for device in requested {
        if own_dev.is_none() && device.path().starts_with("/dev") {
            continue;
        }
        create_node(root, device)
            .with_context(|| format!("create the device {}", device.path().display()))?;
    }
    if let Some(dev) = own_dev {
        create_standard(root, dev).context("fill /dev")?;
    }
    rustix::process::umask(super::inheritance::UMASK);
    Ok(())
}

fn create_standard(root: &OwnedFd, dev: &OwnedFd) -> rustix::io::Result<()> {
    for (name, major, minor) in STANDARD {
        let mode = Mode::from_raw_mode(0o666);
        ignore_existing(fs::mknodat(
            dev,
            name,
            FileType::CharacterDevice,
            mode,
            makedev(major, minor),
        ))?;
    }
    for (name, target) in LINKS {
        ignore_existing(fs::symlinkat(target, dev, name))?;
    }
    if paths::resolve(root, Path::new("/proc/kcore")).is_ok() {
        ignore_existing(fs::symlinkat("/proc/kcore", dev, "core"))?;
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
    let uid = device.uid().map(Uid::from_raw);
    let gid = device.gid().map(Gid::from_raw);

    let made = fs::mknodat(&dir, name, kind, mode, number)
        .and_then(|()| fs::chownat(&dir, name, uid, gid, AtFlags::SYMLINK_NOFOLLOW));
    Ok(ignore_existing(made)?)
}

/// Treats a name that is taken as success. A volume or a requested device there takes precedence.
fn ignore_existing(made: rustix::io::Result<()>) -> rustix::io::Result<()> {
    if made == Err(Errno::EXIST) {
        Ok(())
    } else {
        made
    }
}

/// Mounts `terminal` on `/dev/console`, which is created if it is missing.
pub fn make_console(root: &OwnedFd, terminal: &OwnedFd) -> Result<()> {
    bind_console(root, terminal).context("create /dev/console")
}

fn bind_console(root: &OwnedFd, terminal: &OwnedFd) -> std::io::Result<()> {
    let copy = mounts::copy_tree(terminal)?;
    let target = paths::ensure(root, Path::new("/dev/console"), Kind::File)?;
    mounts::attach(copy, target)
}

/// Opens the app's `/dev/null`. Fails if something else is in its place.
pub fn open_null(root: &OwnedFd) -> Result<OwnedFd> {
    open_verified(root, "/dev/null", 1, 3)
}

/// Opens the master side of a new terminal in the app's `/dev/pts`.
pub fn open_ptmx(root: &OwnedFd) -> Result<OwnedFd> {
    open_verified(root, "/dev/pts/ptmx", 5, 2)
}

/// Opens a character device for reading and writing. The app controls `path`, so the file is
/// checked before it is really opened, and again afterwards.
fn open_verified(root: &OwnedFd, path: &str, major: u32, minor: u32) -> Result<OwnedFd> {
    let action = || format!("open {path}");
    let _handle = open_and_check(root, path, OFlags::PATH, major, minor).with_context(action)?;
    open_and_check(root, path, OFlags::RDWR | OFlags::NOCTTY, major, minor).with_context(action)
}

fn open_and_check(
    root: &OwnedFd,
    path: &str,
    flags: OFlags,
    major: u32,
    minor: u32,
) -> Result<OwnedFd> {
    let opened = paths::open_inside(root, Path::new(path), flags)?;

    let stat = fs::fstat(&opened)?;
    let is_genuine = FileType::from_raw_mode(stat.st_mode).is_char_device()
        && stat.st_rdev == makedev(major, minor);
    ensure!(is_genuine, "it is not the device {major}:{minor}");
    Ok(opened)
}
