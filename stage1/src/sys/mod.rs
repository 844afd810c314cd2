//! System calls that no crate wraps safely. This is the only home of `unsafe`; it hands out owned types.

pub(crate) mod bpf;
pub mod file;
pub(crate) mod mount;
pub mod namespace;
pub mod net;
pub(crate) mod notify;
pub(crate) mod process;
pub mod seccomp;

fn check(result: impl Into<libc::c_long>) -> std::io::Result<libc::c_long> {
    let result = result.into();
    if result < 0 { Err(std::io::Error::last_os_error()) } else { Ok(result) }
}
