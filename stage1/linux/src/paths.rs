//! Resolves paths inside a tree that someone else controls.
//!
//! Symlinks and `..` resolve as they would with the tree as the root. The result is a descriptor,
//! so nothing can be swapped between the lookup and the use.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{self, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

/// The kernel's own limit on symlinks in one lookup.
pub const MAX_SYMLINKS: u32 = 40;

/// Whether a path is a directory, which decides what can be mounted on it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// A directory.
    Directory,
    /// Anything else. [`ensure`] creates it as an empty regular file.
    File,
}

impl Kind {
    /// Returns the kind of what `fd` refers to.
    pub fn of(fd: impl AsFd) -> io::Result<Self> {
        let file_type = FileType::from_raw_mode(fs::fstat(fd)?.st_mode);
        if file_type.is_dir() {
            Ok(Self::Directory)
        } else {
            Ok(Self::File)
        }
    }
}

/// Returns an `O_PATH` handle on a directory whose path is trusted.
pub fn open_dir(path: impl AsRef<Path>) -> io::Result<OwnedFd> {
    Ok(fs::open(
        path.as_ref(),
        OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC,
        Mode::empty(),
    )?)
}

/// Opens the subdirectory `name` for reading. Fails if `name` is a symlink.
pub fn open_subdir(dir: impl AsFd, name: impl AsRef<Path>) -> rustix::io::Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    fs::openat(dir, name.as_ref(), flags, Mode::empty())
}

/// Returns a path to `fd`, for calls that take no descriptor. The path needs `/proc`.
pub fn through_proc(fd: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd()).into()
}

/// Returns `path` relative to the root, without `.` or `..`. As in other runtimes, `..` removes the
/// previous name without regard to symlinks, and stops at the root.
pub fn clean(path: &Path) -> PathBuf {
    let mut cleaned = PathBuf::new();
    for component in path.components() {
        match component {
            Component::Normal(part) => cleaned.push(part),
            Component::ParentDir => {
                cleaned.pop();
            }
            _ => {}
        }
    }
    cleaned
}

/// Returns an `O_PATH` handle on what `path` names inside `root`.
pub fn resolve(root: impl AsFd, path: &Path) -> rustix::io::Result<OwnedFd> {
    open_inside(root, path, OFlags::PATH)
}

/// Opens what `path` names inside `root`. No link leads out of that.
pub fn open_inside(root: impl AsFd, path: &Path, flags: OFlags) -> rustix::io::Result<OwnedFd> {
    let path = if path.as_os_str().is_empty() {
        Path::new(".")
    } else {
        path
    };
    let confined = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
    // Retry on EAGAIN. The kernel returns it for a `..` if there was a rename or a mount anywhere
    // on the machine during the lookup.
    for _ in 0..1000 {
        match fs::openat2(
            &root,
            path,
            flags | OFlags::CLOEXEC,
            Mode::empty(),
            confined,
        ) {
            Err(Errno::AGAIN) => {}
            result => return result,
        }
    }
    Err(Errno::AGAIN)
}

/// Like [`resolve`], but creates what is missing, including the targets of dangling symlinks.
pub fn ensure(root: impl AsFd, path: &Path, kind: Kind) -> rustix::io::Result<OwnedFd> {
    let mut symlinks_left = MAX_SYMLINKS;
    ensure_following(&root, path, kind, &mut symlinks_left)
}

fn ensure_following(
    root: &impl AsFd,
    path: &Path,
    kind: Kind,
    symlinks_left: &mut u32,
) -> rustix::io::Result<OwnedFd> {
    match resolve(root, path) {
        Err(Errno::NOENT) => {}
        result => return result,
    }

    let parent_path = path.parent().ok_or(Errno::NOENT)?;
    let parent = ensure_following(root, parent_path, Kind::Directory, symlinks_left)?;
    let Some(name) = path.file_name() else {
        return resolve(root, path);
    };

    if let Ok(target) = fs::readlinkat(&parent, name, Vec::new()) {
        *symlinks_left = symlinks_left.checked_sub(1).ok_or(Errno::LOOP)?;
        return ensure_following(
            root,
            &parent_path.join(OsStr::from_bytes(target.as_bytes())),
            kind,
            symlinks_left,
        );
    }

    let created = match kind {
        Kind::Directory => fs::mkdirat(&parent, name, Mode::from_raw_mode(0o755)),
        Kind::File => fs::mknodat(
            &parent,
            name,
            FileType::RegularFile,
            Mode::from_raw_mode(0o644),
            0,
        ),
    };
    match created {
        Ok(()) | Err(Errno::EXIST) => resolve(root, path),
        Err(error) => Err(error),
    }
}

/// Returns the directory that holds `path` inside `root`, and the last name of `path`. Creates the
/// directory if it is missing.
pub fn ensure_parent(root: impl AsFd, path: &Path) -> rustix::io::Result<(OwnedFd, &OsStr)> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
    Ok((ensure(root, parent, Kind::Directory)?, name))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn links_that_point_outside_are_followed_inside() {
        let outer = tempfile::tempdir().unwrap();
        let root = outer.path().join("root");
        std::fs::create_dir_all(root.join("etc")).unwrap();
        symlink("../../../run/resolve/stub", root.join("etc/resolv.conf")).unwrap();
        symlink(outer.path(), root.join("out")).unwrap();

        let handle = open_dir(&root).unwrap();
        ensure(&handle, Path::new("/etc/resolv.conf"), Kind::File).unwrap();
        ensure(&handle, Path::new("/out/made"), Kind::Directory).unwrap();

        assert!(root.join("run/resolve/stub").is_file());
        assert!(
            root.join(outer.path().strip_prefix("/").unwrap())
                .join("made")
                .is_dir()
        );
        assert_eq!(std::fs::read_dir(outer.path()).unwrap().count(), 1);
    }

    #[test]
    fn a_loop_of_links_is_an_error() {
        let root = tempfile::tempdir().unwrap();
        symlink("missing/../a", root.path().join("a")).unwrap();
        let error = ensure(open_dir(root.path()).unwrap(), Path::new("a"), Kind::File).unwrap_err();
        assert_eq!(error, Errno::LOOP);
    }
}
