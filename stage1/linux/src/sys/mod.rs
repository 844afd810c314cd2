//! System calls that no crate wraps safely. All `unsafe` code is here, and it returns owned types.

pub mod bpf;
pub mod file;
pub mod memory;
pub mod mount;
pub mod name_service;
pub mod namespace;
pub mod net;
pub mod notify;
pub mod process;
pub mod quota;
pub mod scheduling;
pub mod seccomp;

/// Turns a system call's negative result into the error in `errno`.
fn check(result: impl Into<libc::c_long>) -> std::io::Result<libc::c_long> {
    let result = result.into();
    if result < 0 {
        Err(std::io::Error::last_os_error())
    } else {
        Ok(result)
    }
}
