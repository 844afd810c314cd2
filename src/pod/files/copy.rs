//! Copies a tree, when somebody else may be changing either side.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use linux::inode::{self, Attributes};
use linux::paths::{open_subdir, through_proc};
use nix::sys::statfs::{self, fstatfs};
use protocol::error::OrAbsent;
use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, StatxAttributes, StatxFlags, Uid};
use rustix::io::Errno;
use tokio_util::sync::CancellationToken;

use super::view::{AppView, Found};
use crate::image::{Merged, Node};
use crate::support::id;

const MAX_DEPTH: usize = 128;
/// How many of the skipped files are named.
const MAX_SKIPPED: usize = 20;
/// A file in `/proc` says that it is empty, so at least this much of any file is read.
const MIN_LENGTH: u64 = 1 << 20;
/// A copy notices that its caller has gone after this many bytes.
const CHUNK_SIZE: u64 = 16 << 20;

/// The user and the group that copies are given to.
#[derive(Clone, Copy)]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
}

/// What a copy has done.
#[derive(Default)]
pub struct Copied {
    pub files: u64,
    pub bytes: u64,
    /// The first few devices, sockets and filesystems of the kernel's, which are not copied.
    pub skipped: Vec<String>,
}

/// One copy that is under way.
pub struct Copier<'a> {
    /// Without one, the copies belong to the daemon's user.
    owner: Option<Owner>,
    /// The app that the files come from, if they come from one.
    view: Option<&'a AppView>,
    /// The device and the inode of each directory that the copy has written to.
    written_dirs: HashSet<(u64, u64)>,
    copied: Copied,
    cancel: &'a CancellationToken,
}

impl<'a> Copier<'a> {
    /// Starts with nothing copied.
    pub fn new(
        owner: Option<Owner>,
        view: Option<&'a AppView>,
        cancel: &'a CancellationToken,
    ) -> Self {
        Self {
            owner,
            view,
            written_dirs: HashSet::new(),
            copied: Copied::default(),
            cancel,
        }
    }

    /// Copies `source` to `name` in `dir`. A directory is merged with one that is there.
    pub fn run(mut self, source: Found, dir: &OwnedFd, name: &OsStr) -> Result<Copied> {
        if let Node::Leaf { kind, .. } = source.node {
            ensure!(
                kind.is_file(),
                "it is neither a regular file nor a directory"
            );
        }
        self.copy(source.node, &source.path, dir, name, 0)?;
        Ok(self.copied)
    }

    fn copy(
        &mut self,
        node: Node,
        path: &Path,
        to: &OwnedFd,
        name: &OsStr,
        depth: usize,
    ) -> Result<()> {
        let real_name = match self.view {
            Some(view) => view.real_name(path),
            None => path.file_name().unwrap_or_default(),
        };
        let copied = match node {
            Node::Directory(dir) if depth == 0 || !is_the_kernels(&dir) => {
                return self.copy_dir(&dir, path, to, name, depth);
            }
            Node::Leaf {
                parent,
                kind: FileType::RegularFile,
            } => self.copy_file(&parent, real_name, to, name),
            Node::Leaf {
                parent,
                kind: FileType::Symlink,
            } => self.copy_link(&parent, real_name, to, name),
            _ => {
                if self.copied.skipped.len() < MAX_SKIPPED {
                    self.copied.skipped.push(shown(path));
                }
                Ok(())
            }
        };
        copied.with_context(|| shown(path))
    }

    fn copy_dir(
        &mut self,
        from: &Merged,
        path: &Path,
        to: &OwnedFd,
        name: &OsStr,
        depth: usize,
    ) -> Result<()> {
        ensure!(
            depth < MAX_DEPTH,
            "it has directories more than {MAX_DEPTH} deep"
        );
        if let Some(original) = from.top()
            && self.written_dirs.contains(&identity(original)?)
        {
            bail!("{} cannot be copied into itself", shown(path));
        }
        let is_new = match fs::mkdirat(to, name, Mode::RWXU) {
            Err(Errno::EXIST) => false,
            made => made.map(|()| true).with_context(|| shown(path))?,
        };
        let dir = open_subdir(to, name)
            .with_context(|| format!("{} is not a directory there", shown(path)))?;
        self.written_dirs.insert(identity(&dir)?);

        let mut names = from.names().with_context(|| shown(path))?;
        names.extend(
            self.view
                .map(|view| view.volumes_in(path))
                .unwrap_or_default(),
        );
        for name in names {
            let child = match self.view {
                Some(view) => view.child(from, path, &name)?,
                None => from.child(&name)?,
            };
            if let Some(child) = child {
                self.copy(child, &path.join(&name), &dir, &name, depth + 1)?;
            }
        }

        if is_new && let Some(original) = from.top() {
            self.give_attributes(original, &dir)
                .with_context(|| shown(path))?;
        }
        Ok(())
    }

    /// Writes under another name first, so that a failure leaves an existing file as it was.
    fn copy_file(
        &mut self,
        from: &OwnedFd,
        source_name: &OsStr,
        to: &OwnedFd,
        name: &OsStr,
    ) -> Result<()> {
        let Some(original) = open_regular_file(from, source_name)? else {
            return Ok(());
        };
        replace(to, name, |temporary| {
            let mut copy = inode::create_file(to, temporary)?;
            self.copied.bytes += copy_content(&original, &mut copy, self.cancel)?;
            self.give_attributes(&original, &copy)
        })?;
        self.copied.files += 1;
        Ok(())
    }

