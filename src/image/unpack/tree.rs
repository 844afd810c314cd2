//! Writes an archive's entries to the directory of one layer.
//!
//! Paths are resolved here, one step at a time, against this layer and those below it. The kernel
//! is only ever given one name in an open directory, or a path in which links are forbidden. So no
//! entry can reach outside. A *resolved* path is one that has no link in it.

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
use crate::image::view::{Merged, Node, opaque_attribute};
use crate::image::walk::Walk;
use crate::support::{text, tree};

const WHITEOUT_PREFIX: &[u8] = b".wh.";
const OPAQUE_MARKER: &[u8] = b".wh..wh..opq";
/// The memory limit for directories and whiteouts, which must be remembered until the end of the
/// archive.
const MAX_REMEMBERED: usize = 256 << 20;
/// What a path counts towards that limit, beyond its own length.
const PATH_OVERHEAD: usize = 160;
/// What an extended attribute counts towards that limit, beyond its name and value.
const ATTRIBUTE_OVERHEAD: usize = 64;

/// An open directory of this layer, and its resolved path.
type OpenDir = (Rc<OwnedFd>, PathBuf);

/// A layer that is being written.
pub struct LayerTree<'a> {
    root: Rc<OwnedFd>,
    stacking: Stacking,
    lower: Option<Merged>,
    wait_for_lower: Option<Box<dyn FnOnce() -> Result<Merged> + 'a>>,
    /// The paths at which lower layers no longer show.
    hidden: BTreeSet<PathBuf>,
    /// The directories below which lower layers no longer show.
    emptied: BTreeSet<PathBuf>,
    /// The directories' attributes. They are applied last, since filling a directory changes its
    /// time, and new files would inherit its ACL.
    directories: BTreeMap<PathBuf, Attributes>,
    /// The last entry's directory, which most entries share with the one before.
    last_dir: Option<OpenDir>,
    remembered_bytes: usize,
    /// The inodes of lower layers that this one has hard links to. They must not be changed.
    lower_inodes: BTreeSet<u64>,
    has_warned_of_attributes: bool,
    buffer: Vec<u8>,
}

