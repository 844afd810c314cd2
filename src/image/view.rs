//! A stack of layers, read as overlayfs would show it, without mounting anything.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use linux::inode;
use linux::paths::open_subdir;
use protocol::error::OrAbsent;
use rustix::fs::{AtFlags, FileType, Stat, fgetxattr, statat};
use rustix::io::Errno;

use super::walk::{Step, Walk};

/// Returns the extended attribute that marks a directory as opaque, when it is set to `y`. An
/// opaque directory hides the directories at the same path in lower layers.
pub fn opaque_attribute() -> &'static str {
    if linux::users::is_rootless() {
        "user.overlay.opaque"
    } else {
        "trusted.overlay.opaque"
    }
}

/// One directory of the stack. It holds the directory of each layer that contributes to it, topmost
/// first.
#[derive(Clone)]
pub struct Merged(Vec<Rc<OwnedFd>>);

/// What a name in a merged directory stands for.
pub enum Node {
    Directory(Merged),
    /// Anything but a directory. `parent` is the real directory that holds it.
    Leaf {
        parent: Rc<OwnedFd>,
        kind: FileType,
    },
}

impl Merged {
    /// Opens the root of a stack. `layers` are lowest first.
    pub fn root(layers: impl DoubleEndedIterator<Item = PathBuf>) -> io::Result<Self> {
        let mut dirs = Vec::new();
        for layer in layers.rev() {
            dirs.push(Rc::new(open_subdir(rustix::fs::CWD, layer)?));
        }
        Ok(Self(dirs))
    }

    /// Does the same for layers whose directories are open.
    pub fn of_open_layers(layers: &[OwnedFd]) -> io::Result<Self> {
        let mut dirs = Vec::new();
        for layer in layers.iter().rev() {
            dirs.push(Rc::new(open_subdir(layer, ".")?));
        }
        Ok(Self(dirs))
    }

    /// Returns the topmost real directory, which supplies the attributes. The root of an empty
    /// stack has none.
    pub fn top(&self) -> Option<&OwnedFd> {
        self.0.first().map(Rc::as_ref)
    }

    /// Looks up one name, without following a link. Returns `None` if it is absent or hidden.
    pub fn child(&self, name: &OsStr) -> io::Result<Option<Node>> {
        let mut merged = Vec::new();
        for parent in &self.0 {
            let Some(stat) = statat(parent, name, AtFlags::SYMLINK_NOFOLLOW).or_absent()? else {
                continue;
            };
            let kind = FileType::from_raw_mode(stat.st_mode);
            if !kind.is_dir() {
                if merged.is_empty() && !is_whiteout(&stat) {
                    return Ok(Some(Node::Leaf {
                        parent: parent.clone(),
                        kind,
                    }));
                }
                break;
            }

            let dir = open_subdir(parent, name)?;
            let opaque = is_opaque(&dir)?;
            merged.push(Rc::new(dir));
            if opaque {
                break;
            }
        }

        if merged.is_empty() {
            return Ok(None);
        }
        Ok(Some(Node::Directory(Self(merged))))
    }

    /// Returns the names in all of the layers, including those that a higher layer hides.
    pub fn names(&self) -> io::Result<BTreeSet<OsString>> {
        let mut names = BTreeSet::new();
        for dir in &self.0 {
            names.extend(inode::list(dir)?);
        }
        Ok(names)
    }

    /// Opens the regular file that `path` leads to. Returns `None` if it leads to anything else.
    pub fn open_file(&self, path: &Path) -> io::Result<Option<File>> {
        match self.resolve(path)? {
            Some((
                Node::Leaf {
                    parent,
                    kind: FileType::RegularFile,
                },
                name,
            )) => Ok(Some(inode::open_file(parent, &name)?)),
            _ => Ok(None),
        }
    }

    /// Follows `path` and its links, with this directory as the root. A leaf is returned with its
    /// name, and a directory with an empty name.
    pub fn resolve(&self, path: &Path) -> io::Result<Option<(Node, OsString)>> {
        // The directories that lead from the root to the current one.
        let mut entered = Vec::<Self>::new();
        let mut walk = Walk::new(path);
        while let Some(step) = walk.next_step() {
            match step {
                Step::Root => entered.clear(),
                Step::Up => {
                    entered.pop();
                }
                Step::Down(name) => match entered.last().unwrap_or(self).child(&name)? {
                    Some(Node::Directory(dir)) => entered.push(dir),
                    Some(Node::Leaf {
                        parent,
                        kind: FileType::Symlink,
                    }) => walk.follow(&parent, &name)?,
                    Some(leaf) if walk.is_done() => return Ok(Some((leaf, name))),
                    _ => return Ok(None),
                },
            }
        }

        let dir = entered.pop().unwrap_or_else(|| self.clone());
        Ok(Some((Node::Directory(dir), OsString::new())))
    }
}

/// Returns whether a layer's directory hides those at the same path in lower layers.
pub fn is_opaque(dir: &OwnedFd) -> io::Result<bool> {
    match fgetxattr(dir, opaque_attribute(), &mut [0; 1]) {
        Ok(_) => Ok(true),
        Err(Errno::NODATA | Errno::NOTSUP | Errno::RANGE) => Ok(false),
        Err(error) => Err(error.into()),
    }
}

/// Returns whether a layer's file stands for the removal of what lower layers have at its path.
pub fn is_whiteout(stat: &Stat) -> bool {
    FileType::from_raw_mode(stat.st_mode).is_char_device() && stat.st_rdev == 0
}
