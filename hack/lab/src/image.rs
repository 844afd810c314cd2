//! Images, made on the spot.

use std::io::Write;
use std::path::Path;

use serde_json::{Value, json};
pub use tar::EntryType;
use tar::Header;

use crate::sh;

pub const OCI: &str = "application/vnd.oci.image";

pub const PASSWD: &str = "root:x:0:0:root:/root:/bin/sh\ndaemon:x:1:1::/usr/sbin:/bin/false\n\
                          www-data:x:33:33::/var/www:/bin/false\nnobody:x:65534:65534::/home:/bin/false\n";
pub const GROUP: &str =
    "root:x:0:\ndaemon:x:1:\nwheel:x:10:root\nwww-data:x:33:\nnogroup:x:65534:\n";

pub fn digest(bytes: &[u8]) -> String {
    let hash = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes);
    hash.as_ref()
        .iter()
        .fold("sha256:".into(), |text, byte| format!("{text}{byte:02x}"))
}

/// A tar archive. Names go in as they are given, however odd.
#[derive(Clone, Default)]
pub struct Layer {
    bytes: Vec<u8>,
    owner: u64,
}

impl Layer {
    /// For the entries that follow.
    pub fn owned_by(self, owner: u64) -> Self {
        Self { owner, ..self }
    }

    pub fn dir(self, name: &str, mode: u32) -> Self {
        self.entry(EntryType::Directory, name, mode, "", &[])
    }

    pub fn file(self, name: &str, content: impl AsRef<[u8]>) -> Self {
        self.entry(EntryType::Regular, name, 0o644, "", content.as_ref())
    }

    pub fn program(self, name: &str, content: impl AsRef<[u8]>) -> Self {
        self.entry(EntryType::Regular, name, 0o755, "", content.as_ref())
    }

    pub fn symlink(self, name: &str, target: &str) -> Self {
        self.entry(EntryType::Symlink, name, 0o777, target, &[])
    }

    pub fn hard_link(self, name: &str, target: &str) -> Self {
        self.entry(EntryType::Link, name, 0o755, target, &[])
    }

    /// A node for the device that `/dev/null` is.
    pub fn null_device(self, name: &str) -> Self {
        let mut layer = self.entry(EntryType::Char, name, 0o666, "", &[]);
        let start = layer.bytes.len() - size_of::<Header>();
        let mut header = Header::from_byte_slice(&layer.bytes[start..]).clone();
        header
            .set_device_major(1)
            .and_then(|()| header.set_device_minor(3))
            .unwrap();
        header.set_cksum();
        layer.bytes[start..].copy_from_slice(header.as_bytes());
        layer
    }

    /// A PAX record for the next entry.
    pub fn pax(self, key: &str, value: &[u8]) -> Self {
        self.pax_records(&[(key, value)])
    }

    /// Several in one header. Of two headers, a reader takes only the last.
    pub fn pax_records(self, records: &[(&str, &[u8])]) -> Self {
        let mut body = Vec::new();
        for (key, value) in records {
            let rest = [b" ", key.as_bytes(), b"=", value, b"\n"].concat();
            let length = (rest.len()..)
                .find(|length| rest.len() + length.to_string().len() == *length)
                .unwrap();
            body.extend([length.to_string().as_bytes(), &rest].concat());
        }
        self.entry(EntryType::XHeader, "pax", 0, "", &body)
    }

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

    pub fn finish(mut self) -> Vec<u8> {
        self.bytes.extend([0; 1024]);
        self.bytes
    }

    /// Programs of this machine, at the same paths.
    pub fn with_libraries(self, programs: &[&str]) -> Self {
        let programs = programs.join(" ");
        let files = sh(&format!(
            "{{ printf '%s\\n' {programs}; ldd {programs} | grep -oE '/\\S+ \\(' | cut -d ' ' -f 1; }} | sort -u"
        ));
        files.lines().fold(self, |layer, path| {
            layer.program(&path[1..], std::fs::read(path).unwrap())
        })
    }

