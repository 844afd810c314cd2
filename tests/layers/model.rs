//! A reference model of a stack of layers, which applies their entries to one tree in memory.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

/// What is at one path of a tree.
#[derive(Clone, Debug, PartialEq)]
pub enum Item {
    Directory {
        mode: u32,
        owner: u64,
    },
    File {
        content: String,
        mode: u32,
        owner: u64,
    },
    Symlink(PathBuf),
}

/// An item in the model.
struct Entry {
    item: Item,
    /// The number of the last layer that has had this item. A whiteout does not remove what its own
    /// layer has.
    layer: usize,
}

/// The tree that a stack of layers should give, built by applying one entry at a time.
#[derive(Default)]
pub struct Model {
    entries: BTreeMap<PathBuf, Entry>,
}

impl Model {
    /// Returns every item by its path.
    pub fn tree(&self) -> BTreeMap<PathBuf, Item> {
        self.entries
            .iter()
            .map(|(path, entry)| (path.clone(), entry.item.clone()))
            .collect()
    }

    /// Returns the item at a path that has been resolved.
    pub fn item(&self, path: &Path) -> Option<&Item> {
        self.entries.get(path).map(|entry| &entry.item)
    }

    /// Follows `path` from the directory `from`. Returns `None` if it leads through a file, or
    /// through more than `links_left` symlinks.
    fn resolve(&self, from: PathBuf, path: &Path, links_left: &mut u32) -> Option<PathBuf> {
        let mut current = from;
        for step in path.components() {
            match step {
                Component::RootDir => current.clear(),
                Component::ParentDir => {
                    current.pop();
                }
                Component::CurDir => {}
                _ => match self.item(&current.join(step)) {
                    Some(Item::File { .. }) => return None,
                    Some(Item::Symlink(target)) => {
                        *links_left = links_left.checked_sub(1)?;
                        current = self.resolve(current, target, links_left)?;
                    }
                    _ => current.push(step),
                },
            }
        }
        Some(current)
    }

    /// Returns the path at which an entry with this name lands. Symlinks are followed in all but
    /// the name's last component.
    pub fn destination(&self, name: &str) -> Option<PathBuf> {
        let name = Path::new(name);
        let parent = self.resolve(PathBuf::new(), name.parent()?, &mut 20)?;
        Some(parent.join(name.file_name()?))
    }

    /// Creates the missing directories above `path`, and makes all of them belong to `layer`.
    fn make_parents(&mut self, path: &Path, layer: usize) {
        for dir in path.ancestors().skip(1) {
            if dir == Path::new("") {
                continue;
            }
            let item = Item::Directory {
                mode: 0o755,
                owner: 0,
            };
            let entry = self
                .entries
                .entry(dir.into())
                .or_insert(Entry { item, layer });
            entry.layer = layer;
        }
    }

    /// Puts an item at `path`. Only a directory keeps what was below that path.
    pub fn put(&mut self, path: PathBuf, item: Item, layer: usize) {
        self.make_parents(&path, layer);
        if !matches!(item, Item::Directory { .. }) {
            self.entries.retain(|other, _| !other.starts_with(&path));
        }
        self.entries.insert(path, Entry { item, layer });
    }

    /// Applies a whiteout beside `path`, which removes what lower layers have at and below
    /// `removed`.
    pub fn white_out(&mut self, path: &Path, removed: &Path, layer: usize) {
        self.make_parents(path, layer);
        self.entries
            .retain(|other, entry| entry.layer == layer || !other.starts_with(removed));
    }
}
