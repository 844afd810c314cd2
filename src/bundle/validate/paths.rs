//! Checks that the paths in a spec are absolute. A stage1 would look for a relative one in another
//! place than other readers of the spec do.

use std::path::Path;

use anyhow::Result;
use oci_spec::runtime::{Linux, Spec};
use protocol::{bail_with_code, oci};

/// Fails, and names the field, if a path is relative. A hook's path is left as its CDI device has
/// it, since release 0.1.0 ran such hooks.
pub fn check(spec: &Spec) -> Result<()> {
    expect_absolute("process.cwd", oci::process(spec)?.cwd())?;

    for mount in oci::mounts(spec) {
        expect_absolute("mounts.destination", mount.destination())?;
        if oci::is_bind(mount) {
            let source = mount.source().as_deref().unwrap_or(Path::new(""));
            expect_absolute("mounts.source", source)?;
        }
    }

    for namespace in oci::list(spec, Linux::namespaces) {
        if let Some(path) = namespace.path() {
            expect_absolute("linux.namespaces.path", path)?;
        }
    }
    for device in oci::devices(spec) {
        expect_absolute("linux.devices.path", device.path())?;
    }
    for path in oci::list(spec, Linux::masked_paths) {
        expect_absolute("linux.maskedPaths", Path::new(path))?;
    }
    for path in oci::list(spec, Linux::readonly_paths) {
        expect_absolute("linux.readonlyPaths", Path::new(path))?;
    }
    Ok(())
}

fn expect_absolute(field: &str, path: &Path) -> Result<()> {
    if !path.is_absolute() {
        bail_with_code!(
            InvalidArgument,
            "its spec has {path:?} in {field}, which is not an absolute path"
        );
    }
    Ok(())
}
