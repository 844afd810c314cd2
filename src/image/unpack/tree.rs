//! The directory that one layer is written to.
//!
//! Paths are resolved here, a step at a time, against this layer and those below it; the kernel is only ever given one
//! name in one open directory, or a path with links forbidden. So no entry can reach outside.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags, Timespec, XattrFlags};
use rustix::io::Errno;
use stage1::error::OrAbsent;
use stage1::inode::{self, Attributes};
use stage1::paths::open_subdir;

use super::archive::{Content, Entry};
use crate::image::view::{Merged, Node, Step, Walk, opaque_attribute};
use crate::support::tree;

const WHITEOUT_PREFIX: &[u8] = b".wh.";
const OPAQUE_MARKER: &[u8] = b".wh..wh..opq";
/// A run of zeros this long in a sparse file becomes a hole.
const BLOCK: usize = 4096;

/// An open directory of this layer, and its path with no link in it.
type Place = (Rc<OwnedFd>, PathBuf);

pub struct LayerTree<'a> {
    root: Rc<OwnedFd>,
    lower: Option<Merged>,
    wait_for_lower: Option<Box<dyn FnOnce() -> Result<Merged> + 'a>>,
    /// Paths at which, and directories below which, lower layers no longer show.
    hidden: BTreeSet<PathBuf>,
    emptied: BTreeSet<PathBuf>,
    /// Applied last, since filling a directory changes its time and would inherit its ACL.
    directories: BTreeMap<PathBuf, Attributes>,
    /// The last parent directory asked for, which most entries share with the one before.
    recent: Option<(PathBuf, Place)>,
    buffer: Vec<u8>,
}

impl<'a> LayerTree<'a> {
    pub fn create(target: &Path, lower: impl FnOnce() -> Result<Merged> + 'a) -> Result<Self> {
        std::fs::create_dir(target).with_context(|| format!("create {}", target.display()))?;
        Ok(Self {
            root: Rc::new(open_subdir(fs::CWD, target)?),
            lower: None,
            wait_for_lower: Some(Box::new(lower)),
            hidden: BTreeSet::new(),
            emptied: BTreeSet::new(),
            directories: BTreeMap::new(),
            recent: None,
            buffer: vec![0; 32 * BLOCK],
        })
    }

    pub fn add(&mut self, Entry { path, attributes, content }: Entry<'_>) -> Result<()> {
        let Some((parent, name)) = path.parent().zip(path.file_name()) else {
            ensure!(matches!(content, Content::Directory), "the root must be a directory");
            self.directories.insert(path, attributes);
            return Ok(());
        };
        let (dir, dir_path) = self.enter(parent)?;
        let path = dir_path.join(name);

        if name.as_bytes() == OPAQUE_MARKER {
            self.emptied.insert(dir_path);
            return Ok(());
        }
        if let Some(victim) = name.as_bytes().strip_prefix(WHITEOUT_PREFIX) {
            ensure!(!matches!(victim, b"" | b"." | b".."), "the whiteout names no file");
            self.hidden.insert(dir_path.join(OsStr::from_bytes(victim)));
            self.recent = None;
            return Ok(());
        }
        match content {
            Content::Directory => {
                if kind_at(&dir, name)? != Some(FileType::Directory) {
                    self.replace(&dir, &path, || fs::mkdirat(&dir, name, Mode::RWXU))?;
                }
                self.directories.insert(path, attributes);
            }
            Content::File { data, size, sparse } => {
                let file = self.replace(&dir, &path, || inode::create_file(&dir, name))?;
                self.fill(&file, data, size, sparse)?;
                attributes.apply(&file)?;
            }
            Content::Symlink(target) => {
                self.replace(&dir, &path, || fs::symlinkat(&target, &dir, name))?;
                attributes.apply_at(&dir, name, FileType::Symlink)?;
            }
            Content::HardLink(target) => {
                let (source_dir, source_path) =
                    self.link_source(&target).with_context(|| format!("link to /{}", target.display()))?;
                let source = source_path.file_name().unwrap_or_default();
                if source_path != path {
                    self.replace(&dir, &path, || fs::linkat(&source_dir, source, &dir, name, AtFlags::empty()))?;
                }
            }
            // This is overlayfs's own whiteout, as in an archive of somebody's upper directory.
            Content::Node(FileType::CharacterDevice, 0) => self.clear(&dir, &path)?,
            // Only real root can make one, and an image's devices cannot be opened anyway.
            Content::Node(kind, _) if !kind.is_fifo() && stage1::users::is_rootless() => self.clear(&dir, &path)?,
            Content::Node(kind, device) => {
                self.replace(&dir, &path, || fs::mknodat(&dir, name, kind, Mode::empty(), device))?;
                attributes.apply_at(&dir, name, kind)?;
            }
        }
        Ok(())
    }

