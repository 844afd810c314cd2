//! The checks of the kernel, systemd and the disk. Each returns what it has found, or the problem.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use cgroups_rs::fs::hierarchies::is_cgroup2_unified_mode;
use linux::selinux;
use nix::sys::statfs::{NFS_SUPER_MAGIC, OVERLAYFS_SUPER_MAGIC, statfs};

use crate::cli::support::units;
use crate::support::{disk, number};

const OLDEST_KERNEL: [u32; 2] = [5, 12];
/// The SELinux types that nacelle's policy gives its programs, on Debian and on Fedora.
const PROGRAM_TYPES: [&str; 2] = ["nacelle_exec_t", "container_runtime_exec_t"];

/// Checks the kernel's version and features.
pub fn check_kernel() -> Result<String> {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    ensure!(
        number::version(&release)[..] >= OLDEST_KERNEL[..],
        "Linux {release} is too old"
    );

    let modules = format!("/lib/modules/{release}/modules.dep");
    let has_overlayfs =
        file_contains("/proc/filesystems", "overlay") || file_contains(&modules, "/overlay.ko");
    ensure!(has_overlayfs, "it has no overlayfs");
    ensure!(
        file_contains("/proc/self/status", "Seccomp_filters"),
        "it has no seccomp filters"
    );

    for kind in ["cgroup", "ipc", "net", "pid", "uts"] {
        let namespace = Path::new("/proc/self/ns").join(kind);
        ensure!(namespace.exists(), "it has no {kind} namespaces");
    }
    Ok(format!("Linux {release}"))
}

fn file_contains(path: &str, word: &str) -> bool {
    std::fs::read_to_string(path).is_ok_and(|text| text.contains(word))
}

/// Checks for cgroup v2, with the controllers that kubelet needs.
pub fn check_cgroups() -> Result<String> {
    let hierarchies = linux::cgroup::mounted_hierarchies()?;
    ensure!(
        is_cgroup2_unified_mode(),
        "they are v1, which works here, but which kubelet 1.35 and later refuses by default"
    );

    let path = format!("{}/cgroup.controllers", hierarchies[0].mount_point);
    let controllers = std::fs::read_to_string(path)?;
    for name in ["cpu", "cpuset", "memory", "pids"] {
        let is_present = controllers.split_whitespace().any(|word| word == name);
        ensure!(is_present, "the {name} controller is missing");
    }
    Ok(format!("v2, with {}", controllers.trim()))
}

/// Checks that systemd can be reached, if it runs.
pub fn check_systemd() -> Result<String> {
    if !Path::new("/run/systemd/system").is_dir() {
        return Ok("it is not running, so the daemon starts supervisors itself".into());
    }
    std::os::unix::net::UnixStream::connect("/run/dbus/system_bus_socket")
        .context("reach the system bus")?;
    Ok("it is running, and each pod is a unit".into())
}

/// Checks that an enforced SELinux policy knows nacelle's programs.
pub fn check_selinux(labels_apps: bool) -> Result<String> {
    if !selinux::is_active() {
        return Ok("it is not active".into());
    }
    let apps = if labels_apps {
        "apps get labels"
    } else {
        "apps get no labels, since the setting selinux is off"
    };
    if !selinux::is_enforcing() {
        return Ok(format!("permissive; {apps}"));
    }

    let daemon = std::env::current_exe().context("find this program")?;
    for program in [daemon.with_file_name("nacelle-stage1"), daemon] {
        let label = selinux::label_of(&program)?;
        ensure!(
            label.split(':').any(|part| PROGRAM_TYPES.contains(&part)),
            "it is enforcing, and {} has the label {label}, which is no runtime's",
            program.display()
        );
    }
    Ok(format!("enforcing; {apps}"))
}

/// Checks the kind of the store's filesystem, and its free space.
pub fn check_store(root: &Path) -> Result<String> {
    let dir = nearest_existing(root);
    let filesystem = statfs(dir).with_context(|| format!("look at {}", dir.display()))?;
    let is_unfit = [OVERLAYFS_SUPER_MAGIC, NFS_SUPER_MAGIC].contains(&filesystem.filesystem_type());
    ensure!(
        !is_unfit,
        "{} is on overlayfs or NFS, which cannot hold writable layers",
        root.display()
    );

    let space = rustix::fs::statvfs(dir)?;
    let free = space.f_bavail * space.f_frsize;
    let has_inodes = space.f_files == 0 || space.f_favail > 1000;
    ensure!(free >= 64 << 20 && has_inodes, "{} is full", root.display());
    Ok(format!(
        "{}, with {} free",
        root.display(),
        units::bytes(free)
    ))
}

/// Checks that the daemon has set no record aside.
pub fn check_records(damaged_dir: &Path) -> Result<String> {
    match disk::list(damaged_dir)?.len() {
        0 => Ok("none is damaged".into()),
        count => bail!(
            "{count} damaged ones have been set aside in {}",
            damaged_dir.display()
        ),
    }
}

/// Checks that a pod could have a user namespace.
pub fn check_user_namespaces(root: &Path) -> Result<String> {
    ensure!(
        rustix::process::geteuid().is_root(),
        "a rootless daemon cannot give pods their own"
    );
    crate::pod::probe_user_namespaces(nearest_existing(root))?;
    Ok("pods can have them".into())
}

/// Returns `path` if it exists, and otherwise the nearest directory above it that does.
fn nearest_existing(path: &Path) -> &Path {
    path.ancestors().find(|dir| dir.exists()).unwrap_or(path)
}
