//! A stack of layers, read as overlayfs would show it, without mounting anything.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Component, Path, PathBuf};
use std::rc::Rc;

use linux::inode;
use linux::paths::{MAX_SYMLINKS, open_subdir};
use protocol::error::OrAbsent;
use rustix::fs::{AtFlags, FileType, Stat, fgetxattr, readlinkat, statat};
use rustix::io::Errno;

/// Set to `y` on a directory that hides its namesakes in lower layers.
pub fn opaque_attribute() -> &'static str {
    if linux::users::is_rootless() {
        "user.overlay.opaque"
    } else {
        "trusted.overlay.opaque"
    }
}

/// One directory, as each layer that contributes to it has it, topmost first.
#[derive(Clone)]
pub struct Merged(Vec<Rc<OwnedFd>>);

pub enum Node {
    Directory(Merged),
    /// Anything else, with the real directory that has it.
    Leaf {
        parent: Rc<OwnedFd>,
        kind: FileType,
    },
}

impl Merged {
    /// `layers` are lowest first.
    pub fn root(layers: impl DoubleEndedIterator<Item = PathBuf>) -> io::Result<Self> {
        layers
            .rev()
            .map(|layer| Ok(Rc::new(open_subdir(rustix::fs::CWD, layer)?)))
            .collect::<io::Result<_>>()
            .map(Self)
    }

    /// The one that gives the directory its attributes. `None` for the root of no layers.
    pub fn top(&self) -> Option<&OwnedFd> {
        self.0.first().map(Rc::as_ref)
    }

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
            let opaque = fgetxattr(&dir, opaque_attribute(), &mut [0; 1]).is_ok();
            merged.push(Rc::new(dir));
            if opaque {
                break;
            }
        }
        Ok((!merged.is_empty()).then_some(Node::Directory(Self(merged))))
    }

    /// The names in any of the layers, hidden ones too.
    pub fn names(&self) -> io::Result<BTreeSet<OsString>> {
        Ok(self
            .0
            .iter()
            .map(inode::list)
            .collect::<io::Result<Vec<_>>>()?
            .into_iter()
            .flatten()
            .collect())
    }

    /// `None` unless `path` leads to a regular file.
    pub fn open_file(&self, path: &Path) -> io::Result<Option<File>> {
        let Some((
            Node::Leaf {
                parent,
                kind: FileType::RegularFile,
            },
            name,
        )) = self.resolve(path)?
        else {
            return Ok(None);
        };
        Ok(Some(inode::open_file(parent, &name)?))
    }

    /// Follows links, with this as the root. A leaf comes with its name.
    pub fn resolve(&self, path: &Path) -> io::Result<Option<(Node, OsString)>> {
        let (mut trail, mut walk) = (Vec::<Self>::new(), Walk::new(path));
        while let Some(step) = walk.next() {
            let Step::Down(name) = step else {
                trail.truncate(if step == Step::Root {
                    0
                } else {
                    trail.len().saturating_sub(1)
                });
                continue;
            };
            match trail.last().unwrap_or(self).child(&name)? {
                Some(Node::Directory(dir)) => trail.push(dir),
                Some(Node::Leaf {
                    parent,
                    kind: FileType::Symlink,
                }) => walk.follow(&parent, &name)?,
                leaf => return Ok(leaf.filter(|_| walk.is_done()).map(|leaf| (leaf, name))),
            }
        }
        Ok(Some((
            Node::Directory(trail.pop().unwrap_or_else(|| self.clone())),
            OsString::new(),
        )))
    }
}

fn is_whiteout(stat: &Stat) -> bool {
    FileType::from_raw_mode(stat.st_mode).is_char_device() && stat.st_rdev == 0
}

/// The steps left in resolving a path by hand.
pub struct Walk {
    /// The next is last.
    steps: Vec<Step>,
    symlinks: u32,
}

#[derive(PartialEq)]
enum Step {
    Root,
    Up,
    Down(OsString),
}

impl Walk {
    pub fn new(path: &Path) -> Self {
        let mut walk = Self {
            steps: Vec::new(),
            symlinks: 0,
        };
        walk.prepend(path);
        walk
    }

    /// Continues at the target of the symlink `name` in `dir`.
    pub fn follow(&mut self, dir: &OwnedFd, name: &OsStr) -> io::Result<()> {
        self.symlinks += 1;
        if self.symlinks > MAX_SYMLINKS {
            return Err(Errno::LOOP.into());
        }
        self.prepend(Path::new(&OsString::from_vec(
            readlinkat(dir, name, Vec::new())?.into_bytes(),
        )));
        Ok(())
    }

    fn prepend(&mut self, path: &Path) {
        self.steps.extend(
            path.components()
                .rev()
                .filter_map(|component| match component {
                    Component::RootDir => Some(Step::Root),
                    Component::ParentDir => Some(Step::Up),
                    Component::Normal(name) => Some(Step::Down(name.into())),
                    Component::CurDir | Component::Prefix(_) => None,
                }),
        );
    }

    /// The next name to look up in the directory `at`, which is first moved by any `/` and `..` before that name.
    pub fn next_name(&mut self, at: &mut PathBuf) -> Option<OsString> {
        loop {
            match self.next()? {
                Step::Root => at.clear(),
                Step::Up => drop(at.pop()),
                Step::Down(name) => return Some(name),
            }
        }
    }

    fn next(&mut self) -> Option<Step> {
        self.steps.pop()
    }

    fn is_done(&self) -> bool {
        self.steps.is_empty()
    }
}
