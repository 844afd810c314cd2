//! Provides the files of the node that generated apps may mount writable. They are made anew for
//! each case, since a runtime creates mount points and working directories in them.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};

use crate::shell::{sh, write};

/// The directories that a volume may have as its source. `hardened` is a mount with
/// `nosuid,nodev,noexec`, and `nested` has a mount inside it.
pub const DIRECTORIES: [&str; 6] = [
    "/var/twin/plain/empty",
    "/var/twin/plain/full",
    "/var/twin/plain/link",
    "/var/twin/plain/missing",
    "/var/twin/hardened/full",
    "/var/twin/nested",
];
/// The files that a volume may have as its source.
pub const FILES: [&str; 2] = ["/var/twin/plain/file", "/var/twin/hardened/file"];

/// Makes the mounts that the files are on. Call it once in each node.
pub fn mount() {
    sh(
        "mkdir -p /var/twin/{plain,hardened,nested/inner}; cd /var/twin
        mount --bind hardened hardened; mount -o remount,bind,nosuid,nodev,noexec hardened
        mount --bind nested/inner nested/inner",
    );
}

/// Removes what the last case has left, and creates the files again.
pub fn reset() {
    for top in ["plain", "hardened", "nested", "nested/inner"] {
        for entry in fs::read_dir(format!("/var/twin/{top}")).unwrap() {
            let path = entry.unwrap().path();
            if !path.ends_with("nested/inner") {
                fs::remove_file(&path)
                    .or_else(|_| fs::remove_dir_all(&path))
                    .unwrap();
            }
        }
    }
    for top in ["/var/twin/plain", "/var/twin/hardened"] {
        write(format!("{top}/full/a/note"), "from the host");
        // This file has the format of /etc/passwd, because some cases mount it there.
        write(
            format!("{top}/file"),
            "root:x:0:0::/mounted/root:\nmounted:x:1000:1000::/mounted/home:\n",
        );
    }
    fs::create_dir("/var/twin/plain/empty").unwrap();
    fs::set_permissions("/var/twin/plain/empty", Permissions::from_mode(0o777)).unwrap();
    symlink("full", "/var/twin/plain/link").unwrap();
    write("/var/twin/plain/kubelet/hosts", "127.0.0.1 localhost\n");
    write("/var/twin/plain/kubelet/termination-log", "");
    write("/var/twin/plain/kubelet/account/token", "token");
}
