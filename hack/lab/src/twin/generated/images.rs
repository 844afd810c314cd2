//! Builds a case's image.

use serde_json::json;

use super::case::ImageChoice;
use crate::image::{EntryType, Image, Layer};
use crate::twin::inside;

/// The probe's path in the image.
pub const PROBE: &str = "/probe";

/// Returns the plain image, which has the probe and a few directories and accounts.
pub fn base_image() -> Image {
    let layer = Layer::default()
        .dir("etc", 0o755)
        .dir("tmp", 0o1777)
        .dir("var", 0o755)
        .dir("run", 0o755)
        .file(
            "etc/passwd",
            "root:x:0:0::/root:/bin/sh\napp:x:1000:1001::/home/app:/bin/sh\n",
        )
        .file(
            "etc/group",
            "root:x:0:\nwheel:x:10:root\nstaff:x:50:app\napp:x:1001:\n",
        )
        .program(&PROBE[1..], inside::PROBE);
    Image::empty()
        .layer(layer)
        .with("Entrypoint", json!([PROBE]))
        .with("Env", json!([]))
}

/// Returns `base`, varied by the choices.
pub fn image(base: &Image, choices: &[ImageChoice]) -> Image {
    let mut image = base.clone();
    let mut layer = Layer::default();
    let mut variables = Vec::new();
    for choice in choices {
        match choice {
            ImageChoice::ImageUser(user) => image = image.with("User", user.as_str()),
            ImageChoice::ImageVariable(entry) => variables.push(entry.as_str()),
            ImageChoice::ImageWorkingDirectory(path) => {
                image = image.with("WorkingDir", path.as_str())
            }
            ImageChoice::DeclaredVolume(path) => image = image.with("Volumes", json!({path: {}})),
            ImageChoice::ImageStopSignal(name) => image = image.with("StopSignal", name.as_str()),
            ImageChoice::Cmd(word) => image = image.with("Cmd", json!([word])),
            ImageChoice::NextLayer => image = image.layer(std::mem::take(&mut layer)),
            ImageChoice::Directory { path, mode, owner } => {
                layer = layer.owned_by(*owner).dir(path, *mode).owned_by(0)
            }
            ImageChoice::File {
                path,
                mode,
                owner,
                text,
            } => {
                layer = layer
                    .pax("SCHILY.xattr.user.twin", b"kept")
                    .owned_by(*owner)
                    .entry(EntryType::Regular, path, *mode, "", text.as_bytes())
                    .owned_by(0);
            }
            ImageChoice::Symlink { path, target } => layer = layer.symlink(path, target),
            ImageChoice::LinkedFiles(first, second) => {
                layer = layer.program(first, "linked").hard_link(second, first)
            }
            ImageChoice::Fifo(path) => layer = layer.entry(EntryType::Fifo, path, 0o644, "", &[]),
            ImageChoice::NullDevice(path) => layer = layer.null_device(path),
        }
    }
    image.layer(layer).with("Env", variables)
}
