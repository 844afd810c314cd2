//! Writes the `newc` archives that an initramfs is made of. The kernel unpacks several of them, one
//! after another.

use std::path::Path;

/// An archive that is being built in memory.
#[derive(Default)]
pub struct Archive(Vec<u8>);

impl Archive {
    /// Adds an executable file, and the directories that lead to it. `path` is relative.
    pub fn add(&mut self, path: &str, content: &[u8]) {
        let mut parents: Vec<_> = Path::new(path)
            .ancestors()
            .skip(1)
            .filter_map(Path::to_str)
            .filter(|dir| !dir.is_empty())
            .collect();
        while let Some(dir) = parents.pop() {
            self.entry(dir, libc::S_IFDIR | 0o755, &[]);
        }
        self.entry(path, libc::S_IFREG | 0o755, content);
    }

    /// Ends the archive, and returns its bytes.
    pub fn finish(mut self) -> Vec<u8> {
        self.entry("TRAILER!!!", 0, &[]);
        self.0
    }

    fn entry(&mut self, name: &str, mode: u32, content: &[u8]) {
        // The fields are the inode, mode, owner, group, link count, time, size, two device numbers
        // of two parts each, the name's length and a checksum.
        let fields = [
            0,
            mode as usize,
            0,
            0,
            1,
            0,
            content.len(),
            0,
            0,
            0,
            0,
            name.len() + 1,
            0,
        ];
        let mut head = "070701".to_owned();
        for field in fields {
            head += &format!("{field:08x}");
        }

        for part in [format!("{head}{name}\0").as_bytes(), content] {
            self.0.extend_from_slice(part);
            self.0.resize(self.0.len().next_multiple_of(4), 0);
        }
    }
}
