//! The layers below the one that is being unpacked.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::rc::Rc;

use rustix::fs::FileType;

use super::path_index::{Lookup, PathIndex, open_beneath};
use crate::image::view::{Merged, Node};

/// What the unpacking of a layer may ask about the layers below it.
pub trait Lower {
    /// Opens the root directory of one layer, if there is one at that depth. The topmost is at 0.
    fn root(&mut self, depth: usize) -> io::Result<Option<OwnedFd>>;

    /// Returns what the layers show at a path below the root, without following any link.
    fn find(&mut self, path: &Path) -> io::Result<Option<LowerFile>>;

    /// Returns what `path` leads to when its links are followed.
    fn follow(&mut self, path: &Path) -> io::Result<Option<LowerFile>>;
}

/// The layers of one image that are complete. Use one value for all of an image's layers, since it
/// remembers what it has read.
pub struct LowerLayers {
    /// The layers' directories, lowest first.
    roots: Vec<OwnedFd>,
    /// This is `None` once the index has grown too large. Each lookup then asks every layer.
    index: Option<PathIndex>,
}

/// What the lower layers show at a path.
pub enum LowerFile {
    /// The topmost real directory, which supplies the attributes.
    Directory(OwnedFd),
    /// Anything but a directory. `parent` is the real directory that holds it.
    Leaf { parent: Rc<OwnedFd>, kind: FileType },
}

impl Default for LowerLayers {
    fn default() -> Self {
        Self {
            roots: Vec::new(),
            index: Some(PathIndex::default()),
        }
    }
}

impl Lower for LowerLayers {
    fn root(&mut self, depth: usize) -> io::Result<Option<OwnedFd>> {
        match self.roots.iter().rev().nth(depth) {
            Some(root) => Ok(Some(open_beneath(root, Path::new(""))?)),
            None => Ok(None),
        }
    }

    fn find(&mut self, path: &Path) -> io::Result<Option<LowerFile>> {
        if let Some(index) = &mut self.index {
            match index.find(&self.roots, path)? {
                Lookup::Found(layer, kind) => return Ok(Some(self.open(layer, path, kind)?)),
                Lookup::Absent => return Ok(None),
                Lookup::Full => self.index = None,
            }
        }
        self.find_without_index(path)
    }

    fn follow(&mut self, path: &Path) -> io::Result<Option<LowerFile>> {
        match self.merged()?.resolve(path)? {
            Some((node, _)) => to_lower_file(node),
            None => Ok(None),
        }
    }
}

impl LowerLayers {
    /// Puts the layer whose files are in `root` on top of the others.
    pub fn push(&mut self, root: OwnedFd) {
        if let Some(index) = &mut self.index {
            index.add_layer(self.roots.len());
        }
        self.roots.push(root);
    }

    /// Opens all of the layers as one tree. This takes a descriptor for each.
    fn merged(&self) -> io::Result<Merged> {
        Merged::of_open_layers(&self.roots)
    }

    fn open(&self, layer: usize, path: &Path, kind: FileType) -> io::Result<LowerFile> {
        let root = &self.roots[layer];
        if kind.is_dir() {
            return Ok(LowerFile::Directory(open_beneath(root, path)?));
        }
        let parent = Rc::new(open_beneath(root, path.parent().unwrap_or(path))?);
        Ok(LowerFile::Leaf { parent, kind })
    }

    fn find_without_index(&self, path: &Path) -> io::Result<Option<LowerFile>> {
        let mut node = Node::Directory(self.merged()?);
        for name in path {
            let Node::Directory(dir) = node else {
                return Ok(None);
            };
            let Some(child) = dir.child(name)? else {
                return Ok(None);
            };
            node = child;
        }
        to_lower_file(node)
    }
}

fn to_lower_file(node: Node) -> io::Result<Option<LowerFile>> {
    match node {
        Node::Leaf { parent, kind } => Ok(Some(LowerFile::Leaf { parent, kind })),
        Node::Directory(merged) => match merged.top() {
            Some(dir) => Ok(Some(LowerFile::Directory(dir.try_clone()?))),
            None => Ok(None),
        },
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::PathBuf;

    use super::*;

    fn random_path(random: &mut fastrand::Rng) -> PathBuf {
        let depth = random.usize(1..=4);
        (0..depth).map(|_| ["a", "b"][random.usize(..2)]).collect()
    }

    /// Returns the type of what was found, and the inode of the directory that came with it.
    fn identify(found: Option<LowerFile>) -> Option<(FileType, u64)> {
        let inode = |dir: &OwnedFd| rustix::fs::fstat(dir).unwrap().st_ino;
        match found? {
            LowerFile::Directory(dir) => Some((FileType::Directory, inode(&dir))),
            LowerFile::Leaf { parent, kind } => Some((kind, inode(&parent))),
        }
    }

    #[test]
    fn the_index_finds_what_asking_every_layer_finds() {
        for seed in 0..20 {
            let mut random = fastrand::Rng::with_seed(seed);
            let scratch = tempfile::tempdir().unwrap();
            let mut lower = LowerLayers::default();
            for layer in 0..8 {
                let root = scratch.path().join(layer.to_string());
                // A path that clashes with an earlier one of the layer is left out.
                fs::create_dir_all(root.join(random_path(&mut random))).unwrap();
                let _ = fs::write(root.join(random_path(&mut random)), "");
                let _ = fs::create_dir_all(root.join(random_path(&mut random)));
                lower.push(linux::paths::open_dir(root).unwrap());

                for _ in 0..6 {
                    let path = random_path(&mut random);
                    let expected = identify(lower.find_without_index(&path).unwrap());
                    let found = identify(lower.find(&path).unwrap());
                    assert_eq!(found, expected, "{path:?} with the seed {seed}");
                }
            }
        }
    }
}
