//! What a process would inherit from the supervisor by accident. The helper sets it while it still has the host's
//! `/proc`, which no app can tamper with.

use std::fs;

use anyhow::{Context, Result};
use linux::sys::process;
use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::stat::Mode;
use oci_spec::runtime::{PosixRlimit, PosixRlimitType, Process};
use protocol::error::{Code, ContextWithCode};

pub const UMASK: Mode = Mode::S_IWGRP.union(Mode::S_IWOTH);

pub fn set(process: &Process) -> Result<()> {
    nix::sys::stat::umask(UMASK);
    process::join_new_keyring().context("create a session keyring")?;
    linux::oom::set_score(process.oom_score_adj().unwrap_or(0))?;
    for limit in process.rlimits().iter().flatten() {
        set_rlimit(limit).with_context(|| format!("set {}", limit.typ()))?;
    }
    Ok(())
}

/// Both labels take effect at the next exec, and pass through a fork.
pub fn set_labels(process: &Process) -> Result<()> {
    if let Some(profile) = process.apparmor_profile() {
        let set = fs::write(
            "/proc/thread-self/attr/apparmor/exec",
            format!("exec {profile}"),
        );
        set.context_with_code(Code::FailedPrecondition, || {
            format!("apply the AppArmor profile {profile}")
        })?;
    }
    if let Some(label) = process.selinux_label() {
        let set = fs::write("/proc/thread-self/attr/exec", label);
        set.context_with_code(Code::FailedPrecondition, || {
            format!("apply the SELinux label {label}")
        })?;
    }
    Ok(())
}

/// Without CAP_SYS_RESOURCE a hard limit cannot be raised, and stays.
fn set_rlimit(limit: &PosixRlimit) -> nix::Result<()> {
    let resource = resource(limit.typ());
    match setrlimit(resource, limit.soft(), limit.hard()) {
        Err(Errno::EPERM) => getrlimit(resource)
            .and_then(|(_, hard)| setrlimit(resource, limit.soft().min(hard), hard)),
        set => set,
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
