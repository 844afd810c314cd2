//! Sets a pod's sysctls, from within its namespaces.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use linux::mounts::Options;
use linux::paths;
use linux::users::{UserNamespace, is_rootless};
use protocol::Sysctl;
use protocol::error::{Code, ContextWithCode};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};

use super::subprocess;

/// Sets each of `sysctls`. With root, this goes through a private procfs, which no mount can cover
/// and which is writable even where the host's is not.
pub fn set_all(sysctls: &[Sysctl], users: Option<&UserNamespace>) -> Result<()> {
    if sysctls.is_empty() {
        return Ok(());
    }

    let proc = if is_rootless() {
        paths::open_dir("/proc")
    } else {
        Options::parse([]).create("proc")
    };
    let sys = paths::open_subdir(proc.context("mount a private /proc")?, "sys")
        .context("open /proc/sys")?;

    for sysctl in sysctls {
        match users {
            Some(users) => set_in_user_namespace(&sys, sysctl, users)?,
            None => set(&sys, sysctl)?,
        }
    }
    Ok(())
}

/// Sets a sysctl from inside the user namespace, where `user.*` and any IDs in a value are the
/// pod's.
fn set_in_user_namespace(sys: &OwnedFd, sysctl: &Sysctl, users: &UserNamespace) -> Result<()> {
    let outcome = subprocess::run(|_| {
        users.enter()?;
        users.become_root()?;
        set(sys, sysctl)
    });

    // Some kernel versions let only the host's root set the sysctls of UTS and IPC namespaces.
    let may_need_host = sysctl.path.starts_with("kernel/") || sysctl.path.starts_with("fs/");
    match outcome {
        Ok(_) => Ok(()),
        Err(_) if may_need_host => set(sys, sysctl),
        Err(error) => Err(error),
    }
}

fn set(sys: &OwnedFd, Sysctl { path, value }: &Sysctl) -> Result<()> {
    write_beneath(sys, path, value).context_with_code(Code::InvalidArgument, || {
        format!("set the sysctl {} to {value:?}", path.replace('/', "."))
    })
}

fn write_beneath(sys: &OwnedFd, path: &str, value: &str) -> io::Result<()> {
    let flags = OFlags::WRONLY | OFlags::CLOEXEC;
    let confined = ResolveFlags::BENEATH | ResolveFlags::NO_XDEV | ResolveFlags::NO_SYMLINKS;
    let file = openat2(sys, path, flags, Mode::empty(), confined)?;
    File::from(file).write_all(value.as_bytes())
}
