//! Follows a start or an exec from the supervisor's side, from the fork of the helper until the
//! program runs or has failed to.

use std::os::fd::OwnedFd;
use std::time::Instant;

use anyhow::Result;
use linux::poller::Interest;
use nix::unistd::Pid;
use protocol::{Code, Failure};

use super::{Context, Slot};
use crate::engine::{START_TIMEOUT, Task};
use crate::ns::confine::report::{Report, Reports};

/// A start or an exec whose outcome is not known yet.
pub struct Launch {
    task: Task,
    helper: Pid,
    reports: Reports,
    /// When the launch is given up.
    pub deadline: Instant,
    /// The step that was last reported. Errors name it.
    step: String,
    pid: Option<Pid>,
    terminal: Option<OwnedFd>,
    /// The process's exit code, if it exited before the launch was over.
    pub exit: Option<i32>,
    /// Whether the process is to be killed as soon as it runs.
    pub kill_pending: bool,
}

/// A launch that has succeeded. The fields are those that [`Launch`] has gathered.
pub struct Launched {
    pub pid: Pid,
    pub terminal: Option<OwnedFd>,
    pub exit: Option<i32>,
    pub kill_pending: bool,
}

impl Launch {
    /// Starts to watch the reports of a helper that has just been forked. Kills the helper if that
    /// fails.
    pub fn watch(task: Task, helper: Pid, reports: Reports, context: &mut Context) -> Result<Self> {
        context.children.add_helper(helper);
        let token = Slot::Setup.token(task);
        if let Err(error) = context.poller.watch(&reports, token, Interest::EPOLLIN) {
            context.children.kill(helper);
            return Err(error);
        }

        Ok(Self {
            task,
            helper,
            reports,
            deadline: Instant::now() + START_TIMEOUT,
            step: "enter the app".into(),
            pid: None,
            terminal: None,
            exit: None,
            kill_pending: false,
        })
    }

    /// Reads the reports that have arrived. Returns the outcome, or `None` if it is still open.
    pub fn poll(&mut self, context: &mut Context) -> Option<Result<Launched, Failure>> {
        let failure = loop {
            let report = match self.reports.next() {
                Ok(Some(report)) => report,
                Ok(None) => return None,
                Err(cause) => break self.failure_in_step(Code::Unknown, &cause.to_string()),
            };
            match report {
                Report::Step(step) => self.step = step,
                Report::Terminal(master) => self.terminal = Some(master),
                Report::Listener(listener) => context.notifiers.add(listener, &context.poller),
                Report::Namespace(_) | Report::MemoryVolume(_) | Report::Disk(_) => {}
                Report::Pid(pid) => self.claim(pid, context),
                Report::Failure(failure) => break failure,
                Report::End => {
                    if let Some(pid) = self.pid {
                        return Some(Ok(self.succeed(pid, context)));
                    }
                    let reason = "the helper was killed, perhaps for lack of memory";
                    break self.failure_in_step(Code::Unknown, reason);
                }
            }
        };
        self.abandon(context);
        Some(Err(failure))
    }

    fn succeed(&mut self, pid: Pid, context: &Context) -> Launched {
        context.poller.forget(&self.reports);
        Launched {
            pid,
            terminal: self.terminal.take(),
            exit: self.exit,
            kill_pending: self.kill_pending,
        }
    }

    /// Records that the process `pid` belongs to this task.
    fn claim(&mut self, pid: Pid, context: &mut Context) {
        self.pid = Some(pid);
        self.exit = context.children.claim(pid, Some(self.task));
    }

    /// Returns a failure that names the current step, and then `reason`.
    pub fn failure_in_step(&self, code: Code, reason: &str) -> Failure {
        Failure::new(code, format!("{}: {reason}", self.step))
    }

    /// Returns the failure for a launch that has passed its deadline.
    pub fn timed_out(&self) -> Failure {
        self.failure_in_step(
            Code::DeadlineExceeded,
            &format!("no progress in {} seconds", START_TIMEOUT.as_secs()),
        )
    }

    /// Kills the helper, and its process if it has reported one. The task is not told of that
    /// process's exit.
    pub fn abandon(&mut self, context: &mut Context) {
        context.poller.forget(&self.reports);
        context.children.kill(self.helper);

        // The PID may be among the reports that have not been read.
        while let Ok(Some(report)) = self.reports.next() {
            match report {
                Report::Pid(pid) => self.claim(pid, context),
                Report::End => break,
                _ => {}
            }
        }

        if let Some(pid) = self.pid
            && self.exit.is_none()
        {
            context.children.claim(pid, None);
            context.children.kill(pid);
        }
    }
}
