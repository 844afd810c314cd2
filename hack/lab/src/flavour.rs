//! Builds virtual machine flavours in a test node, from Debian's cloud kernel.

use std::path::Path;

use crate::shell::{sh, tool};

/// Returns the release of the flavours' kernel, as `uname -r` prints it in a guest.
pub fn release() -> String {
    sh(&format!("ls '{}/lib/modules'", tool("kernel").display()))
}

/// Builds a flavour with the program at `nacelle`. `flags` are passed on to `nacelle stage1 build`.
pub fn build(nacelle: &Path, name: &str, flags: &str) {
    let nacelle = nacelle.display();
    let kernel = tool("kernel").display().to_string();
    let release = release();
    sh(&format!(
        "'{nacelle}' stage1 build --name {name} --kernel '{kernel}/boot/vmlinuz-{release}' \
         --modules '{kernel}/lib/modules/{release}' {flags}"
    ));
}
