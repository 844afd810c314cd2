//! Resolves the links in a path of the host.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use protocol::bail_with_code;
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};

/// Returns `path` without its links, and fails if that would be another file.
///
/// A link such as `/proc/PID/root` reads as `/`, while the kernel follows it into that process's
/// own mounts. No path of the host leads there, and the kernel mounts nothing from there.
pub fn real_path(path: &Path) -> Result<PathBuf> {
    let meant = identity(path).with_context(|| path.display().to_string())?;
    if let Ok(real) = path.canonicalize()
        && identity(&real).is_ok_and(|found| found == meant)
    {
        return Ok(real);
    }
    bail_with_code!(
        InvalidArgument,
        "{} leads through a link in /proc to files that have no path on the host; to look into an \
         app, use `nacelle debug` or `nacelle cp`",
        path.display()
    )
}

/// Returns the mount and the inode that the kernel finds at `path`.
fn identity(path: &Path) -> std::io::Result<(u64, u64)> {
    let found = statx(
        CWD,
        path,
        AtFlags::empty(),
        StatxFlags::MNT_ID | StatxFlags::INO,
    )?;
    Ok((found.stx_mnt_id, found.stx_ino))
}
