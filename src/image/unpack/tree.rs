//! Writes an archive's entries to the directory of one layer.
//!
//! Every path goes through a [`Resolver`], so no entry can reach outside.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use linux::inode::{self, Attributes};
use linux::paths::open_subdir;
use rustix::fs::{self, AtFlags, FileType, Mode, Timespec, XattrFlags};
use rustix::io::Errno;

use super::Stacking;
use super::archive::{Content, Entry};
use super::copies::Copies;
use super::file_data::write_data;
use super::lower::Lower;
use super::resolver::{OpenDir, Resolver, kind_at};
use crate::image::view::opaque_attribute;
use crate::support::tree;

const WHITEOUT_PREFIX: &[u8] = b".wh.";
const OPAQUE_MARKER: &[u8] = b".wh..wh..opq";
/// The memory limit for directories and whiteouts, which must be remembered until the end of the
/// archive.
const MAX_REMEMBERED: usize = 256 << 20;
/// What a path counts towards that limit, beyond its own length.
const PATH_OVERHEAD: usize = 160;
/// What an extended attribute counts towards that limit, beyond its name and value.
const ATTRIBUTE_OVERHEAD: usize = 64;

/// A layer that is being written.
pub struct LayerTree<'a> {
    resolver: Resolver<'a>,
    /// The directories' attributes. They are applied last, since filling a directory changes its
    /// time, and new files would inherit its ACL.
    directories: BTreeMap<PathBuf, Attributes>,
    /// The last entry's directory, which most entries share with the one before.
    last_dir: Option<OpenDir>,
    remembered_bytes: usize,
    copies: Copies,
    /// Says which attribute was the first that the filesystem could not hold.
    warning: Option<String>,
}

impl<'a> LayerTree<'a> {
    /// Starts a layer in the empty directory `target`.
    pub fn new(target: OwnedFd, stacking: Stacking, lower: &'a mut dyn Lower) -> Self {
        Self {
            resolver: Resolver::new(target, stacking, lower),
            directories: BTreeMap::new(),
            last_dir: None,
            remembered_bytes: 0,
            copies: Copies::default(),
            warning: None,
        }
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
            self.resolver.emptied.insert(dir_path);
            return Ok(());
        }
        if let Some(hidden_name) = name.as_bytes().strip_prefix(WHITEOUT_PREFIX) {
            ensure!(
                !matches!(hidden_name, b"" | b"." | b".."),
                "the whiteout names no file"
            );
            self.charge_memory(&path, 0)?;
            self.resolver
                .hidden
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
                write_data(&file, data, size, &extents)?;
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
        let (source_dir, source_path) = self.resolver.link_source(target)?;
        if source_path == path {
            return Ok(());
        }
        ensure!(
            !source_path.starts_with(path),
            "it would replace its own target"
        );

        let name = path.file_name().unwrap_or_default();
        let source_name = source_path.file_name().unwrap_or_default();
        if !self.resolver.is_in_this_layer(&source_path)? {
            self.charge_memory(path, 0)?;
            if kind_at(dir, name)?.is_some() {
                self.clear(dir, path)?;
            }
            let source = (&*source_dir, source_name);
            return self.copies.add(&self.resolver, source, dir, path);
        }

        self.replace(dir, path, || {
            fs::linkat(&source_dir, source_name, dir, name, AtFlags::empty())
        })?;
        let stat = fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW)?;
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
        if self.warning.is_none()
            && let Some(name) = unsupported.first()
        {
            self.warning = Some(format!(
                "the store's filesystem cannot hold the attribute {} of /{}; leaving out all such",
                String::from_utf8_lossy(name),
                path.display()
            ));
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
        self.resolver.hidden.insert(path.into());
        self.copies.forget_below(path);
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

    /// Opens the directory that `path` leads to. If this layer lacks it, it is created.
    fn open_or_create_dir(&mut self, path: &Path) -> Result<OpenDir> {
        if let Some((dir, last_path)) = &self.last_dir
            && last_path == path
        {
            return Ok((dir.clone(), last_path.clone()));
        }

        let opened = match self.resolver.open_dir(path) {
            Ok(dir) => (dir, path.to_owned()),
            Err(_) => {
                let resolved = self.resolver.resolve(path)?;
                self.create_missing_dirs(&resolved)?
            }
        };
        self.last_dir = Some(opened.clone());
        Ok(opened)
    }

    /// Creates the directories of a resolved path that this layer lacks. Each gets the attributes
    /// of the directory at the same path in the lower layers.
    fn create_missing_dirs(&mut self, path: &Path) -> Result<OpenDir> {
        let mut dir = self.resolver.root.clone();
        let mut current = PathBuf::new();
        for name in path {
            current.push(name);
            if kind_at(&dir, name)?.is_none() {
                let below = self.resolver.directory_below(&current)?;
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

    /// Completes the layer, by writing the whiteouts and the directories' attributes. Returns a
    /// warning for the log, if there is one.
    pub fn finish(mut self) -> Result<Option<String>> {
        self.write_whiteouts()?;
        self.write_directory_attributes()?;
        Ok(self.warning)
    }

    fn write_whiteouts(&mut self) -> Result<()> {
        // overlayfs ignores the opaque mark on a layer's root, so hide each lower name instead.
        let is_root_emptied = self.resolver.emptied.remove(Path::new(""));
        if is_root_emptied && self.resolver.stacking == Stacking::InOrder {
            let mut depth = 0;
            while let Some(root) = self.resolver.lower.root(depth)? {
                let names = inode::list(root)?.into_iter();
                self.resolver.hidden.extend(names.map(PathBuf::from));
                depth += 1;
            }
        }

        for path in &self.resolver.hidden | &self.resolver.emptied {
            self.hide(&path)
                .with_context(|| format!("hide /{}", path.display()))?;
        }
        Ok(())
    }

    fn write_directory_attributes(&mut self) -> Result<()> {
        let lower_root = inherited_attributes(self.resolver.lower.root(0)?.as_ref())?;
        self.directories.entry(PathBuf::new()).or_insert(lower_root);

        for (path, attributes) in std::mem::take(&mut self.directories) {
            if let Some(dir) = self.resolver.open_if_still_there(&path)? {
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
        let (Some(_), Some(dir)) = (
            self.resolver.below(path)?,
            self.resolver.open_if_still_there(parent)?,
        ) else {
            return Ok(());
        };

        let may_be_opaque =
            self.resolver.stacking == Stacking::InOrder || self.resolver.emptied.contains(path);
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
}

/// Returns the attributes for a directory that the archive does not describe. They are those of the
/// directory `below`, if there is one.
fn inherited_attributes(below: Option<&OwnedFd>) -> io::Result<Attributes> {
    match below {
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
