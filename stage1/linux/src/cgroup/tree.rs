//! Walks the cgroups below one directory. It goes by descriptors, because an app that makes cgroups
//! can give them paths that are too long to open.

use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use nix::unistd::Pid;
use protocol::error::OrAbsent;
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, RawDir, openat, unlinkat};

use crate::paths::open_subdir;

/// Calls `visit` with the directory `top` and each one below it, unless that is gone.
pub fn walk(top: &Path, mut visit: impl FnMut(OwnedFd)) -> io::Result<()> {
    match open(&CWD, top)? {
        Some(top) => walk_from(top, &mut visit),
        None => Ok(()),
    }
}

fn walk_from(dir: OwnedFd, visit: &mut impl FnMut(OwnedFd)) -> io::Result<()> {
    for name in children(&dir)? {
        if let Some(child) = open(&dir, &name)? {
            walk_from(child, visit)?;
        }
    }
    visit(dir);
    Ok(())
}

/// Removes the cgroups below `top`. The error is `ResourceBusy` if one has processes.
pub fn remove_below(top: &Path) -> io::Result<()> {
    match open(&CWD, top)? {
        Some(top) => remove_children(&top),
        None => Ok(()),
    }
}

fn remove_children(dir: &OwnedFd) -> io::Result<()> {
    for name in children(dir)? {
        if let Some(child) = open(dir, &name)? {
            remove_children(&child)?;
        }
        unlinkat(dir, &name, AtFlags::REMOVEDIR).or_absent()?;
    }
    Ok(())
}

/// Returns the processes that are directly in a cgroup. Reading fails for one that has just been
/// removed, or is threaded, and neither has processes.
pub fn processes(dir: &OwnedFd) -> Vec<Pid> {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    let Ok(file) = openat(dir, "cgroup.procs", flags, Mode::empty()) else {
        return Vec::new();
    };
    let text = io::read_to_string(fs::File::from(file)).unwrap_or_default();
    text.lines()
        .filter_map(|line| line.parse().ok())
        .filter(|pid| *pid > 0)
        .map(Pid::from_raw)
        .collect()
}

fn open(parent: &impl AsFd, name: impl AsRef<Path>) -> io::Result<Option<OwnedFd>> {
    open_subdir(parent, name).or_absent()
}

fn children(dir: &OwnedFd) -> io::Result<Vec<PathBuf>> {
    // A cgroup's name can be as long as a whole path.
    let mut buffer = [MaybeUninit::uninit(); 8192];
    let mut entries = RawDir::new(dir, &mut buffer);

    let mut names = Vec::new();
    while let Some(entry) = entries.next() {
        // The cgroup has been removed meanwhile.
        let Some(entry) = entry.or_absent()? else {
            break;
        };
        let name = entry.file_name().to_bytes();
        if entry.file_type() == FileType::Directory && !matches!(name, b"." | b"..") {
            names.push(OsStr::from_bytes(name).into());
        }
    }
    Ok(names)
}
