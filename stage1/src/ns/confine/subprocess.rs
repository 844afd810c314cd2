//! Runs one step in a child process. This suits a step that cannot be undone, such as entering a
//! user namespace. The caller waits for the child, so nothing in the step may hang.

use std::os::fd::OwnedFd;

use anyhow::{Context, Result, ensure};
use linux::sys::process::{self, Spawn};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::Pid;

use super::report::{self, Report, Reporter};

/// What the child has reported.
#[derive(Default)]
pub struct SubprocessOutput {
    /// The PID of a process that the child has created.
    pub pid: Option<Pid>,
    pub namespaces: Vec<OwnedFd>,
}

/// Runs `step` in a child. Waits until the child has exited, and any child of its own has closed
/// the reporter.
pub fn run(step: impl FnOnce(&Reporter) -> Result<()>) -> Result<SubprocessOutput> {
    let (reporter, reports) = report::channel()?;
    let child = process::spawn(Spawn::default(), |_| {
        if let Err(error) = step(&reporter) {
            reporter.failure(&error);
        }
        0
    });
    drop(reporter);
    ensure!(
        matches!(
            waitpid(child.context("fork a helper")?, None)?,
            WaitStatus::Exited(_, 0)
        ),
        "a helper was killed, perhaps for lack of memory"
    );

    let mut output = SubprocessOutput::default();
    loop {
        match reports.wait()? {
            Some(Report::Pid(pid)) => output.pid = Some(pid),
            Some(Report::Namespace(namespace)) => output.namespaces.push(namespace),
            Some(Report::Failure(failure)) => return Err(failure.into()),
            Some(Report::End) | None => return Ok(output),
            Some(_) => {}
        }
    }
}
