//! The directory that one layer is written to.
//!
//! Paths are resolved here, a step at a time, against this layer and those below it; the kernel is only ever given one
//! name in one open directory, or a path with links forbidden. So no entry can reach outside.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use linux::inode::{self, Attributes};
use linux::paths::open_subdir;
use protocol::error::OrAbsent;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags, Timespec, XattrFlags};
use rustix::io::Errno;

use super::Stacking;
use super::archive::{Content, Entry};
use super::sparse::Extent;
use crate::image::view::{Merged, Node, Walk, opaque_attribute};
use crate::support::{text, tree};

const WHITEOUT_PREFIX: &[u8] = b".wh.";
const OPAQUE_MARKER: &[u8] = b".wh..wh..opq";
/// For what must be remembered until the end of the archive: its directories and whiteouts.
const MAX_REMEMBERED: usize = 256 << 20;

/// An open directory of this layer, and its path with no link in it.
type Place = (Rc<OwnedFd>, PathBuf);

pub struct LayerTree<'a> {
    root: Rc<OwnedFd>,
    stacking: Stacking,
    lower: Option<Merged>,
    wait_for_lower: Option<Box<dyn FnOnce() -> Result<Merged> + 'a>>,
    /// Paths at which, and directories below which, lower layers no longer show.
    hidden: BTreeSet<PathBuf>,
    emptied: BTreeSet<PathBuf>,
    /// Applied last, since filling a directory changes its time and would inherit its ACL.
    directories: BTreeMap<PathBuf, Attributes>,
    /// The last entry's directory, which most entries share with the one before.
    recent: Option<Place>,
    remembered_bytes: usize,
    /// The inodes of lower layers that this one has hard links to. They must not be changed.
    borrowed: BTreeSet<u64>,
    has_warned_of_attributes: bool,
    buffer: Vec<u8>,
}

impl<'a> LayerTree<'a> {
    pub fn create(
        target: &Path,
        stacking: Stacking,
        lower: impl FnOnce() -> Result<Merged> + 'a,
    ) -> Result<Self> {
        std::fs::create_dir(target).with_context(|| format!("create {}", target.display()))?;
        Ok(Self {
            root: Rc::new(open_subdir(fs::CWD, target)?),
            stacking,
            lower: None,
            wait_for_lower: Some(Box::new(lower)),
            hidden: BTreeSet::new(),
            emptied: BTreeSet::new(),
            directories: BTreeMap::new(),
            recent: None,
            remembered_bytes: 0,
            borrowed: BTreeSet::new(),
            has_warned_of_attributes: false,
            buffer: vec![0; 128 << 10],
        })
    }

    pub fn add(
        &mut self,
        Entry {
            path,
            attributes,
            content,
        }: Entry<'_>,
    ) -> Result<()> {
        let Some((parent, name)) = path.parent().zip(path.file_name()) else {
            // Nothing can take the place of the root.
            return if matches!(content, Content::Directory) {
                self.describe(path, attributes)
            } else {
                Ok(())
            };
        };
        let (dir, dir_path) = self.enter(parent)?;
        let path = dir_path.join(name);

        if name.as_bytes() == OPAQUE_MARKER {
            self.remember(&dir_path, 0)?;
            self.emptied.insert(dir_path);
            return Ok(());
        }
        if let Some(victim) = name.as_bytes().strip_prefix(WHITEOUT_PREFIX) {
            ensure!(
                !matches!(victim, b"" | b"." | b".."),
                "the whiteout names no file"
            );
            self.remember(&path, 0)?;
            self.hidden.insert(dir_path.join(OsStr::from_bytes(victim)));
            return Ok(());
        }
        match content {
            Content::Directory => {
                if kind_at(&dir, name)? != Some(FileType::Directory) {
                    self.replace(&dir, &path, || fs::mkdirat(&dir, name, Mode::RWXU))?;
                }
                self.describe(path, attributes)?;
            }
            Content::File {
                data,
                size,
                extents,
            } => {
                let file = self.replace(&dir, &path, || inode::create_file(&dir, name))?;
                self.fill(&file, data, size, &extents)?;
                self.apply(&attributes, &file, &path)?;
            }
            Content::Symlink(target) => {
                self.replace(&dir, &path, || fs::symlinkat(&target, &dir, name))?;
                attributes.apply_at(&dir, name, FileType::Symlink)?;
            }
            Content::HardLink(target) => {
                self.link(&dir, &path, &target, &attributes)
                    .with_context(|| format!("link to /{}", target.display()))?;
            }
            // This is overlayfs's own whiteout, as in an archive of somebody's upper directory.
            Content::Node(FileType::CharacterDevice, 0) => self.clear(&dir, &path)?,
            // Only real root can make a device node.
            Content::Node(kind, _) if !kind.is_fifo() && linux::users::is_rootless() => {
                self.clear(&dir, &path)?
            }
            Content::Node(kind, device) => {
                self.replace(&dir, &path, || {
                    fs::mknodat(&dir, name, kind, Mode::empty(), device)
                })?;
                attributes.apply_at(&dir, name, kind)?;
            }
        }
        Ok(())
    }

