//! The flavour's archive, and then this very program, so that both ends of the serial port are always the same build.

use std::collections::BTreeSet;
use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::cpio;

/// Keep it until the guest has booted.
pub struct Initramfs {
    pub path: PathBuf,
    /// The command that starts the guest's init.
    pub init: &'static str,
    file: File,
}

impl Initramfs {
    pub fn write(of_flavour: &Path, pod_dir: &Path) -> Result<Self> {
        let (mut archive, mut init) = (cpio::Archive::default(), "/init --");
        archive.add("init", &fs::read("/proc/self/exe")?);
        let maps = fs::read_to_string("/proc/self/maps")?;
        let libraries: BTreeSet<_> = maps
            .lines()
            .filter_map(|line| line.split_whitespace().nth(5))
            .filter(|path| path.contains(".so"))
            .collect();
        for path in libraries {
            let name = path.rsplit('/').next().filter(|name| !name.starts_with("ld-")).unwrap_or("ld.so");
            archive.add(&format!("lib/{name}"), &fs::read(path).with_context(|| format!("read {path}"))?);
            init = "/lib/ld.so -- --library-path /lib /init";
        }
        let mut bytes = fs::read(of_flavour)?;
        bytes.resize(bytes.len().next_multiple_of(4), 0);
        bytes.extend(archive.finish());

        let path = pod_dir.join("initramfs");
        let mut file = File::create(&path)?;
        file.write_all(&bytes)?;
        // QEMU does not run as root.
        file.set_permissions(Permissions::from_mode(0o444))?;
        Ok(Self { path, init, file })
    }
}

impl Drop for Initramfs {
    /// QEMU keeps the file mapped for a reboot that never comes, so only emptying it frees its memory.
    fn drop(&mut self) {
        let _ = self.file.set_len(0);
    }
}
