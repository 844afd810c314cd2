//! Builds virtual machine flavours in a test node, from Debian's cloud kernel.

use std::path::Path;

use crate::node::is_emulated;
use crate::shell::{allow_for_emulated_pods, sh, tool, write};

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

/// Builds a flavour whose guests can boot here, even while other tests run theirs.
///
/// Most machines have no `/dev/kvm` that works, so the guests are emulated. On an emulated machine
/// that would be far too slow, but its `/dev/kvm` does work.
pub fn build_bootable(nacelle: &Path, name: &str, flags: &str) {
    let (accelerator, seconds) = if is_emulated() {
        ("kvm", 300)
    } else {
        ("tcg", 105)
    };
    let mut flags = format!("--accel {accelerator} {flags}");
    // Debian's kernel zeroes each block of 128 MiB that it gives back. Inside an emulated machine
    // that can take longer than a resize waits for progress.
    if is_emulated() && !flags.contains("--cmdline") {
        flags.push_str(" --cmdline init_on_alloc=0");
    }
    build(nacelle, name, &flags);
    set_boot_timeout(name, seconds);
    allow_for_emulated_pods();
}

/// Lets the last release start its virtual machines on this node. It spells one option in a way
/// that the virtiofsd in Rust refuses, so a script in the place of that program leaves it out.
pub fn adapt_file_server_to_release() {
    let server = "/usr/libexec/virtiofsd";
    if !Path::new(server).exists() {
        return;
    }
    write(
        "/run/file-server/script",
        "#!/bin/bash\nexec /run/file-server/virtiofsd \"${@/%,log_level=err/}\"\n",
    );
    sh(&format!(
        "cd /run/file-server; cp {server} .; install script adapter; mount --bind adapter {server}"
    ));
}

/// Changes how long the guests of the flavour `name` may take to boot.
pub fn set_boot_timeout(name: &str, seconds: u32) {
    sh(&format!(
        "sed -i 's/^boot-timeout-seconds.*/boot-timeout-seconds = {seconds}/' \
         /etc/nacelle/stage1.d/{name}.toml"
    ));
}

/// Adds a number to the options of the flavour `name`, which must not have that key yet.
pub fn set_option(name: &str, key: &str, value: u64) {
    sh(&format!(
        "sed -i '/^engine/a {key} = {value}' /etc/nacelle/stage1.d/{name}.toml"
    ));
}
