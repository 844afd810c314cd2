//! The copy of `nacelle-stage1` that pods run. It is on a tmpfs whose superblock is read-only, so no app can write to
//! it through `/proc/PID/exe`, and an upgrade takes nothing away from a running pod.

use std::fs;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use aws_lc_rs::digest::{SHA256, digest};
use rustix::fs::{StatVfsMountFlags, statvfs};
use rustix::mount::{MountFlags, UnmountFlags, mount, mount_remount, unmount};

use crate::support::{disk, id};

const NAME: &str = "nacelle-stage1";

/// Copies the stage1 that is beside this program, unless `bin_dir` has that very one.
pub fn install(bin_dir: &Path) -> Result<PathBuf> {
    let original = std::env::current_exe()
        .context("find this program")?
        .with_file_name(NAME);
    let content = fs::read(&original).with_context(|| format!("read {}", original.display()))?;
    let home = bin_dir.join(id::hex(&digest(&SHA256, &content).as_ref()[..8]));
    let program = home.join(NAME);

    let sealed = program.exists()
        && statvfs(&home).is_ok_and(|found| found.f_flag.contains(StatVfsMountFlags::RDONLY));
    for old in disk::list(bin_dir)?
        .into_iter()
        .filter(|dir| !sealed || *dir != home)
    {
        // Supervisors that run an older copy keep it alive, out of sight.
        while unmount(&old, UnmountFlags::DETACH).is_ok() {}
        fs::remove_dir(&old).with_context(|| format!("remove {}", old.display()))?;
    }
    if !sealed {
        seal(&home, &content).with_context(|| format!("install {}", program.display()))?;
    }
    Ok(program)
}

fn seal(home: &Path, content: &[u8]) -> std::io::Result<()> {
    let flags = MountFlags::NOSUID | MountFlags::NODEV;
    fs::create_dir_all(home)?;
    mount("nacelle", home, "tmpfs", flags, c"mode=700")?;
    fs::File::options()
        .write(true)
        .create_new(true)
        .mode(0o500)
        .open(home.join(NAME))?
        .write_all(content)?;
    Ok(mount_remount(home, flags | MountFlags::RDONLY, "")?)
}