    /// Makes `path`, in `dir`, another name for `target`. As in containerd, the link's own header then says what
    /// attributes the file has.
    fn link(
        &mut self,
        dir: &OwnedFd,
        path: &Path,
        target: &Path,
        attributes: &Attributes,
    ) -> Result<()> {
        let (source_dir, source_path) = self.link_source(target)?;
        if source_path == path {
            return Ok(());
        }
        ensure!(
            !source_path.starts_with(path),
            "it would replace its own target"
        );
        let (name, source) = (
            path.file_name().unwrap_or_default(),
            source_path.file_name().unwrap_or_default(),
        );
        self.replace(dir, path, || {
            fs::linkat(&source_dir, source, dir, name, AtFlags::empty())
        })?;

        let stat = fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW)?;
        if !self.has(&source_path)? {
            self.remember(path, 0)?;
            self.borrowed.insert(stat.st_ino);
        }
        match FileType::from_raw_mode(stat.st_mode) {
            _ if self.borrowed.contains(&stat.st_ino) => Ok(()),
            FileType::RegularFile => {
                Ok(self.apply(attributes, inode::open_file(dir, name)?, path)?)
            }
            kind => Ok(attributes.apply_at(dir, name, kind)?),
        }
    }

    /// One warning is enough for a layer, in which every file may have the same attribute.
    fn apply(&mut self, attributes: &Attributes, file: impl AsFd, path: &Path) -> io::Result<()> {
        let unsupported = attributes.apply_and_list_unsupported(file)?;
        if let Some(name) = unsupported
            .first()
            .filter(|_| !self.has_warned_of_attributes)
        {
            self.has_warned_of_attributes = true;
            let what = format!(
                "the attribute {} of /{}",
                String::from_utf8_lossy(name),
                path.display()
            );
            tracing::warn!(
                "the store's filesystem cannot hold {}; leaving out all such",
                text::printable(&what)
            );
        }
        Ok(())
    }

    /// Creates something at `path`, in `dir`, in place of whatever this layer has there.
    fn replace<T>(
        &mut self,
        dir: &OwnedFd,
        path: &Path,
        create: impl Fn() -> rustix::io::Result<T>,
    ) -> Result<T> {
        match create() {
            Err(Errno::EXIST) => self.clear(dir, path)?,
            created => return Ok(created.map_err(io::Error::from)?),
        }
        Ok(create().map_err(io::Error::from)?)
    }

    fn clear(&mut self, dir: &OwnedFd, path: &Path) -> Result<()> {
        self.remember(path, 0)?;
        self.hidden.insert(path.into());
        Ok(tree::remove_at(dir, path.file_name().unwrap_or_default())?)
    }

    fn describe(&mut self, directory: PathBuf, attributes: Attributes) -> Result<()> {
        self.remember(
            &directory,
            attributes
                .extended
                .iter()
                .map(|(name, value)| name.len() + value.len() + 64)
                .sum(),
        )?;
        self.directories.insert(directory, attributes);
        Ok(())
    }

    fn remember(&mut self, path: &Path, more_bytes: usize) -> Result<()> {
        self.remembered_bytes += path.as_os_str().len() + more_bytes + 160;
        ensure!(
            self.remembered_bytes <= MAX_REMEMBERED,
            "the layer's directories and whiteouts take more than {} MiB to describe",
            MAX_REMEMBERED >> 20
        );
        Ok(())
    }

    fn fill(
        &mut self,
        file: &File,
        data: &mut dyn Read,
        size: u64,
        extents: &[Extent],
    ) -> io::Result<()> {
        for &(start, length) in extents {
            for offset in (start..start + length).step_by(self.buffer.len()) {
                let chunk = usize::try_from(start + length - offset)
                    .unwrap_or(usize::MAX)
                    .min(self.buffer.len());
                data.read_exact(&mut self.buffer[..chunk])?;
                file.write_all_at(&self.buffer[..chunk], offset)?;
            }
        }
        // So that the disk works while we do, rather than at the end. It is only advice.
        if size >= self.buffer.len() as u64 {
            let _ = linux::sys::file::begin_write_back(file.as_fd());
        }
        if extents == [(0, size)] {
            Ok(())
        } else {
            file.set_len(size)
        }
    }

    /// The directory that has `target`, and its path. That may be a lower layer's, since none ever changes.
    fn link_source(&mut self, target: &Path) -> Result<Place> {
        let (parent, name) = target
            .parent()
            .zip(target.file_name())
            .context("it is the root")?;
        let path = self.resolve(parent)?.join(name);
        match self.find(&path)? {
            Some((_, FileType::Directory)) => bail!("it is a directory"),
            Some((holder, _)) => Ok((holder, path)),
            None => bail!("there is no such file"),
        }
    }

    /// Opens the directory that `path` leads to, and brings it into this layer if it is missing.
    fn enter(&mut self, path: &Path) -> Result<Place> {
        if let Some(place) = self.recent.as_ref().filter(|(_, recent)| recent == path) {
            return Ok(place.clone());
        }
        let place = match self.open(path) {
            Ok(dir) => (dir, path.to_owned()),
            Err(_) => self.resolve(path).and_then(|real| self.bring_up(&real))?,
        };
        Ok(self.recent.insert(place).clone())
    }

    /// The path with no link in it of the directory that `path` leads to, or would once it is made. A directory takes
    /// the place of a lower layer's file, and of a lower layer's link that leads to a file.
    fn resolve(&mut self, path: &Path) -> Result<PathBuf> {
        if self.open(path).is_ok() {
            return Ok(path.into());
        }
        let (mut at, mut walk) = (PathBuf::new(), Walk::new(path));
        while let Some(name) = walk.next_name(&mut at) {
            let next = at.join(&name);
            match self.find(&next)? {
                None | Some((_, FileType::Directory)) => at = next,
                Some((holder, FileType::Symlink)) if self.follows_link(&next)? => {
                    walk.follow(&holder, &name)?
                }
                Some(_) if self.has(&next)? => bail!("/{} is not a directory", next.display()),
                Some(_) => at = next,
            }
        }
        Ok(at)
    }

    fn follows_link(&mut self, link: &Path) -> Result<bool> {
        Ok(self.has(link)? || (self.stacking == Stacking::InOrder && !self.leads_to_file(link)?))
    }

    /// Whether following `path` meets something that is neither a directory nor a link.
    fn leads_to_file(&mut self, path: &Path) -> Result<bool> {
        let (mut at, mut walk) = (PathBuf::new(), Walk::new(path));
        while let Some(name) = walk.next_name(&mut at) {
            match self.find(&at.join(&name))? {
                None | Some((_, FileType::Directory)) => at.push(name),
                Some((holder, FileType::Symlink)) => walk.follow(&holder, &name)?,
                Some(_) => return Ok(true),
            }
        }
        Ok(false)
    }

    /// Whether this layer itself has something at a path with no link in it.
    fn has(&self, path: &Path) -> io::Result<bool> {
        let Some(dir) = self.open_if_still_there(path.parent().unwrap_or(path))? else {
            return Ok(false);
        };
        Ok(kind_at(&dir, path.file_name().unwrap_or_default())?.is_some())
    }

    /// What is at a path with no link in it, in this layer or below, and the real directory that has it if it is no
    /// directory itself.
    fn find(&mut self, path: &Path) -> Result<Option<(Rc<OwnedFd>, FileType)>> {
        if let Some(dir) = self.open_if_still_there(path.parent().unwrap_or(path))?
            && let Some(kind) = kind_at(&dir, path.file_name().unwrap_or_default())?
        {
            return Ok(Some((dir, kind)));
        }
        Ok(self.visible_below(path)?.map(|node| match node {
            Node::Leaf { parent, kind } => (parent, kind),
            Node::Directory(_) => (self.root.clone(), FileType::Directory),
        }))
    }

    /// Makes those directories of a resolved path that this layer lacks, each like its namesake below.
    fn bring_up(&mut self, path: &Path) -> Result<Place> {
        let (mut dir, mut at) = (self.root.clone(), PathBuf::new());
        for name in path {
            at.push(name);
            if kind_at(&dir, name)?.is_none() {
                let below = self.directory_below(&at)?;
                fs::mkdirat(&dir, name, Mode::RWXU).map_err(io::Error::from)?;
                let mut attributes = inherited(below.as_ref())?;
                if below.is_none() {
                    attributes.gid = self.group_for_new_directory(&at);
                }
                self.describe(at.clone(), attributes)?;
            }
            dir = Rc::new(open_subdir(&dir, name).map_err(io::Error::from)?);
        }
        Ok((dir, at))
    }

    /// The directory that the lower layers have at `path`, or that their link there leads to.
    fn directory_below(&mut self, path: &Path) -> Result<Option<Merged>> {
        let mut node = self.visible_below(path)?;
        if let Some(Node::Leaf {
            kind: FileType::Symlink,
            ..
        }) = node
        {
            node = self.lower()?.resolve(path)?.map(|(target, _)| target);
        }
        Ok(if let Some(Node::Directory(merged)) = node {
            Some(merged)
        } else {
            None
        })
    }

    /// As mkdir gives it: root's, or that of a parent with the set-group-ID bit. The root never has that bit.
    fn group_for_new_directory(&self, path: &Path) -> u32 {
        let parent = path
            .parent()
            .filter(|parent| !parent.as_os_str().is_empty());
        match parent.and_then(|parent| self.directories.get(parent)) {
            Some(parent) if parent.mode & Mode::SGID.bits() != 0 => parent.gid,
            _ => 0,
        }
    }

    fn open(&self, path: &Path) -> rustix::io::Result<Rc<OwnedFd>> {
        if path.as_os_str().is_empty() {
            return Ok(self.root.clone());
        }
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        fs::openat2(
            &self.root,
            path,
            flags,
            Mode::empty(),
            ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS,
        )
        .map(Rc::new)
    }

    /// The layers below. The first call waits for them.
    pub fn lower(&mut self) -> Result<Merged> {
        if let Some(wait) = self.wait_for_lower.take() {
            self.lower = Some(wait()?);
        }
        self.lower.clone().context("the layers below are missing")
    }

    fn visible_below(&mut self, path: &Path) -> Result<Option<Node>> {
        if self.hidden.contains(path) {
            Ok(None)
        } else {
            self.below(path)
        }
    }

    /// What the lower layers have at `path`, unless this layer hides one of its parents' content.
    fn below(&mut self, path: &Path) -> Result<Option<Node>> {
        if path
            .ancestors()
            .skip(1)
            .any(|parent| self.hidden.contains(parent) || self.emptied.contains(parent))
        {
            return Ok(None);
        }
        let mut node = Some(Node::Directory(self.lower()?));
        for name in path {
            let Some(Node::Directory(dir)) = node else {
                return Ok(None);
            };
            node = dir.child(name)?;
        }
        Ok(node)
    }

    /// Writes the whiteouts and the directories' attributes.
    pub fn finish(mut self) -> Result<()> {
        let (lower, top) = (self.lower()?, PathBuf::new());
        // overlayfs ignores the opaque mark on a layer's root.
        if self.emptied.remove(&top) && self.stacking == Stacking::InOrder {
            self.hidden
                .extend(lower.names()?.into_iter().map(PathBuf::from));
        }
        for path in &self.hidden | &self.emptied {
            self.hide(&path)
                .with_context(|| format!("hide /{}", path.display()))?;
        }
        self.directories
            .entry(top)
            .or_insert(inherited(Some(&lower))?);
        for (path, attributes) in std::mem::take(&mut self.directories) {
            if let Some(dir) = self.open_if_still_there(&path)? {
                self.apply(&attributes, &dir, &path)
                    .with_context(|| format!("set the attributes of /{}", path.display()))?;
            }
        }
        Ok(())
    }

    /// A whiteout with nothing under it would show in a listing, so only needed ones are made.
    fn hide(&mut self, path: &Path) -> Result<()> {
        let Some((parent, name)) = path.parent().zip(path.file_name()) else {
            return Ok(());
        };
        let (Some(_), Some(dir)) = (self.below(path)?, self.open_if_still_there(parent)?) else {
            return Ok(());
        };
        match kind_at(&dir, name)? {
            None => fs::mknodat(&dir, name, FileType::CharacterDevice, Mode::empty(), 0)?,
            Some(FileType::Directory)
                if self.stacking == Stacking::InOrder || self.emptied.contains(path) =>
            {
                fs::fsetxattr(
                    open_subdir(&dir, name)?,
                    opaque_attribute(),
                    b"y",
                    XattrFlags::empty(),
                )?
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
    Ok(fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW)
        .or_absent()?
        .map(|stat| FileType::from_raw_mode(stat.st_mode)))
}

/// For a directory that the archive does not describe.
fn inherited(below: Option<&Merged>) -> io::Result<Attributes> {
    let plain = Attributes {
        mode: 0o755,
        uid: 0,
        gid: 0,
        modified: Timespec::default(),
        extended: Vec::new(),
    };
    below
        .and_then(Merged::top)
        .map_or(Ok(plain), Attributes::of)
}
