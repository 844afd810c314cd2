//! Installs the copy of `nacelle-stage1` that pods run.
//!
//! The copy is on a tmpfs whose superblock is read-only. No app can write to it through
//! `/proc/PID/exe`, and an upgrade takes nothing away from a running pod.

use std::fs;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use aws_lc_rs::digest::{SHA256, digest};
use linux::selinux;
use rustix::fs::{StatVfsMountFlags, statvfs};
use rustix::mount::{MountFlags, UnmountFlags, mount, mount_remount, unmount};

use crate::support::disk;

const NAME: &str = "nacelle-stage1";

/// Copies the stage1 that is beside this program into `bin_dir`, unless an identical copy is there
/// already. Removes any other copies, and returns the path of this one.
pub fn install(bin_dir: &Path) -> Result<PathBuf> {
    let original = std::env::current_exe()
        .context("find this program")?
        .with_file_name(NAME);
    let content = fs::read(&original).with_context(|| format!("read {}", original.display()))?;
    let copy_dir = bin_dir.join(hex::encode(&digest(&SHA256, &content).as_ref()[..8]));
    let program = copy_dir.join(NAME);

    let label = if selinux::is_active() {
        Some(selinux::label_of(&original)?)
    } else {
        None
    };

    // A copy that was made before the SELinux policy was loaded has the wrong label.
    let is_installed = program.exists()
        && is_read_only(&copy_dir)
        && (label.is_none() || selinux::label_of(&program).ok() == label);
    for old in disk::list(bin_dir)? {
        if !(is_installed && old == copy_dir) {
            uninstall(&old.join(NAME))?;
        }
    }

    if !is_installed {
        write_read_only_copy(&copy_dir, &content, label.as_deref())
            .with_context(|| format!("install {}", program.display()))?;
    }
    Ok(program)
}

/// Removes a copy that [`install`] has made. It stays alive for as long as a supervisor runs it.
pub fn uninstall(program: &Path) -> Result<()> {
    let copy_dir = program.parent().unwrap_or(program);
    while unmount(copy_dir, UnmountFlags::DETACH).is_ok() {}
    fs::remove_dir(copy_dir).with_context(|| format!("remove {}", copy_dir.display()))
}

fn is_read_only(dir: &Path) -> bool {
    statvfs(dir).is_ok_and(|filesystem| filesystem.f_flag.contains(StatVfsMountFlags::RDONLY))
}

/// Mounts a tmpfs on `copy_dir`, writes the program to it, and makes it read-only.
fn write_read_only_copy(copy_dir: &Path, content: &[u8], label: Option<&str>) -> Result<()> {
    // The mount is not `nosuid`, since SELinux would then refuse to change the supervisor's domain.
    let flags = MountFlags::NODEV;
    let program = copy_dir.join(NAME);
    fs::create_dir_all(copy_dir)?;
    // Each forked helper maps the program's pages again, which is far cheaper if they are huge. A
    // kernel without huge pages refuses the option.
    if mount(
        "nacelle",
        copy_dir,
        "tmpfs",
        flags,
        c"mode=700,huge=within_size",
    )
    .is_err()
    {
        mount("nacelle", copy_dir, "tmpfs", flags, c"mode=700")?;
    }
    fs::File::options()
        .write(true)
        .create_new(true)
        .mode(0o500)
        .open(&program)?
        .write_all(content)?;
    // The label decides whether systemd may run the copy, and in which domain.
    if let Some(label) = label {
        selinux::set_label(&program, label)?;
    }
    Ok(mount_remount(copy_dir, flags | MountFlags::RDONLY, "")?)
}
