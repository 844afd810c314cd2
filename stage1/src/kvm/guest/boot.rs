//! From a bare initramfs to a machine that can run apps.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::time::TimeSpec;
use nix::time::{ClockId, clock_settime};
use rustix::mount::{MountFlags, mount, mount_bind, mount_move};

use super::{MODULES, SHARE, SHARE_TAG};

/// Devices are probed in the background.
const PATIENCE: Duration = Duration::from_secs(20);

/// Returns the port to the supervisor.
pub fn bring_up() -> Result<OwnedFd> {
    leave_rootfs().context("leave the initial root")?;
    for (source, dir) in [
        ("proc", "/proc"),
        ("sysfs", "/sys"),
        ("devtmpfs", "/dev"),
        ("cgroup2", "/sys/fs/cgroup"),
    ] {
        fs::create_dir_all(dir)?;
        mount(source, dir, source, MountFlags::NOSUID, None)
            .with_context(|| format!("mount {source}"))?;
    }
    // Privileged apps get this very /dev.
    for (name, target) in [
        ("fd", ""),
        ("stdin", "/0"),
        ("stdout", "/1"),
        ("stderr", "/2"),
    ] {
        std::os::unix::fs::symlink(format!("/proc/self/fd{target}"), format!("/dev/{name}"))?;
    }
    setrlimit(Resource::RLIMIT_NOFILE, 1 << 20, 1 << 20)?;
    nix::sys::prctl::set_dumpable(false)?;
    load_modules()?;
    // The balloon then gives free memory back in runs of 64 KiB, not only of 2 MiB. A kernel may have neither.
    let _ = fs::write(
        "/sys/module/page_reporting/parameters/page_reporting_order",
        "4",
    );
    fs::create_dir(SHARE)?;
    soon(|| {
        Ok(mount(
            SHARE_TAG,
            SHARE,
            "virtiofs",
            MountFlags::empty(),
            None,
        )?)
    })
    .context("mount the host's share")?;
    soon(open_port).context("open the port to the supervisor")
}

pub fn take_on(hostname: &str, time: i64) -> Result<()> {
    nix::unistd::sethostname(hostname).with_context(|| format!("set the hostname {hostname}"))?;
    let time = TimeSpec::from_duration(Duration::from_nanos(time.unsigned_abs()));
    clock_settime(ClockId::CLOCK_REALTIME, time).context("set the clock")
}

/// The kernel's own root mount cannot be pivoted away from, as every app will. A copy on top of it can.
fn leave_rootfs() -> Result<()> {
    fs::create_dir("/copy")?;
    mount_bind("/", "/copy")?;
    rustix::process::chdir("/copy")?;
    mount_move(".", "/")?;
    Ok(rustix::process::chroot(".")?)
}

fn load_modules() -> Result<()> {
    let mut modules: Vec<_> = fs::read_dir(MODULES)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
        .collect();
    modules.sort();
    for path in modules {
        rustix::system::finit_module(File::open(&path)?, c"", 0)
            .with_context(|| format!("load {}", path.display()))?;
        fs::remove_file(path)?;
    }
    Ok(())
}

/// There is only the one. It can be open only once, so no app can have it too.
fn open_port() -> Result<OwnedFd> {
    let port = fs::read_dir("/sys/class/virtio-ports")?
        .next()
        .context("there is none")??;
    Ok(File::options()
        .read(true)
        .write(true)
        .open(std::path::Path::new("/dev").join(port.file_name()))?
        .into())
}

fn soon<T>(attempt: impl Fn() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Err(_) if start.elapsed() < PATIENCE => std::thread::sleep(Duration::from_millis(2)),
            outcome => return outcome,
        }
    }
}
