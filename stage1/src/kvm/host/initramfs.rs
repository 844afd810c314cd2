//! The flavour's archive, and then this very program, so that both ends of the serial port are always the same build.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};
use linux::cpio;

/// Returns the command that starts the guest's init.
pub fn write(of_flavour: &Path, file: &mut File) -> Result<&'static str> {
    let (mut archive, mut init) = (cpio::Archive::default(), "/init --");
    archive.add("init", &fs::read("/proc/self/exe")?);
    let maps = fs::read_to_string("/proc/self/maps")?;
    let libraries: BTreeSet<_> = maps
        .lines()
        .filter_map(|line| line.split_whitespace().nth(5))
        .filter(|path| path.contains(".so"))
        .collect();
    for path in libraries {
        let name = path
            .rsplit('/')
            .next()
            .filter(|name| !name.starts_with("ld-"))
            .unwrap_or("ld.so");
        archive.add(
            &format!("lib/{name}"),
            &fs::read(path).with_context(|| format!("read {path}"))?,
        );
        init = "/lib/ld.so -- --library-path /lib /init";
    }
    let length = io::copy(&mut File::open(of_flavour)?, file)?;
    file.write_all_at(&archive.finish(), length.next_multiple_of(4))?;
    Ok(init)
}
