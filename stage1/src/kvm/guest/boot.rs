//! Turns a bare initramfs into a machine that can run apps.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::time::TimeSpec;
use nix::time::{ClockId, clock_settime};
use rustix::mount::{MountFlags, mount, mount_bind, mount_move};

use super::{SHARE, SHARE_TAG, modules};

/// How long to wait for a device, since the kernel probes them in the background.
const DEVICE_TIMEOUT: Duration = Duration::from_secs(20);

/// Prepares the machine, and returns the serial port to the supervisor.
pub fn bring_up() -> Result<OwnedFd> {
    leave_rootfs().context("leave the initial root")?;
    mount_kernel_filesystems()?;
    link_standard_streams()?;
    setrlimit(Resource::RLIMIT_NOFILE, 1 << 20, 1 << 20)?;
    nix::sys::prctl::set_dumpable(false)?;
    modules::load_for_boot()?;

    fs::create_dir(SHARE)?;
    wait_for_device(mount_share).context("mount the host's share")?;
    wait_for_device(open_port).context("open the port to the supervisor")
}

fn mount_kernel_filesystems() -> Result<()> {
    for (source, dir, options) in [
        ("proc", "/proc", None),
        ("sysfs", "/sys", None),
        ("devtmpfs", "/dev", None),
        // The option keeps an app with a writable cgroup from lifting its own limits.
        ("cgroup2", "/sys/fs/cgroup", Some(c"nsdelegate")),
    ] {
        fs::create_dir_all(dir)?;
        mount(source, dir, source, MountFlags::NOSUID, options)
            .with_context(|| format!("mount {source}"))?;
    }
    Ok(())
}

/// Creates `/dev/fd`, `/dev/stdin` and the like, because privileged apps get this same `/dev`.
fn link_standard_streams() -> Result<()> {
    for (name, target) in [
        ("fd", ""),
        ("stdin", "/0"),
        ("stdout", "/1"),
        ("stderr", "/2"),
    ] {
        std::os::unix::fs::symlink(format!("/proc/self/fd{target}"), format!("/dev/{name}"))?;
    }
    Ok(())
}

fn mount_share() -> Result<()> {
    mount(SHARE_TAG, SHARE, "virtiofs", MountFlags::empty(), None)?;
    Ok(())
}

/// Sets the machine's hostname and clock. `time` is in Unix nanoseconds.
pub fn set_hostname_and_time(hostname: &str, time: i64) -> Result<()> {
    nix::unistd::sethostname(hostname).with_context(|| format!("set the hostname {hostname}"))?;
    let time = TimeSpec::from_duration(Duration::from_nanos(time.unsigned_abs()));
    clock_settime(ClockId::CLOCK_REALTIME, time).context("set the clock")
}

/// Moves into a copy of the root mount. Every app pivots away from its root, and the kernel's own
/// root mount does not allow that.
fn leave_rootfs() -> Result<()> {
    fs::create_dir("/copy")?;
    mount_bind("/", "/copy")?;
    rustix::process::chdir("/copy")?;
    mount_move(".", "/")?;
    Ok(rustix::process::chroot(".")?)
}

/// Opens the machine's only virtio port. It can be open only once, so no app can have it too.
fn open_port() -> Result<OwnedFd> {
    let port = fs::read_dir("/sys/class/virtio-ports")?
        .next()
        .context("there is none")??;
    let path = std::path::Path::new("/dev").join(port.file_name());
    let file = File::options().read(true).write(true).open(path)?;
    Ok(file.into())
}

/// Repeats `attempt` until it succeeds or [`DEVICE_TIMEOUT`] has passed.
pub fn wait_for_device<T>(attempt: impl Fn() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Err(_) if start.elapsed() < DEVICE_TIMEOUT => {
                std::thread::sleep(Duration::from_millis(2))
            }
            outcome => return outcome,
        }
    }
}
