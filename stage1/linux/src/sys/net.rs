//! Sets up network devices by ioctl.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use super::check;

/// Brings up `lo` in the calling thread's network namespace.
pub fn bring_up_loopback() -> io::Result<()> {
    const IFF_UP: libc::c_short = 1;

    let socket = socket_with(
        AddressFamily::INET,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC,
        None,
    )?;
    configure(socket, libc::SIOCSIFFLAGS, "lo", IFF_UP)
}

/// Creates a tap device, which lasts as long as its descriptor.
pub fn open_tap(name: &str) -> io::Result<OwnedFd> {
    let flags = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR)
        .try_into()
        .map_err(io::Error::other)?;
    let tap = std::fs::File::options()
        .read(true)
        .write(true)
        .open("/dev/net/tun")?;
    configure(&tap, libc::TUNSETIFF, name, flags)?;
    Ok(tap.into())
}

/// Runs the ioctl `command`, which must take an `ifreq` with a name and flags.
fn configure(
    fd: impl AsFd,
    command: libc::Ioctl,
    name: &str,
    flags: libc::c_short,
) -> io::Result<()> {
    // SAFETY: ifreq is integers and a union of integers and pointers; all of them may be zero.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (slot, byte) in request
        .ifr_name
        .iter_mut()
        .zip(name.bytes().take(libc::IFNAMSIZ - 1))
    {
        *slot = libc::c_char::from_ne_bytes([byte]);
    }
    request.ifr_ifru.ifru_flags = flags;
    // SAFETY: both commands read one ifreq and may write it back, and `request` is one.
    check(unsafe { libc::ioctl(fd.as_fd().as_raw_fd(), command, &raw mut request) })?;
    Ok(())
}
