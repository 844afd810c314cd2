//! Generates random stacks of layers, together with the tree that each should give.

use std::path::Path;

use fastrand::Rng;
use lab::image::{EntryType, Image, Layer};

use super::model::{Item, Model};

/// The components of the random entries' names. They are few, so that entries often collide.
const NAME_PARTS: [&str; 3] = ["a", "b", "c"];
/// The components of the random symlinks' targets.
const TARGET_PARTS: [&str; 6] = ["a", "b", "c", "..", "/a", "."];

/// A random stack of layers, and the tree that it should give.
pub struct Stack {
    random: Rng,
    /// The layers that are finished.
    pub image: Image,
    /// The layer that is being filled.
    tar: Layer,
    pub model: Model,
    /// One line for each entry, to show when the test fails.
    pub history: String,
}

impl Stack {
    /// Generates up to four layers. The same seed always gives the same layers.
    pub fn generate(seed: u64) -> Self {
        let mut stack = Self {
            random: Rng::with_seed(seed),
            image: Image::empty(),
            tar: Layer::default(),
            model: Model::default(),
            history: String::new(),
        };
        for layer in 0..stack.random.usize(1..5) {
            for _ in 0..stack.random.usize(..14) {
                stack.add_random_entry(layer);
            }
            stack.image = stack.image.layer(std::mem::take(&mut stack.tar));
        }
        stack
    }

    /// Returns a path of one to three of `parts`.
    fn random_path(&mut self, parts: &[&str]) -> String {
        let mut chosen = Vec::new();
        for _ in 0..self.random.usize(1..4) {
            chosen.push(*self.random.choice(parts).unwrap());
        }
        chosen.join("/")
    }

    /// Adds a random entry to the layer and to the model, unless no program could extract it.
    fn add_random_entry(&mut self, layer: usize) {
        let mut mode = self.random.choice([0o755, 0o700, 0o2750]).unwrap();
        let mut owner = self.random.u64(..3);
        let name = self.random_path(&NAME_PARTS);
        let link_source = self.random_path(&NAME_PARTS);
        let symlink_target = self.random_path(&TARGET_PARTS);
        // The history grows with each entry, so no two files have the same content.
        let content = self.history.len().to_string();
        let Some(path) = self.model.destination(&name) else {
            return;
        };

        let (kind, link, item) = match self.random.usize(..12) {
            0..=2 => (EntryType::Directory, "", Item::Directory { mode, owner }),
            3..=5 => {
                let content = content.clone();
                (
                    EntryType::Regular,
                    "",
                    Item::File {
                        content,
                        mode,
                        owner,
                    },
                )
            }
            6..=7 => {
                let item = Item::Symlink(symlink_target.clone().into());
                (EntryType::Symlink, symlink_target.as_str(), item)
            }
            8 => {
                let Some(item) = self.linkable_item(&link_source, &path) else {
                    return;
                };
                // A hard link's header would change the file's mode and owner, so it repeats them.
                if let Item::File {
                    mode: file_mode,
                    owner: file_owner,
                    ..
                } = item
                {
                    mode = file_mode;
                    owner = file_owner;
                }
                (EntryType::Link, link_source.as_str(), item)
            }
            9 => return self.add_whiteout(&name, &path, Whiteout::Opaque, layer),
            _ => return self.add_whiteout(&name, &path, Whiteout::Single, layer),
        };

        let data = if kind.is_file() {
            content.as_bytes()
        } else {
            &[]
        };
        let tar = std::mem::take(&mut self.tar);
        self.tar = tar.owned_by(owner).entry(kind, &name, mode, link, data);
        self.model.put(path, item, layer);
        self.history += &format!("{layer}: {name} {kind:?} {link} {mode:o} {owner}\n");
    }

    /// Returns the item that is named `source`, if a hard link at `path` can refer to it.
    fn linkable_item(&self, source: &str, path: &Path) -> Option<Item> {
        let source = self.model.destination(source)?;
        // The link would replace its own source.
        if source.starts_with(path) {
            return None;
        }
        match self.model.item(&source)? {
            Item::Directory { .. } => None,
            item => Some(item.clone()),
        }
    }

    /// Adds a whiteout in index of the entry `name`, which would have landed at `path`.
    fn add_whiteout(&mut self, name: &str, path: &Path, kind: Whiteout, layer: usize) {
        // Each component of a name is one letter.
        let (dir, last) = name.split_at(name.len() - 1);
        let (marker, removed) = match kind {
            Whiteout::Single => (format!("{dir}.wh.{last}"), path),
            Whiteout::Opaque => (format!("{dir}.wh..wh..opq"), path.parent().unwrap()),
        };

        self.tar = std::mem::take(&mut self.tar).file(&marker, "");
        self.model.white_out(path, removed, layer);
        self.history += &format!("{layer}: {marker}\n");
    }
}

/// The two kinds of entry that remove files of lower layers.
enum Whiteout {
    /// Removes one name.
    Single,
    /// Removes everything in its directory.
    Opaque,
}