    fn copy_link(
        &mut self,
        from: &OwnedFd,
        source_name: &OsStr,
        to: &OwnedFd,
        name: &OsStr,
    ) -> Result<()> {
        let target = fs::readlinkat(from, source_name, Vec::new())?;
        replace(to, name, |temporary| {
            fs::symlinkat(&target, to, temporary)?;
            if let Some(Owner { uid, gid }) = self.owner {
                let (uid, gid) = (Uid::from_raw(uid), Gid::from_raw(gid));
                fs::chownat(
                    to,
                    temporary,
                    Some(uid),
                    Some(gid),
                    AtFlags::SYMLINK_NOFOLLOW,
                )?;
            }
            Ok(())
        })?;
        self.copied.files += 1;
        Ok(())
    }

    /// Copies the permissions and the time. Set-ID bits and file capabilities are left out, since
    /// the copy has another owner.
    fn give_attributes(&self, original: impl AsFd, copy: impl AsFd) -> io::Result<()> {
        let mut attributes = Attributes::of(original)?;
        attributes.mode &= 0o777;
        attributes.extended.clear();
        (attributes.uid, attributes.gid) = match self.owner {
            Some(owner) => (owner.uid, owner.gid),
            None => (
                rustix::process::geteuid().as_raw(),
                rustix::process::getegid().as_raw(),
            ),
        };
        attributes.apply(copy)
    }
}

/// Copies a file's bytes, and returns how many there were. A large file keeps its holes.
fn copy_content(
    mut original: &File,
    copy: &mut File,
    cancel: &CancellationToken,
) -> io::Result<u64> {
    let check_cancel = || {
        if cancel.is_cancelled() {
            return Err(io::Error::other("the caller has gone"));
        }
        Ok(())
    };
    check_cancel()?;
    // The length is fixed now, so that an app that keeps appending cannot keep the copy from ending.
    let length = original.metadata()?.len();
    if length <= MIN_LENGTH {
        return io::copy(&mut original.take(MIN_LENGTH), copy);
    }

    let mut offset = 0;
    while offset < length {
        check_cancel()?;
        let start = match fs::seek(original, fs::SeekFrom::Data(offset)) {
            Ok(start) if start < length => start,
            Ok(_) | Err(Errno::NXIO) => break,
            Err(error) => return Err(error.into()),
        };
        let hole = fs::seek(original, fs::SeekFrom::Hole(start))?;
        offset = hole.clamp(start + 1, start + CHUNK_SIZE).min(length);
        original.seek(SeekFrom::Start(start))?;
        copy.seek(SeekFrom::Start(start))?;
        io::copy(&mut original.take(offset - start), copy)?;
    }
    copy.set_len(length)?;
    Ok(length)
}

/// Has `create` make a file under a new name in `dir`, and renames that to `name`.
fn replace(
    dir: &OwnedFd,
    name: &OsStr,
    create: impl FnOnce(&OsStr) -> io::Result<()>,
) -> Result<()> {
    // From outside the app's mount namespace, a rename would detach what is mounted there.
    let existing = fs::statx(dir, name, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::TYPE).or_absent()?;
    if let Some(existing) = existing {
        ensure!(
            !existing
                .stx_attributes
                .contains(StatxAttributes::MOUNT_ROOT),
            "a volume is mounted there, which cannot be replaced"
        );
    }

    let temporary = format!(".nacelle-{}", id::short(&id::random()?));
    let outcome =
        create(temporary.as_ref()).and_then(|()| Ok(fs::renameat(dir, &temporary, dir, name)?));
    if outcome.is_err() {
        let _ = fs::unlinkat(dir, &temporary, AtFlags::empty());
    }
    Ok(outcome?)
}

/// Opens a file, unless it has gone. It is checked first, since the app may have put a device there.
fn open_regular_file(dir: &OwnedFd, name: &OsStr) -> Result<Option<File>> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let Some(handle) = fs::openat(dir, name, flags, Mode::empty()).or_absent()? else {
        return Ok(None);
    };
    let kind = FileType::from_raw_mode(fs::fstat(&handle)?.st_mode);
    ensure!(kind.is_file(), "it was replaced meanwhile");
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    Ok(Some(
        fs::open(through_proc(&handle), flags, Mode::empty())?.into(),
    ))
}

fn identity(dir: &OwnedFd) -> io::Result<(u64, u64)> {
    let metadata = File::from(dir.try_clone()?).metadata()?;
    Ok((metadata.dev(), metadata.ino()))
}

fn is_the_kernels(dir: &Merged) -> bool {
    let kinds = [statfs::PROC_SUPER_MAGIC, statfs::SYSFS_MAGIC];
    let filesystem = dir.top().and_then(|dir| fstatfs(dir).ok());
    filesystem.is_some_and(|filesystem| kinds.contains(&filesystem.filesystem_type()))
}

fn shown(path: &Path) -> String {
    Path::new("/").join(path).display().to_string()
}
