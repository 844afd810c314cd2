//! Loads modules on demand, as a host does. The kernel runs this program as its `/sbin/modprobe`.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::io::Errno;

use super::SHARE;

/// The path at which the guest's kernel runs modprobe.
pub const PATH: &str = "/sbin/modprobe";
/// The name of the link, in an app's bundle, to the volume that has the modules.
pub const LINK: &str = "modules";
/// The kernel's `MODULE_INIT_COMPRESSED_FILE`.
const COMPRESSED: i32 = 4;

/// Writes a script at [`PATH`] whose interpreter is this program.
pub(super) fn install() -> Result<()> {
    let interpreter = if Path::new("/lib/ld.so").exists() {
        "/lib/ld.so /init"
    } else {
        "/init"
    };
    fs::create_dir_all("/sbin")?;
    fs::write(PATH, format!("#!{interpreter}\n"))?;
    fs::set_permissions(PATH, fs::Permissions::from_mode(0o700))?;
    Ok(())
}

/// Loads a module and those that it needs. `wanted` is its name, or an alias without wildcards.
pub fn run(wanted: &str) -> Result<()> {
    let dir = modules_dir().context("no app has the kernel's modules")?;
    let aliases = fs::read_to_string(dir.join("modules.alias"))?;
    let dependencies = fs::read_to_string(dir.join("modules.dep"))?;

    let prefix = format!("alias {wanted} ");
    let module = aliases
        .lines()
        .find_map(|line| line.strip_prefix(&prefix))
        .unwrap_or(wanted)
        .replace('-', "_");
    let line = dependencies
        .lines()
        .find(|line| module_name(line).as_ref() == Some(&module))
        .context("there is no such module")?;

    // The line lists a module before those that it needs, so load them from the end.
    for path in line.split([':', ' ']).rev().filter(|path| !path.is_empty()) {
        let flags = if path.ends_with(".ko") { 0 } else { COMPRESSED };
        match rustix::system::finit_module(File::open(dir.join(path))?, c"", flags) {
            Ok(()) | Err(Errno::EXIST) => {}
            Err(cause) => return Err(cause).with_context(|| format!("load {path}")),
        }
    }
    Ok(())
}

/// Returns the name of the module that a line of `modules.dep` is about.
fn module_name(line: &str) -> Option<String> {
    let path = line.split(':').next()?;
    let file_name = path.rsplit('/').next()?;
    let stem = file_name.split('.').next()?;
    Some(stem.replace('-', "_"))
}

/// Finds the modules, which the flavour gives each app as a volume. The host marks that volume
/// with a link, because an app's own volume at the same path must not be a way into the kernel.
fn modules_dir() -> Option<PathBuf> {
    fs::read_dir(SHARE)
        .ok()?
        .flatten()
        .map(|bundle| bundle.path().join(LINK))
        .find(|path| path.exists())
}
