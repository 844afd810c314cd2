//! Virtual machine flavours in a node, on Debian's cloud kernel.

use std::path::Path;

use crate::shell::{sh, tool};

/// The kernel's release, as `uname -r` has it.
pub fn release() -> String {
    sh(&format!("ls '{}/lib/modules'", tool("kernel").display()))
}

/// `flags` are those of `nacelle stage1 build`.
pub fn build(nacelle: &Path, name: &str, flags: &str) {
    let (nacelle, kernel, release) = (
        nacelle.display(),
        tool("kernel").display().to_string(),
        release(),
    );
    sh(&format!(
        "'{nacelle}' stage1 build --name {name} --kernel '{kernel}/boot/vmlinuz-{release}' \
         --modules '{kernel}/lib/modules/{release}' {flags}"
    ));
}
