//! Finds where a path leads in a layer that is being written.
//!
//! Paths are resolved here, one step at a time, against this layer and those below it. The kernel
//! is only ever given one name in an open directory, or a path in which links are forbidden. So no
//! entry can reach outside. A *resolved* path is one that has no link in it.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, bail};
use protocol::error::OrAbsent;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use super::Stacking;
use super::lower::{Lower, LowerFile};
use crate::image::walk::Walk;

/// An open directory of this layer, and its resolved path.
pub type OpenDir = (Rc<OwnedFd>, PathBuf);

/// Looks paths up in one layer and in those below it.
pub struct Resolver<'a> {
    /// The top directory of this layer.
    pub root: Rc<OwnedFd>,
    /// How this layer goes on top of the others.
    pub stacking: Stacking,
    pub lower: &'a mut dyn Lower,
    /// The paths at which lower layers no longer show.
    pub hidden: BTreeSet<PathBuf>,
    /// The directories below which lower layers no longer show.
    pub emptied: BTreeSet<PathBuf>,
}

impl<'a> Resolver<'a> {
    /// Starts with nothing hidden.
    pub fn new(root: OwnedFd, stacking: Stacking, lower: &'a mut dyn Lower) -> Self {
        Self {
            root: Rc::new(root),
            stacking,
            lower,
            hidden: BTreeSet::new(),
            emptied: BTreeSet::new(),
        }
    }

    /// Returns the directory that holds a hard link's target, and the target's resolved path. The
    /// directory may be a lower layer's.
    pub fn link_source(&mut self, target: &Path) -> Result<OpenDir> {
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

    /// Returns the resolved path of the directory that `path` leads to, or will lead to once it is
    /// made. A directory replaces a lower layer's file, and a lower layer's link that leads to a
    /// file.
    pub fn resolve(&mut self, path: &Path) -> Result<PathBuf> {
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
    pub fn is_in_this_layer(&self, path: &Path) -> io::Result<bool> {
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
            Some(LowerFile::Leaf { parent, kind }) => Ok(Some((parent, kind))),
            Some(LowerFile::Directory(_)) => Ok(Some((self.root.clone(), FileType::Directory))),
            None => Ok(None),
        }
    }

    /// Returns the directory that the lower layers have at `path`, or that their link there leads
    /// to.
    pub fn directory_below(&mut self, path: &Path) -> Result<Option<OwnedFd>> {
        let mut found = self.visible_below(path)?;
        if let Some(LowerFile::Leaf { kind, .. }) = &found
            && kind.is_symlink()
        {
            found = self.lower.follow(path)?;
        }
        match found {
            Some(LowerFile::Directory(dir)) => Ok(Some(dir)),
            _ => Ok(None),
        }
    }

    /// Opens a directory of this layer. It fails if the path has a link in it.
    pub fn open_dir(&self, path: &Path) -> rustix::io::Result<Rc<OwnedFd>> {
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

    /// Returns what the lower layers have at `path`, unless this layer hides it in any way.
    fn visible_below(&mut self, path: &Path) -> Result<Option<LowerFile>> {
        if self.hidden.contains(path) {
            Ok(None)
        } else {
            self.below(path)
        }
    }

    /// Returns what the lower layers have at `path`, unless this layer hides the content of one of
    /// its parents. A whiteout at `path` itself is ignored.
    pub fn below(&mut self, path: &Path) -> Result<Option<LowerFile>> {
        if path
            .ancestors()
            .skip(1)
            .any(|parent| self.hidden.contains(parent) || self.emptied.contains(parent))
        {
            return Ok(None);
        }

        Ok(self.lower.find(path)?)
    }

    /// Opens a directory of this layer, or returns `None` if it is not there. A later entry may
    /// have replaced the directory, or one of its parents, with something else.
    pub fn open_if_still_there(&self, path: &Path) -> io::Result<Option<Rc<OwnedFd>>> {
        match self.open_dir(path) {
            Err(Errno::NOTDIR | Errno::LOOP) => Ok(None),
            opened => opened.or_absent(),
        }
    }
}

/// Returns the type of `name` in `dir`, without following a link.
pub fn kind_at(dir: &OwnedFd, name: &OsStr) -> io::Result<Option<FileType>> {
    let stat = fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW).or_absent()?;
    Ok(stat.map(|stat| FileType::from_raw_mode(stat.st_mode)))
}
