//! Loads the modules that a flavour's initramfs has. Each set is a directory, in which the names
//! sort in the order of loading.

use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result};
use protocol::bail_with_code;
use rustix::io::Errno;

/// The modules that every guest loads by itself.
pub const AT_BOOT: &str = "modules";
/// The modules that a guest loads when it is first given more memory.
pub const MEMORY: &str = "memory-modules";
/// The modules that a guest loads when it is first given a disk.
pub const DISKS: &str = "disk-modules";

/// Loads the modules without which no app can start, which are all but the balloon.
pub(super) fn load_for_boot() -> Result<()> {
    load(AT_BOOT, Some("virtio_balloon"))
}

/// Loads the balloon, unless that has been done.
pub(super) fn load_balloon() -> Result<()> {
    load(AT_BOOT, None)?;
    // Have it give free memory back in runs of 64 KiB, and not only of 2 MiB. Errors are ignored,
    // since a kernel may lack this setting.
    let _ = fs::write(
        "/sys/module/page_reporting/parameters/page_reporting_order",
        "4",
    );
    Ok(())
}

/// Loads a set of modules other than `except`, and deletes their files.
fn load(set: &str, except: Option<&str>) -> Result<()> {
    let mut modules: Vec<_> = fs::read_dir(Path::new("/").join(set))
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
        .collect();
    if let Some(name) = except {
        modules.retain(|path| !path.to_string_lossy().contains(name));
    }
    modules.sort();
    for path in modules {
        match rustix::system::finit_module(File::open(&path)?, c"", 0) {
            // A privileged app may have loaded it.
            Ok(()) | Err(Errno::EXIST) => fs::remove_file(path)?,
            Err(cause) => return Err(cause).with_context(|| format!("load {}", path.display())),
        }
    }
    Ok(())
}

/// Loads a set of modules, and fails unless the kernel then has the virtio driver `name`.
pub(super) fn load_driver(set: &str, name: &str) -> Result<()> {
    load(set, None)?;
    if !Path::new("/sys/bus/virtio/drivers").join(name).exists() {
        bail_with_code!(
            FailedPrecondition,
            "the pod's flavour lacks the driver {name}; build the flavour again, from a kernel \
             that has it, and then create the pod again"
        );
    }
    Ok(())
}
