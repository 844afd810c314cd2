//! Setting a pod's sysctls, from within its namespaces.

use std::fs::File;
use std::io::Write;
use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use linux::mounts::Options;
use linux::paths;
use linux::users::{UserNamespace, is_rootless};
use protocol::Sysctl;
use protocol::error::{Code, ContextWithCode};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};

use super::errand;

/// Through a procfs of our own, which no mount can cover, and which is writable even where the host's is not.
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
        let Some(users) = users else {
            set(&sys, sysctl)?;
            continue;
        };
        // From inside, where `user.*` is the pod's and IDs in a value are too.
        let inside = errand::run(|_| {
            users
                .enter()
                .and_then(|()| users.become_root())
                .and_then(|()| set(&sys, sysctl))
        });
        // Depending on its version, the kernel wants the host's root for those of the UTS and IPC namespaces.
        let may_need_host = sysctl.path.starts_with("kernel/") || sysctl.path.starts_with("fs/");
        inside.map(drop).or_else(|error| {
            if may_need_host {
                set(&sys, sysctl)
            } else {
                Err(error)
            }
        })?;
    }
    Ok(())
}

fn set(sys: &OwnedFd, Sysctl { path, value }: &Sysctl) -> Result<()> {
    let strictly = ResolveFlags::BENEATH | ResolveFlags::NO_XDEV | ResolveFlags::NO_SYMLINKS;
    let file = openat2(
        sys,
        path,
        OFlags::WRONLY | OFlags::CLOEXEC,
        Mode::empty(),
        strictly,
    );
    let set = file
        .map_err(Into::into)
        .and_then(|file| File::from(file).write_all(value.as_bytes()));
    set.context_with_code(Code::InvalidArgument, || {
        format!("set the sysctl {} to {value:?}", path.replace('/', "."))
    })
}
