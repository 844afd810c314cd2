//! A step of a pod's set-up that the supervisor could not take back, such as entering a user namespace. A child takes
//! it, and is waited for: there is no app yet, and nothing in it can hang.

use std::os::fd::OwnedFd;

use anyhow::{Context, Result, ensure};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::Pid;

use super::report::{self, Report, Reporter};
use crate::sys::process::{self, Spawn};

/// What the child has reported.
#[derive(Default)]
pub struct Findings {
    pub pid: Option<Pid>,
    pub namespaces: Vec<OwnedFd>,
}

/// Returns once the child has exited, and any child of its own has let go of the reporter.
pub fn run(step: impl FnOnce(&Reporter) -> Result<()>) -> Result<Findings> {
    let (reporter, reports) = report::channel()?;
    let child = process::spawn(Spawn::default(), |_| {
        step(&reporter).unwrap_or_else(|error| reporter.failure(&error));
        0
    });
    let status = waitpid(child.context("fork a helper")?, None)?;
    ensure!(matches!(status, WaitStatus::Exited(_, 0)), "a helper was killed, perhaps for lack of memory");
    drop(reporter);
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
