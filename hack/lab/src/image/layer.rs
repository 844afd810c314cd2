//! Writes the tar archive of a layer.

use std::path::Path;

use tar::{EntryType, Header};

use crate::sh;

/// The `/etc/passwd` of the busybox image.
pub const PASSWD: &str = "root:x:0:0:root:/root:/bin/sh\n\
                          daemon:x:1:1::/usr/sbin:/bin/false\n\
                          www-data:x:33:33::/var/www:/bin/false\n\
                          nobody:x:65534:65534::/home:/bin/false\n";
/// The `/etc/group` of the busybox image.
pub const GROUP: &str =
    "root:x:0:\ndaemon:x:1:\nwheel:x:10:root\nwww-data:x:33:\nnogroup:x:65534:\n";

/// A tar archive that is being written. Names are not checked or cleaned, so that tests can write
/// malformed layers.
#[derive(Clone, Default)]
pub struct Layer {
    bytes: Vec<u8>,
    owner: u64,
}

impl Layer {
    /// Sets the user and group ID of the entries that follow.
    pub fn owned_by(self, owner: u64) -> Self {
        Self { owner, ..self }
    }

    /// Adds a directory.
    pub fn dir(self, name: &str, mode: u32) -> Self {
        self.entry(EntryType::Directory, name, mode, "", &[])
    }

    /// Adds a file with mode 644.
    pub fn file(self, name: &str, content: impl AsRef<[u8]>) -> Self {
        self.entry(EntryType::Regular, name, 0o644, "", content.as_ref())
    }

    /// Adds a file with mode 755.
    pub fn program(self, name: &str, content: impl AsRef<[u8]>) -> Self {
        self.entry(EntryType::Regular, name, 0o755, "", content.as_ref())
    }

    /// Adds a symbolic link.
    pub fn symlink(self, name: &str, target: &str) -> Self {
        self.entry(EntryType::Symlink, name, 0o777, target, &[])
    }

    /// Adds a hard link.
    pub fn hard_link(self, name: &str, target: &str) -> Self {
        self.entry(EntryType::Link, name, 0o755, target, &[])
    }

    /// Adds a device node with the numbers of `/dev/null`.
    pub fn null_device(self, name: &str) -> Self {
        let mut layer = self.entry(EntryType::Char, name, 0o666, "", &[]);
        let start = layer.bytes.len() - size_of::<Header>();
        let mut header = Header::from_byte_slice(&layer.bytes[start..]).clone();
        header.set_device_major(1).unwrap();
        header.set_device_minor(3).unwrap();
        header.set_cksum();
        layer.bytes[start..].copy_from_slice(header.as_bytes());
        layer
    }

    /// Adds a PAX record, which applies to the next entry.
    pub fn pax(self, key: &str, value: &[u8]) -> Self {
        self.pax_records(&[(key, value)])
    }

    /// Adds several PAX records in one header. Calling [`Self::pax`] twice would not do, because a
    /// reader takes only the last header before an entry.
    pub fn pax_records(self, records: &[(&str, &[u8])]) -> Self {
        let mut body = Vec::new();
        for (key, value) in records {
            let rest = [b" ", key.as_bytes(), b"=", value, b"\n"].concat();
            // A record begins with its length, which includes the digits of that length.
            let length = (rest.len()..)
                .find(|length| rest.len() + length.to_string().len() == *length)
                .unwrap();
            body.extend([length.to_string().as_bytes(), &rest].concat());
        }
        self.entry(EntryType::XHeader, "pax", 0, "", &body)
    }

    /// Adds an entry of any kind. `link` is the target of a link, and is empty for other kinds.
    pub fn entry(
        mut self,
        kind: EntryType,
        name: &str,
        mode: u32,
        link: &str,
        content: &[u8],
    ) -> Self {
        let mut header = Header::new_gnu();
        let fields = header.as_old_mut();
        fields.name[..name.len()].copy_from_slice(name.as_bytes());
        fields.linkname[..link.len()].copy_from_slice(link.as_bytes());
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_uid(self.owner);
        header.set_gid(self.owner);
        header.set_size(content.len() as u64);
        header.set_cksum();
        self.bytes.extend_from_slice(header.as_bytes());
        self.bytes.extend_from_slice(content);
        self.bytes.resize(self.bytes.len().next_multiple_of(512), 0);
        self
    }

    /// Ends the archive, and returns its bytes.
    pub fn finish(mut self) -> Vec<u8> {
        self.bytes.extend([0; 1024]);
        self.bytes
    }

    /// Adds programs of this machine and the libraries that they need, each at its own path.
    pub fn with_libraries(mut self, programs: &[&str]) -> Self {
        let programs = programs.join(" ");
        let files = sh(&format!(
            "{{ printf '%s\\n' {programs}; ldd {programs} | grep -oE '/\\S+ \\(' | \
             cut -d ' ' -f 1; }} | sort -u"
        ));
        for path in files.lines() {
            self = self.program(&path[1..], std::fs::read(path).unwrap());
        }
        self
    }

    /// Returns a small root filesystem, whose commands are those of the static busybox at
    /// `program`.
    pub fn busybox(program: &Path) -> Self {
        let dirs = [
            "bin", "dev", "etc", "home", "root", "usr", "usr/sbin", "var", "var/run", "var/www",
        ];
        let mut layer = Self::default();
        for dir in dirs {
            layer = layer.dir(dir, 0o755);
        }
        layer = layer
            .dir("tmp", 0o1777)
            .file("etc/passwd", PASSWD)
            .file("etc/group", GROUP)
            .program("bin/busybox", std::fs::read(program).unwrap());
        for applet in sh(&format!("'{}' --list", program.display())).lines() {
            if applet != "busybox" {
                layer = layer.hard_link(&format!("bin/{applet}"), "bin/busybox");
            }
        }
        layer
    }
}
