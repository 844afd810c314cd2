//! System calls that no crate wraps safely. This is the only home of `unsafe`; it hands out owned types.

pub mod bpf;
pub mod file;
pub mod mount;
pub mod namespace;
pub mod net;
pub mod notify;
pub mod process;
pub mod seccomp;

fn check(result: impl Into<libc::c_long>) -> std::io::Result<libc::c_long> {
    let result = result.into();
    if result < 0 {
        Err(std::io::Error::last_os_error())
    } else {
        Ok(result)
    }
}
