//! A step that a child takes for us: one that could not be taken back, such as entering a user namespace, or one that
//! can go on beside our own work. It is waited for, so nothing in it may hang.

use std::os::fd::OwnedFd;

use anyhow::{Context, Result, ensure};
use linux::sys::process::{self, Spawn};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::Pid;

use super::report::{self, Report, Reporter, Reports};

/// What the child has reported.
#[derive(Default)]
pub struct Findings {
    pub pid: Option<Pid>,
    pub namespaces: Vec<OwnedFd>,
}

pub struct Errand {
    child: Pid,
    reports: Reports,
}

pub fn run(step: impl FnOnce(&Reporter) -> Result<()>) -> Result<Findings> {
    finish(begin(step)?)
}

pub fn begin(step: impl FnOnce(&Reporter) -> Result<()>) -> Result<Errand> {
    let (reporter, reports) = report::channel()?;
    let child = process::spawn(Spawn::default(), |_| {
        step(&reporter).unwrap_or_else(|error| reporter.failure(&error));
        0
    });
    Ok(Errand {
        child: child.context("fork a helper")?,
        reports,
    })
}

/// Returns once the child has exited, and any child of its own has let go of the reporter.
pub fn finish(Errand { child, reports }: Errand) -> Result<Findings> {
    ensure!(
        matches!(waitpid(child, None)?, WaitStatus::Exited(_, 0)),
        "a helper was killed, perhaps for lack of memory"
    );
    let mut findings = Findings::default();
    loop {
        match reports.wait()? {
            Some(Report::Pid(pid)) => findings.pid = Some(pid),
            Some(Report::Namespace(namespace)) => findings.namespaces.push(namespace),
            Some(Report::Failure(failure)) => return Err(failure.into()),
            Some(Report::End) | None => return Ok(findings),
            Some(_) => {}
        }
    }
}