    /// A small root filesystem around a static busybox.
    pub fn busybox(program: &Path) -> Self {
        let dirs = [
            "bin", "dev", "etc", "home", "root", "usr", "usr/sbin", "var", "var/run", "var/www",
        ];
        let layer = dirs
            .iter()
            .fold(Self::default(), |layer, dir| layer.dir(dir, 0o755))
            .dir("tmp", 0o1777);
        let layer = layer
            .file("etc/passwd", PASSWD)
            .file("etc/group", GROUP)
            .program("bin/busybox", std::fs::read(program).unwrap());
        let applets = sh(&format!("'{}' --list", program.display()));
        let applets = applets.lines().filter(|name| *name != "busybox");
        applets.fold(layer, |layer, name| {
            layer.hard_link(&format!("bin/{name}"), "bin/busybox")
        })
    }
}

/// A static program from C source.
pub fn compile(source: &str) -> Vec<u8> {
    let output = std::env::temp_dir().join(format!(
        "nacelle-lab-{}-{}",
        std::process::id(),
        &digest(source.as_bytes())[7..23]
    ));
    let output = output.with_extension(std::env::var("NACELLE_NODE").unwrap_or_default());
    sh(&format!(
        "cc -static -Os -s -xc -o '{}' - <<'SOURCE'\n{source}\nSOURCE",
        output.display()
    ));
    let program = std::fs::read(&output).unwrap();
    std::fs::remove_file(output).unwrap();
    program
}

#[derive(Clone, Copy)]
pub enum Compression {
    None,
    Gzip,
    Zstd,
}

#[derive(Clone)]
pub struct Image {
    pub config: Value,
    /// The media type and the blob of each layer.
    pub layers: Vec<(String, Vec<u8>)>,
}

impl Image {
    pub fn empty() -> Self {
        let architecture = sh("dpkg --print-architecture")
            .replace("ppc64el", "ppc64le")
            .replace("armhf", "arm");
        let run =
            json!({"Env": ["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"]});
        let config = json!({"os": "linux", "architecture": architecture, "config": run, "history": [], "rootfs": {"type": "layers", "diff_ids": []}});
        Self {
            config,
            layers: Vec::new(),
        }
    }

    /// With Debian's `busybox-static`.
    pub fn busybox() -> Self {
        Self::empty()
            .layer(Layer::busybox(Path::new("/bin/busybox")))
            .with("Cmd", json!(["sh"]))
    }

    /// What other runtimes keep a pod's namespaces alive with.
    pub fn pause() -> Self {
        let source = "#include <signal.h>\n#include <unistd.h>\nstatic void quit(int signal) { _exit(0); }\n\
                      int main(void) { signal(SIGTERM, quit); signal(SIGINT, quit); signal(SIGCHLD, SIG_IGN); for (;;) pause(); }";
        Self::empty()
            .layer(Layer::default().program("pause", compile(source)))
            .with("Entrypoint", json!(["/pause"]))
    }

    pub fn layer(self, layer: Layer) -> Self {
        self.archive(layer.finish(), Compression::None)
    }

    pub fn archive(self, tar: Vec<u8>, compression: Compression) -> Self {
        let diff_id = digest(&tar);
        let blob = match compression {
            Compression::None => tar,
            Compression::Zstd => zstd::encode_all(tar.as_slice(), 1).unwrap(),
            Compression::Gzip => {
                let mut encoder =
                    flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
                encoder.write_all(&tar).unwrap();
                encoder.finish().unwrap()
            }
        };
        self.blob(diff_id, compression, blob)
    }

    /// A layer that is compressed already.
    pub fn blob(mut self, diff_id: String, compression: Compression, blob: Vec<u8>) -> Self {
        self.config["rootfs"]["diff_ids"]
            .as_array_mut()
            .unwrap()
            .push(diff_id.into());
        self.config["history"]
            .as_array_mut()
            .unwrap()
            .push(json!({"created": "2026-01-01T00:00:00Z"}));
        let suffix = match compression {
            Compression::None => "",
            Compression::Zstd => "+zstd",
            Compression::Gzip => "+gzip",
        };
        self.layers
            .push((format!("{OCI}.layer.v1.tar{suffix}"), blob));
        self
    }

    /// Sets `Cmd`, `User` and the like.
    pub fn with(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.config["config"][key] = value.into();
        self
    }

    pub fn id(&self) -> String {
        digest(self.config.to_string().as_bytes())
    }
}