impl<'a> LayerTree<'a> {
    /// Creates the directory `target`. `lower` is called when the layers below are first needed.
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
            last_dir: None,
            remembered_bytes: 0,
            lower_inodes: BTreeSet::new(),
            has_warned_of_attributes: false,
            buffer: vec![0; 128 << 10],
        })
    }

    /// Writes one entry. A whiteout is only noted, for `finish` to write.
    pub fn add(&mut self, entry: Entry<'_>) -> Result<()> {
        let Entry {
            path,
            attributes,
            content,
        } = entry;
        let Some((parent, name)) = path.parent().zip(path.file_name()) else {
            // Nothing can replace the root, but a directory entry gives it its attributes.
            if matches!(content, Content::Directory) {
                self.defer_attributes(path, attributes)?;
            }
            return Ok(());
        };
        let (dir, dir_path) = self.open_or_create_dir(parent)?;
        let path = dir_path.join(name);

        if name.as_bytes() == OPAQUE_MARKER {
            self.charge_memory(&dir_path, 0)?;
            self.emptied.insert(dir_path);
            return Ok(());
        }
        if let Some(hidden_name) = name.as_bytes().strip_prefix(WHITEOUT_PREFIX) {
            ensure!(
                !matches!(hidden_name, b"" | b"." | b".."),
                "the whiteout names no file"
            );
            self.charge_memory(&path, 0)?;
            self.hidden
                .insert(dir_path.join(OsStr::from_bytes(hidden_name)));
            return Ok(());
        }

        match content {
            Content::Directory => {
                if kind_at(&dir, name)? != Some(FileType::Directory) {
                    self.replace(&dir, &path, || fs::mkdirat(&dir, name, Mode::RWXU))?;
                }
                self.defer_attributes(path, attributes)?;
            }
            Content::File {
                data,
                size,
                extents,
            } => {
                let file = self.replace(&dir, &path, || inode::create_file(&dir, name))?;
                self.write_data(&file, data, size, &extents)?;
                self.apply_attributes(&attributes, &file, &path)?;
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

    /// Makes `path`, in `dir`, a hard link to `target`. As in containerd, the link's own header
    /// then sets the file's attributes.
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

        let name = path.file_name().unwrap_or_default();
        let source_name = source_path.file_name().unwrap_or_default();
        self.replace(dir, path, || {
            fs::linkat(&source_dir, source_name, dir, name, AtFlags::empty())
        })?;

        let stat = fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW)?;
        if !self.is_in_this_layer(&source_path)? {
            self.charge_memory(path, 0)?;
            self.lower_inodes.insert(stat.st_ino);
        }
        if self.lower_inodes.contains(&stat.st_ino) {
            return Ok(());
        }

        match FileType::from_raw_mode(stat.st_mode) {
            FileType::RegularFile => {
                self.apply_attributes(attributes, inode::open_file(dir, name)?, path)?
            }
            kind => attributes.apply_at(dir, name, kind)?,
        }
        Ok(())
    }

    /// Gives an open file its attributes, except those that the filesystem cannot hold. It warns of
    /// that only once for a layer, since every file may have the same attribute.
    fn apply_attributes(
        &mut self,
        attributes: &Attributes,
        file: impl AsFd,
        path: &Path,
    ) -> io::Result<()> {
        let unsupported = attributes.apply_and_list_unsupported(file)?;
        if !self.has_warned_of_attributes
            && let Some(name) = unsupported.first()
        {
            self.has_warned_of_attributes = true;
            let name = String::from_utf8_lossy(name);
            let what = format!("the attribute {name} of /{}", path.display());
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

    /// Removes what this layer has at `path`, in `dir`, and hides what lower layers have there.
    fn clear(&mut self, dir: &OwnedFd, path: &Path) -> Result<()> {
        self.charge_memory(path, 0)?;
        self.hidden.insert(path.into());
        Ok(tree::remove_at(dir, path.file_name().unwrap_or_default())?)
    }

    /// Keeps a directory's attributes for `finish` to apply.
    fn defer_attributes(&mut self, directory: PathBuf, attributes: Attributes) -> Result<()> {
        let extended_bytes = attributes
            .extended
            .iter()
            .map(|(name, value)| name.len() + value.len() + ATTRIBUTE_OVERHEAD)
            .sum();
        self.charge_memory(&directory, extended_bytes)?;
        self.directories.insert(directory, attributes);
        Ok(())
    }

    /// Counts a path and `more_bytes` towards `MAX_REMEMBERED`, and fails beyond that limit.
    fn charge_memory(&mut self, path: &Path, more_bytes: usize) -> Result<()> {
        self.remembered_bytes += path.as_os_str().len() + more_bytes + PATH_OVERHEAD;
        ensure!(
            self.remembered_bytes <= MAX_REMEMBERED,
            "the layer's directories and whiteouts take more than {} MiB to describe",
            MAX_REMEMBERED >> 20
        );
        Ok(())
    }

    /// Copies each extent from `data` to its place in `file`.
    fn write_data(
        &mut self,
        file: &File,
        data: &mut dyn Read,
        size: u64,
        extents: &[Extent],
    ) -> io::Result<()> {
        for &(start, length) in extents {
            let end = start + length;
            for offset in (start..end).step_by(self.buffer.len()) {
                let remaining = usize::try_from(end - offset).unwrap_or(usize::MAX);
                let chunk = remaining.min(self.buffer.len());
                data.read_exact(&mut self.buffer[..chunk])?;
                file.write_all_at(&self.buffer[..chunk], offset)?;
            }
        }

        // Start writing a large file back now, so that the disk works during unpacking and not
        // after it. This is only advice, so an error is ignored.
        if size >= self.buffer.len() as u64 {
            let _ = linux::sys::file::begin_write_back(file.as_fd());
        }
        // A sparse file may end in a hole.
        if extents != [(0, size)] {
            file.set_len(size)?;
        }
        Ok(())
    }

    /// Returns the directory that holds a hard link's target, and the target's resolved path. The
    /// directory may be a lower layer's, since those never change.
    fn link_source(&mut self, target: &Path) -> Result<OpenDir> {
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

    /// Opens the directory that `path` leads to. If this layer lacks it, it is created.
    fn open_or_create_dir(&mut self, path: &Path) -> Result<OpenDir> {
        if let Some((dir, last_path)) = &self.last_dir
            && last_path == path
        {
            return Ok((dir.clone(), last_path.clone()));
        }

        let opened = match self.open_dir(path) {
            Ok(dir) => (dir, path.to_owned()),
            Err(_) => {
                let resolved = self.resolve(path)?;
                self.create_missing_dirs(&resolved)?
            }
        };
        self.last_dir = Some(opened.clone());
        Ok(opened)
    }

    /// Returns the resolved path of the directory that `path` leads to, or will lead to once it is
    /// made. A directory replaces a lower layer's file, and a lower layer's link that leads to a
    /// file.
    fn resolve(&mut self, path: &Path) -> Result<PathBuf> {
        if self.open_dir(path).is_ok() {
            return Ok(path.into());
        }
        let mut current = PathBuf::new();
        let mut walk = Walk::new(path);
        while let Some(name) = walk.next_name(&mut current) {
            let next = current.join(&name);
            match self.find(&next)? {
                None | Some((_, FileType::Directory)) => current = next,
                Some((holder, FileType::Symlink)) if self.follows_link(&next)? => {
                    walk.follow(&holder, &name)?
                }
                Some(_) if self.is_in_this_layer(&next)? => {
                    bail!("/{} is not a directory", next.display())
                }
                Some(_) => current = next,
            }
        }
        Ok(current)
    }

    /// Returns whether resolving a path follows `link`. If not, a directory replaces the link.
    fn follows_link(&mut self, link: &Path) -> Result<bool> {
        if self.is_in_this_layer(link)? {
            return Ok(true);
        }
        match self.stacking {
            Stacking::InOrder => Ok(!self.leads_to_file(link)?),
            Stacking::LikeContainerd => Ok(false),
        }
    }

    /// Returns whether following `path` meets something that is neither a directory nor a link.
    fn leads_to_file(&mut self, path: &Path) -> Result<bool> {
        let mut current = PathBuf::new();
        let mut walk = Walk::new(path);
        while let Some(name) = walk.next_name(&mut current) {
            match self.find(&current.join(&name))? {
                None | Some((_, FileType::Directory)) => current.push(name),
                Some((holder, FileType::Symlink)) => walk.follow(&holder, &name)?,
                Some(_) => return Ok(true),
            }
        }
        Ok(false)
    }

    /// Returns whether this layer itself has something at a resolved path.
    fn is_in_this_layer(&self, path: &Path) -> io::Result<bool> {
        let Some(dir) = self.open_if_still_there(path.parent().unwrap_or(path))? else {
            return Ok(false);
        };
        Ok(kind_at(&dir, path.file_name().unwrap_or_default())?.is_some())
    }

    /// Returns the type of what is at a resolved path, in this layer or below. It comes with the
    /// real directory that holds it, which is meaningful only if it is not a directory itself.
    fn find(&mut self, path: &Path) -> Result<Option<(Rc<OwnedFd>, FileType)>> {
        if let Some(dir) = self.open_if_still_there(path.parent().unwrap_or(path))?
            && let Some(kind) = kind_at(&dir, path.file_name().unwrap_or_default())?
        {
            return Ok(Some((dir, kind)));
        }
        match self.visible_below(path)? {
            Some(Node::Leaf { parent, kind }) => Ok(Some((parent, kind))),
            Some(Node::Directory(_)) => Ok(Some((self.root.clone(), FileType::Directory))),
            None => Ok(None),
        }
    }

    /// Creates the directories of a resolved path that this layer lacks. Each gets the attributes
    /// of the directory at the same path in the lower layers.
    fn create_missing_dirs(&mut self, path: &Path) -> Result<OpenDir> {
        let mut dir = self.root.clone();
        let mut current = PathBuf::new();
        for name in path {
            current.push(name);
            if kind_at(&dir, name)?.is_none() {
                let below = self.directory_below(&current)?;
                fs::mkdirat(&dir, name, Mode::RWXU).map_err(io::Error::from)?;
                let mut attributes = inherited_attributes(below.as_ref())?;
                if below.is_none() {
                    attributes.gid = self.group_for_new_directory(&current);
                }
                self.defer_attributes(current.clone(), attributes)?;
            }
            dir = Rc::new(open_subdir(&dir, name).map_err(io::Error::from)?);
        }
        Ok((dir, current))
    }

    /// Returns the directory that the lower layers have at `path`, or that their link there leads
    /// to.
    fn directory_below(&mut self, path: &Path) -> Result<Option<Merged>> {
        let mut node = self.visible_below(path)?;
        if let Some(Node::Leaf {
            kind: FileType::Symlink,
            ..
        }) = node
        {
            node = self.lower()?.resolve(path)?.map(|(target, _)| target);
        }
        match node {
            Some(Node::Directory(merged)) => Ok(Some(merged)),
            _ => Ok(None),
        }
    }

    /// Returns the group that mkdir would give. That is root's, unless the parent has the
    /// set-group-ID bit. The layer's root never counts as having that bit.
    fn group_for_new_directory(&self, path: &Path) -> u32 {
        if let Some(parent) = path.parent()
            && !parent.as_os_str().is_empty()
            && let Some(attributes) = self.directories.get(parent)
            && attributes.mode & Mode::SGID.bits() != 0
        {
            return attributes.gid;
        }
        0
    }

    /// Opens a directory of this layer. It fails if the path has a link in it.
    fn open_dir(&self, path: &Path) -> rustix::io::Result<Rc<OwnedFd>> {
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

    /// Returns the layers below. The first call waits for them.
    pub fn lower(&mut self) -> Result<Merged> {
        if let Some(wait) = self.wait_for_lower.take() {
            self.lower = Some(wait()?);
        }
        self.lower.clone().context("the layers below are missing")
    }

    /// Returns what the lower layers have at `path`, unless this layer hides it in any way.
    fn visible_below(&mut self, path: &Path) -> Result<Option<Node>> {
        if self.hidden.contains(path) {
            Ok(None)
        } else {
            self.below(path)
        }
    }

    /// Returns what the lower layers have at `path`, unless this layer hides the content of one of
    /// its parents. A whiteout at `path` itself is ignored.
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

    /// Completes the layer, by writing the whiteouts and the directories' attributes.
    pub fn finish(mut self) -> Result<()> {
        let lower = self.lower()?;
        self.write_whiteouts(&lower)?;
        self.write_directory_attributes(&lower)
    }

    fn write_whiteouts(&mut self, lower: &Merged) -> Result<()> {
        // overlayfs ignores the opaque mark on a layer's root, so hide each lower name instead.
        let is_root_emptied = self.emptied.remove(Path::new(""));
        if is_root_emptied && self.stacking == Stacking::InOrder {
            self.hidden
                .extend(lower.names()?.into_iter().map(PathBuf::from));
        }

        for path in &self.hidden | &self.emptied {
            self.hide(&path)
                .with_context(|| format!("hide /{}", path.display()))?;
        }
        Ok(())
    }

    fn write_directory_attributes(&mut self, lower: &Merged) -> Result<()> {
        let lower_root = inherited_attributes(Some(lower))?;
        self.directories.entry(PathBuf::new()).or_insert(lower_root);

        for (path, attributes) in std::mem::take(&mut self.directories) {
            if let Some(dir) = self.open_if_still_there(&path)? {
                self.apply_attributes(&attributes, &dir, &path)
                    .with_context(|| format!("set the attributes of /{}", path.display()))?;
            }
        }
        Ok(())
    }

    /// Hides what the lower layers have at `path`, with a whiteout or an opaque mark. If they have
    /// nothing, it does nothing, since a needless whiteout would show in a listing.
    fn hide(&mut self, path: &Path) -> Result<()> {
        let Some((parent, name)) = path.parent().zip(path.file_name()) else {
            return Ok(());
        };
        let (Some(_), Some(dir)) = (self.below(path)?, self.open_if_still_there(parent)?) else {
            return Ok(());
        };

        let may_be_opaque = self.stacking == Stacking::InOrder || self.emptied.contains(path);
        match kind_at(&dir, name)? {
            None => fs::mknodat(&dir, name, FileType::CharacterDevice, Mode::empty(), 0)?,
            Some(FileType::Directory) if may_be_opaque => {
                let subdir = open_subdir(&dir, name)?;
                fs::fsetxattr(subdir, opaque_attribute(), b"y", XattrFlags::empty())?;
            }
            Some(_) => {}
        }
        Ok(())
    }

    /// Opens a directory of this layer, or returns `None` if it is not there. A later entry may
    /// have replaced the directory, or one of its parents, with something else.
    fn open_if_still_there(&self, path: &Path) -> io::Result<Option<Rc<OwnedFd>>> {
        match self.open_dir(path) {
            Err(Errno::NOTDIR | Errno::LOOP) => Ok(None),
            opened => opened.or_absent(),
        }
    }
}

fn kind_at(dir: &OwnedFd, name: &OsStr) -> io::Result<Option<FileType>> {
    let stat = fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW).or_absent()?;
    Ok(stat.map(|stat| FileType::from_raw_mode(stat.st_mode)))
}

/// Returns the attributes for a directory that the archive does not describe. They are those of the
/// directory `below`, if there is one.
fn inherited_attributes(below: Option<&Merged>) -> io::Result<Attributes> {
    match below.and_then(Merged::top) {
        Some(dir) => Attributes::of(dir),
        None => Ok(Attributes {
            mode: 0o755,
            uid: 0,
            gid: 0,
            modified: Timespec::default(),
            extended: Vec::new(),
        }),
    }
}