    /// Creates something at `path`, in `dir`, in place of whatever this layer has there.
    fn replace<T>(&mut self, dir: &OwnedFd, path: &Path, create: impl Fn() -> rustix::io::Result<T>) -> Result<T> {
        match create() {
            Err(Errno::EXIST) => self.clear(dir, path)?,
            created => return Ok(created.map_err(io::Error::from)?),
        }
        Ok(create().map_err(io::Error::from)?)
    }

    fn clear(&mut self, dir: &OwnedFd, path: &Path) -> io::Result<()> {
        self.recent = None;
        self.hidden.insert(path.into());
        tree::remove_at(dir, path.file_name().unwrap_or_default())
    }

    fn fill(&mut self, file: &File, data: &mut dyn Read, size: u64, sparse: bool) -> io::Result<()> {
        let mut offset = 0;
        while offset < size {
            let length = usize::try_from(size - offset).unwrap_or(usize::MAX).min(self.buffer.len());
            let chunk = &mut self.buffer[..length];
            data.read_exact(chunk)?;
            for piece in chunk.chunks(if sparse { BLOCK } else { length }) {
                if !sparse || piece != &[0; BLOCK][..piece.len()] {
                    file.write_all_at(piece, offset)?;
                }
                offset += piece.len() as u64;
            }
        }
        if sparse { file.set_len(size) } else { Ok(()) }
    }

    /// A link cannot cross layers, so a file from below is copied up first.
    fn link_source(&mut self, target: &Path) -> Result<Place> {
        let (parent, name) = target.parent().zip(target.file_name()).context("it is the root")?;
        let (dir, dir_path) = self.enter(parent)?;
        let path = dir_path.join(name);
        if kind_at(&dir, name)?.is_none() {
            let Some(Node::Leaf { parent, .. }) = self.visible_below(&path)? else { bail!("there is no such file") };
            inode::copy(parent, &dir, name)?;
        }
        Ok((dir, path))
    }

    /// Opens the directory that `path` leads to, and brings it into this layer if it is missing.
    fn enter(&mut self, path: &Path) -> Result<Place> {
        if let Some((_, place)) = self.recent.as_ref().filter(|(recent, _)| recent == path) {
            return Ok(place.clone());
        }
        let place = match self.open(path) {
            Ok(dir) => (dir, path.to_owned()),
            Err(_) => self.enter_stepwise(path)?,
        };
        self.recent = Some((path.to_owned(), place.clone()));
        Ok(place)
    }

    fn enter_stepwise(&mut self, path: &Path) -> Result<Place> {
        let (mut dir, mut at, mut walk) = (self.root.clone(), PathBuf::new(), Walk::new(path));
        while let Some(step) = walk.next() {
            match step {
                Step::Root => at.clear(),
                Step::Up => drop(at.pop()),
                Step::Down(name) => {
                    let next = at.join(&name);
                    let (holder, kind) = match kind_at(&dir, &name)? {
                        Some(kind) => (dir.clone(), kind),
                        None => self.bring_up(&dir, &next)?,
                    };
                    match kind {
                        FileType::Directory => at = next,
                        FileType::Symlink => walk.follow(&holder, &name)?,
                        _ => bail!("/{} is not a directory", next.display()),
                    }
                }
            }
            dir = self.open(&at)?;
        }
        Ok((dir, at))
    }

