//! Writes the guest's initramfs: the flavour's archive, followed by the running program. Both ends
//! of the serial port are therefore always the same build.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};
use linux::cpio;

/// Writes the initramfs to `file`, and returns the command that starts the guest's init.
pub fn write(flavour_archive: &Path, file: &mut File) -> Result<&'static str> {
    let mut archive = cpio::Archive::default();
    archive.add("init", &fs::read("/proc/self/exe")?);

    // A program that is linked dynamically needs its libraries, and is started through the loader.
    let mut init = "/init --";
    let maps = fs::read_to_string("/proc/self/maps")?;
    let libraries: BTreeSet<_> = maps
        .lines()
        .filter_map(|line| line.split_whitespace().nth(5))
        .filter(|path| path.contains(".so"))
        .collect();
    for path in libraries {
        let name = match path.rsplit('/').next() {
            Some(name) if !name.starts_with("ld-") => name,
            _ => "ld.so",
        };
        archive.add(
            &format!("lib/{name}"),
            &fs::read(path).with_context(|| format!("read {path}"))?,
        );
        init = "/lib/ld.so -- --library-path /lib /init";
    }

    let length = io::copy(&mut File::open(flavour_archive)?, file)?;
    file.write_all_at(&archive.finish(), length.next_multiple_of(4))?;
    Ok(init)
}
