//! Builds images in memory, for a test to push to its registry.

mod layer;

use std::io::Write;
use std::sync::LazyLock;

use serde_json::{Value, json};
pub use tar::EntryType;

pub use self::layer::{GROUP, Layer, PASSWD};
use crate::sh;
use crate::shell::tool;

/// The prefix of OCI's media types.
pub const OCI: &str = "application/vnd.oci.image";

/// This machine's architecture, as OCI spells it.
static ARCHITECTURE: LazyLock<String> = LazyLock::new(|| {
    sh("dpkg --print-architecture")
        .replace("ppc64el", "ppc64le")
        .replace("armhf", "arm")
});

/// A C program that sleeps until SIGTERM or SIGINT, and leaves no zombies.
const PAUSE_SOURCE: &str = "#include <signal.h>
#include <unistd.h>
static void quit(int signal) { _exit(0); }
int main(void) {
  signal(SIGTERM, quit);
  signal(SIGINT, quit);
  signal(SIGCHLD, SIG_IGN);
  for (;;) pause();
}";

/// Returns the digest of `bytes`, in the form `sha256:HEX`.
pub fn digest(bytes: &[u8]) -> String {
    let hash = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes);
    let mut text = String::from("sha256:");
    for byte in hash.as_ref() {
        text += &format!("{byte:02x}");
    }
    text
}

/// Compiles C source, and returns the statically linked program.
pub fn compile(source: &str) -> Vec<u8> {
    // Nodes share the temporary directory and reuse each other's PIDs, so the file's name includes
    // the node's.
    let node = std::env::var("NACELLE_NODE").unwrap_or_default();
    let source_hash = &digest(source.as_bytes())[7..23];
    let name = format!("nacelle-lab-{}-{source_hash}", std::process::id());
    let output = std::env::temp_dir().join(name).with_extension(node);
    sh(&format!(
        "cc -static -Os -s -xc -o '{}' - <<'SOURCE'\n{source}\nSOURCE",
        output.display()
    ));
    let program = std::fs::read(&output).unwrap();
    std::fs::remove_file(output).unwrap();
    program
}

/// How a layer's archive is compressed.
#[derive(Clone, Copy)]
pub enum Compression {
    /// The archive is not compressed.
    None,
    /// The archive is compressed with gzip.
    Gzip,
    /// The archive is compressed with Zstandard.
    Zstd,
}

/// An image, with the contents of all of its layers.
#[derive(Clone)]
pub struct Image {
    /// The image's OCI configuration.
    pub config: Value,
    /// The media type and the blob of each layer, from the lowest up.
    pub layers: Vec<(String, Vec<u8>)>,
}

impl Image {
    /// Returns an image for this machine's architecture that has no layers, and sets only `PATH`.
    pub fn empty() -> Self {
        let run =
            json!({"Env": ["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"]});
        let config = json!({
            "os": "linux",
            "architecture": *ARCHITECTURE,
            "config": run,
            "history": [],
            "rootfs": {"type": "layers", "diff_ids": []},
        });
        Self {
            config,
            layers: Vec::new(),
        }
    }

    /// Returns an image of Debian's `busybox-static`.
    pub fn busybox() -> Self {
        Self::empty()
            .layer(Layer::busybox(&tool("busybox-static")))
            .with("Cmd", json!(["sh"]))
    }

    /// Returns a pause image, which other runtimes run to keep a pod's namespaces alive.
    pub fn pause() -> Self {
        Self::empty()
            .layer(Layer::default().program("pause", compile(PAUSE_SOURCE)))
            .with("Entrypoint", json!(["/pause"]))
    }

    /// Adds an uncompressed layer on top.
    pub fn layer(self, layer: Layer) -> Self {
        self.archive(layer.finish(), Compression::None)
    }

    /// Compresses a tar archive, and adds it as the top layer.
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

    /// Adds a top layer that is compressed already. `diff_id` is the digest of its uncompressed
    /// archive.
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

    /// Sets a key of the image's runtime configuration, such as `Cmd` or `User`.
    pub fn with(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.config["config"][key] = value.into();
        self
    }

    /// Returns the image's ID, which is the digest of its configuration.
    pub fn id(&self) -> String {
        digest(self.config.to_string().as_bytes())
    }
}