    /// For a `path` that this layer lacks: what is there, and the directory that has it. A directory is made here.
    fn bring_up(&mut self, dir: &Rc<OwnedFd>, path: &Path) -> Result<(Rc<OwnedFd>, FileType)> {
        let below = match self.visible_below(path)? {
            Some(Node::Leaf { parent, kind }) => return Ok((parent, kind)),
            Some(Node::Directory(merged)) => Some(merged),
            None => None,
        };
        fs::mkdirat(dir, path.file_name().unwrap_or_default(), Mode::RWXU).map_err(io::Error::from)?;
        self.directories.insert(path.into(), inherited(below.as_ref())?);
        Ok((dir.clone(), FileType::Directory))
    }

    fn open(&self, path: &Path) -> rustix::io::Result<Rc<OwnedFd>> {
        if path.as_os_str().is_empty() {
            return Ok(self.root.clone());
        }
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        fs::openat2(&self.root, path, flags, Mode::empty(), ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS)
            .map(Rc::new)
    }

    fn lower(&mut self) -> Result<Merged> {
        if let Some(wait) = self.wait_for_lower.take() {
            self.lower = Some(wait()?);
        }
        self.lower.clone().context("the layers below are missing")
    }

    fn visible_below(&mut self, path: &Path) -> Result<Option<Node>> {
        if self.hidden.contains(path) { Ok(None) } else { self.below(path) }
    }

    /// What the lower layers have at `path`, unless this layer hides one of its parents' content.
    fn below(&mut self, path: &Path) -> Result<Option<Node>> {
        if path.ancestors().skip(1).any(|parent| self.hidden.contains(parent) || self.emptied.contains(parent)) {
            return Ok(None);
        }
        let mut node = Some(Node::Directory(self.lower()?));
        for name in path {
            let Some(Node::Directory(dir)) = node else { return Ok(None) };
            node = dir.child(name)?;
        }
        Ok(node)
    }

    /// Writes the whiteouts and the directories' attributes.
    pub fn finish(mut self) -> Result<()> {
        let (lower, top) = (self.lower()?, PathBuf::new());
        // overlayfs ignores the opaque mark on a layer's root.
        if self.emptied.remove(&top) {
            self.hidden.extend(lower.names()?.into_iter().map(PathBuf::from));
        }
        for path in &self.hidden | &self.emptied {
            self.hide(&path).with_context(|| format!("hide /{}", path.display()))?;
        }
        self.directories.entry(top).or_insert(inherited(Some(&lower))?);
        for (path, attributes) in &self.directories {
            if let Some(dir) = self.open_if_still_there(path)? {
                attributes.apply(&dir).with_context(|| format!("set the attributes of /{}", path.display()))?;
            }
        }
        Ok(())
    }

    /// A whiteout with nothing under it would show in a listing, so only needed ones are made.
    fn hide(&mut self, path: &Path) -> Result<()> {
        let Some((parent, name)) = path.parent().zip(path.file_name()) else { return Ok(()) };
        let (Some(_), Some(dir)) = (self.below(path)?, self.open_if_still_there(parent)?) else { return Ok(()) };
        match kind_at(&dir, name)? {
            None => fs::mknodat(&dir, name, FileType::CharacterDevice, Mode::empty(), 0)?,
            Some(FileType::Directory) => {
                fs::fsetxattr(open_subdir(&dir, name)?, opaque_attribute(), b"y", XattrFlags::empty())?
            }
            Some(_) => {}
        }
        Ok(())
    }

    /// A later entry may have put something else in the place of a directory, or of its parent.
    fn open_if_still_there(&self, path: &Path) -> io::Result<Option<Rc<OwnedFd>>> {
        match self.open(path) {
            Err(Errno::NOTDIR | Errno::LOOP) => Ok(None),
            opened => opened.or_absent(),
        }
    }
}

fn kind_at(dir: &OwnedFd, name: &OsStr) -> io::Result<Option<FileType>> {
    Ok(fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW).or_absent()?.map(|stat| FileType::from_raw_mode(stat.st_mode)))
}

/// For a directory that the archive does not describe.
fn inherited(below: Option<&Merged>) -> io::Result<Attributes> {
    let plain = Attributes { mode: 0o755, uid: 0, gid: 0, modified: Timespec::default(), extended: Vec::new() };
    below.and_then(Merged::top).map_or(Ok(plain), Attributes::of)
}
