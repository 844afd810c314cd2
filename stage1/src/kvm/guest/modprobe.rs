//! Loading modules on demand, as a host does. The kernel runs this program as its `/sbin/modprobe`.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::io::Errno;

use super::SHARE;

pub const PATH: &str = "/sbin/modprobe";
/// In an app's bundle, a link to the volume that has the modules.
pub const LINK: &str = "modules";
/// MODULE_INIT_COMPRESSED_FILE.
const COMPRESSED: i32 = 4;

pub(super) fn install() -> Result<()> {
    let interpreter = if Path::new("/lib/ld.so").exists() {
        "/lib/ld.so /init"
    } else {
        "/init"
    };
    fs::create_dir_all("/sbin")?;
    fs::write(PATH, format!("#!{interpreter}\n"))?;
    Ok(fs::set_permissions(
        PATH,
        fs::Permissions::from_mode(0o700),
    )?)
}

/// `wanted` is a module's name, or an alias without wildcards.
pub fn run(wanted: &str) -> Result<()> {
    let dir = modules_dir().context("no app has the kernel's modules")?;
    let (aliases, dependencies) = (
        fs::read_to_string(dir.join("modules.alias"))?,
        fs::read_to_string(dir.join("modules.dep"))?,
    );
    let prefix = format!("alias {wanted} ");
    let module = aliases
        .lines()
        .find_map(|line| line.strip_prefix(&prefix))
        .unwrap_or(wanted)
        .replace('-', "_");
    let name_in = |line: &str| {
        Some(
            line.split(':')
                .next()?
                .rsplit('/')
                .next()?
                .split('.')
                .next()?
                .replace('-', "_"),
        )
    };
    let line = dependencies
        .lines()
        .find(|line| name_in(line).as_ref() == Some(&module))
        .context("there is no such module")?;
    // A module comes before what it needs.
    for path in line.split([':', ' ']).rev().filter(|path| !path.is_empty()) {
        match rustix::system::finit_module(
            File::open(dir.join(path))?,
            c"",
            if path.ends_with(".ko") { 0 } else { COMPRESSED },
        ) {
            Ok(()) | Err(Errno::EXIST) => {}
            Err(cause) => return Err(cause).with_context(|| format!("load {path}")),
        }
    }
    Ok(())
}

/// The flavour gives each app the modules as a volume. It is the host that says which, since an app's own volume in
/// that place must not be a way into the kernel.
fn modules_dir() -> Option<PathBuf> {
    fs::read_dir(SHARE)
        .ok()?
        .flatten()
        .map(|bundle| bundle.path().join(LINK))
        .find(|path| path.exists())
}
