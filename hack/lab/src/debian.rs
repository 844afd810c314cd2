//! Builds images of real programs, from the Debian packages that `hack/tools debian-layers` has
//! unpacked.
//!
//! The packages' install scripts have not run. A test adds what it needs of their work, such as an
//! account or a link.

use std::path::PathBuf;

use crate::image::{Compression, Image};
use crate::shell::{sh, tool};

/// Returns an image of a minimal Debian system with one program on top, such as `nginx`.
pub fn image(program: &str) -> Image {
    let mut image = Image::empty();
    for name in ["base", program] {
        image = image.archive(std::fs::read(layer(name)).unwrap(), Compression::None);
    }
    image
}

/// Returns the directory of a program's image that holds `command`. It is looked up because its
/// name often has a version in it.
pub fn directory_of(program: &str, command: &str) -> String {
    let entry = sh(&format!(
        "tar --list --file '{}' --wildcards './usr/lib/*/bin/{command}'",
        layer(program).display()
    ));
    let (directory, _) = entry.trim_start_matches('.').rsplit_once('/').unwrap();
    directory.to_owned()
}

fn layer(name: &str) -> PathBuf {
    tool("debian-layers").join(format!("{name}.tar"))
}
