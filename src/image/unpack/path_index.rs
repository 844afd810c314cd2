//! Remembers which layers of an image have which paths.
//!
//! Asking every lower layer for every path takes time that grows with the square of the number of
//! layers. This index lists each directory of each layer at most once, when a lookup first passes
//! through it.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use linux::inode;
use linux::paths::open_subdir;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags};

use crate::image::view::{is_opaque, is_whiteout};

/// The limit on the names in the index, each of which takes about 200 bytes.
const MAX_NAMES: usize = 100_000;
const ROOT: usize = 0;

/// The paths of a stack of layers. A layer is known by its position, and the lowest is 0.
pub struct PathIndex {
    nodes: Vec<Node>,
    names: usize,
}

/// What is known of one path.
#[derive(Default)]
struct Node {
    /// The layers that have this path, and whose file has not been looked at yet.
    unexamined: Vec<usize>,
    /// The layers that have a directory here, which has not been listed yet.
    unlisted: Vec<usize>,
    /// The highest layer that has this path, and its file's type. A whiteout gives `None`.
    top: Option<(usize, FileType)>,
    /// What layers lower than this one have inside the path is hidden.
    lowest_visible: usize,
    /// The position in `nodes` of each name inside the path.
    children: HashMap<OsString, usize>,
}

/// The outcome of a lookup.
pub enum Lookup {
    /// The stack shows this layer's file, which has this type.
    Found(usize, FileType),
    /// The stack shows nothing at the path.
    Absent,
    /// The index has reached its limit, and must not be used again.
    Full,
}

impl Default for PathIndex {
    fn default() -> Self {
        Self {
            nodes: vec![Node::default()],
            names: 0,
        }
    }
}

impl PathIndex {
    /// Notes a new layer on top of the others.
    pub fn add_layer(&mut self, layer: usize) {
        self.nodes[ROOT].unlisted.push(layer);
    }

    /// Looks up a path without following links. `roots` are the layers' directories.
    pub fn find(&mut self, roots: &[OwnedFd], path: &Path) -> io::Result<Lookup> {
        let mut node = ROOT;
        let mut current = PathBuf::new();
        let mut lowest_visible = 0;
        let mut found = Lookup::Absent;
        for name in path {
            if !self.list(roots, node, &current)? {
                return Ok(Lookup::Full);
            }
            let Some(&child) = self.nodes[node].children.get(name) else {
                return Ok(Lookup::Absent);
            };
            node = child;
            current.push(name);
            self.nodes[node].examine(roots, &current)?;

            match self.nodes[node].top {
                Some((layer, kind)) if layer >= lowest_visible => {
                    found = Lookup::Found(layer, kind)
                }
                _ => return Ok(Lookup::Absent),
            }
            lowest_visible = lowest_visible.max(self.nodes[node].lowest_visible);
        }
        Ok(found)
    }

    /// Adds the names from each directory at `path` that has not been listed yet. Returns false if
    /// there is no room for them.
    fn list(&mut self, roots: &[OwnedFd], node: usize, path: &Path) -> io::Result<bool> {
        for layer in std::mem::take(&mut self.nodes[node].unlisted) {
            let names = inode::list(open_beneath(&roots[layer], path)?)?;
            self.names += names.len();
            if self.names > MAX_NAMES {
                return Ok(false);
            }

            for name in names {
                let unused = self.nodes.len();
                let child = *self.nodes[node].children.entry(name).or_insert(unused);
                if child == unused {
                    self.nodes.push(Node::default());
                }
                self.nodes[child].unexamined.push(layer);
            }
        }
        Ok(true)
    }
}

impl Node {
    /// Looks at each layer's file at `path` that has not been looked at yet, lowest first.
    fn examine(&mut self, roots: &[OwnedFd], path: &Path) -> io::Result<()> {
        let name = path.file_name().unwrap_or_default();
        for layer in std::mem::take(&mut self.unexamined) {
            let parent = open_beneath(&roots[layer], path.parent().unwrap_or(path))?;
            let stat = fs::statat(&parent, name, AtFlags::SYMLINK_NOFOLLOW)?;
            let kind = FileType::from_raw_mode(stat.st_mode);

            self.top = if is_whiteout(&stat) {
                None
            } else {
                Some((layer, kind))
            };
            if !kind.is_dir() {
                self.lowest_visible = layer + 1;
                continue;
            }
            self.unlisted.push(layer);
            if is_opaque(&open_subdir(&parent, name)?)? {
                self.lowest_visible = layer;
            }
        }
        Ok(())
    }
}

/// Opens the directory at `path` in the layer at `root`. It fails if the path has a link in it.
pub fn open_beneath(root: &OwnedFd, path: &Path) -> io::Result<OwnedFd> {
    if path.as_os_str().is_empty() {
        return Ok(open_subdir(root, ".")?);
    }
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    Ok(fs::openat2(root, path, flags, Mode::empty(), resolve)?)
}
