//! Sets the attributes that a process would otherwise inherit from the supervisor. Those that need
//! `/proc` are set while the helper still has the host's, which no app can tamper with.

use std::fs;

use anyhow::{Context, Result};
use linux::sys::process;
use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use oci_spec::runtime::{PosixRlimit, PosixRlimitType, Process};
use protocol::error::{Code, ContextWithCode};
use rustix::fs::Mode;

/// The umask that every app and command starts with, which is 022.
pub const UMASK: Mode = Mode::WGRP.union(Mode::WOTH);

/// Sets the caller's umask, session keyring and OOM score, and makes room for [`set_rlimits`].
pub fn set(process: &Process) -> Result<()> {
    rustix::process::umask(UMASK);
    process::join_new_keyring().context("create a session keyring")?;
    linux::oom::set_score(process.oom_score_adj().unwrap_or(0))?;
    for limit in process.rlimits().iter().flatten() {
        raise_hard_limit(limit).with_context(|| format!("raise {}", limit.typ()))?;
    }
    Ok(())
}

/// Sets the caller's resource limits. This comes after the mounts and the host's hooks, so that
/// low limits do not bind those.
pub fn set_rlimits(process: &Process) -> Result<()> {
    for limit in process.rlimits().iter().flatten() {
        set_rlimit(limit).with_context(|| format!("set {}", limit.typ()))?;
    }
    Ok(())
}

/// Sets the AppArmor profile and the SELinux label. Both take effect at the next exec, and are
/// inherited through a fork.
pub fn set_labels(process: &Process) -> Result<()> {
    if let Some(profile) = process.apparmor_profile() {
        let written = fs::write(
            "/proc/thread-self/attr/apparmor/exec",
            format!("exec {profile}"),
        );
        written.context_with_code(Code::FailedPrecondition, || {
            format!("apply the AppArmor profile {profile}")
        })?;
    }
    if let Some(label) = process.selinux_label() {
        let written = fs::write("/proc/thread-self/attr/exec", label);
        written.context_with_code(Code::FailedPrecondition, || {
            format!("apply the SELinux label {label}")
        })?;
    }
    Ok(())
}

/// Raises a hard limit if the caller may, which it cannot once it is in a user namespace.
fn raise_hard_limit(limit: &PosixRlimit) -> nix::Result<()> {
    let resource = resource(limit.typ());
    let (soft, hard) = getrlimit(resource)?;
    if limit.hard() <= hard {
        return Ok(());
    }
    match setrlimit(resource, soft, limit.hard()) {
        Err(Errno::EPERM) => Ok(()),
        result => result,
    }
}

/// Sets one limit. Without CAP_SYS_RESOURCE a hard limit cannot be raised, so it is kept.
fn set_rlimit(limit: &PosixRlimit) -> nix::Result<()> {
    let resource = resource(limit.typ());
    match setrlimit(resource, limit.soft(), limit.hard()) {
        Err(Errno::EPERM) => {
            let (_, hard) = getrlimit(resource)?;
            setrlimit(resource, limit.soft().min(hard), hard)
        }
        result => result,
    }
}

fn resource(kind: PosixRlimitType) -> Resource {
    match kind {
        PosixRlimitType::RlimitAs => Resource::RLIMIT_AS,
        PosixRlimitType::RlimitCore => Resource::RLIMIT_CORE,
        PosixRlimitType::RlimitCpu => Resource::RLIMIT_CPU,
        PosixRlimitType::RlimitData => Resource::RLIMIT_DATA,
        PosixRlimitType::RlimitFsize => Resource::RLIMIT_FSIZE,
        PosixRlimitType::RlimitLocks => Resource::RLIMIT_LOCKS,
        PosixRlimitType::RlimitMemlock => Resource::RLIMIT_MEMLOCK,
        PosixRlimitType::RlimitMsgqueue => Resource::RLIMIT_MSGQUEUE,
        PosixRlimitType::RlimitNice => Resource::RLIMIT_NICE,
        PosixRlimitType::RlimitNofile => Resource::RLIMIT_NOFILE,
        PosixRlimitType::RlimitNproc => Resource::RLIMIT_NPROC,
        PosixRlimitType::RlimitRss => Resource::RLIMIT_RSS,
        PosixRlimitType::RlimitRtprio => Resource::RLIMIT_RTPRIO,
        PosixRlimitType::RlimitRttime => Resource::RLIMIT_RTTIME,
        PosixRlimitType::RlimitSigpending => Resource::RLIMIT_SIGPENDING,
        PosixRlimitType::RlimitStack => Resource::RLIMIT_STACK,
    }
}
