//! The supervisor's side of a start or an exec, from the fork of the helper until the program runs or cannot.

use std::os::fd::OwnedFd;
use std::time::Instant;

use anyhow::Result;
use linux::poller::Interest;
use nix::unistd::Pid;
use protocol::{Code, Failure};

use super::{Context, Slot};
use crate::engine::{START_TIMEOUT, Task};
use crate::ns::confine::report::{Report, Reports};

pub struct Launch {
    task: Task,
    helper: Pid,
    reports: Reports,
    pub deadline: Instant,
    step: String,
    pid: Option<Pid>,
    terminal: Option<OwnedFd>,
    /// The process's, if it has exited before we heard that it ran.
    pub exit: Option<i32>,
    /// It is to be killed as soon as it runs.
    pub doomed: bool,
}

pub struct Launched {
    pub pid: Pid,
    pub terminal: Option<OwnedFd>,
    pub exit: Option<i32>,
    pub doomed: bool,
}

impl Launch {
    pub fn watch(task: Task, helper: Pid, reports: Reports, context: &mut Context) -> Result<Self> {
        context.children.add_helper(helper);
        context
            .poller
            .watch(&reports, Slot::Setup.token(task), Interest::EPOLLIN)
            .inspect_err(|_| context.children.kill(helper))?;
        let (deadline, step) = (Instant::now() + START_TIMEOUT, "enter the app".into());
        Ok(Self {
            task,
            helper,
            reports,
            deadline,
            step,
            pid: None,
            terminal: None,
            exit: None,
            doomed: false,
        })
    }

    /// Reads what has been reported. `None` while the outcome is open.
    pub fn poll(&mut self, context: &mut Context) -> Option<Result<Launched, Failure>> {
        let failure = loop {
            match self.reports.next().transpose()? {
                Ok(Report::Step(step)) => self.step = step,
                Ok(Report::Terminal(master)) => self.terminal = Some(master),
                Ok(Report::Listener(listener)) => context.notifiers.add(listener, &context.poller),
                Ok(Report::Namespace(_)) => {}
                Ok(Report::Pid(pid)) => self.claim(pid, context),
                Ok(Report::Failure(failure)) => break failure,
                Ok(Report::End) => match self.pid {
                    Some(pid) => {
                        context.poller.forget(&self.reports);
                        return Some(Ok(Launched {
                            pid,
                            terminal: self.terminal.take(),
                            exit: self.exit,
                            doomed: self.doomed,
                        }));
                    }
                    None => {
                        break self.cut_short(
                            Code::Unknown,
                            "the helper was killed, perhaps for lack of memory",
                        );
                    }
                },
                Err(cause) => break self.cut_short(Code::Unknown, &cause.to_string()),
            }
        };
        self.abandon(context);
        Some(Err(failure))
    }

    fn claim(&mut self, pid: Pid, context: &mut Context) {
        self.pid = Some(pid);
        self.exit = context.children.claim(pid, Some(self.task));
    }

    pub fn cut_short(&self, code: Code, why: &str) -> Failure {
        Failure::new(code, format!("{}: {why}", self.step))
    }

    pub fn timed_out(&self) -> Failure {
        self.cut_short(
            Code::DeadlineExceeded,
            &format!("no progress in {} seconds", START_TIMEOUT.as_secs()),
        )
    }

    pub fn abandon(&mut self, context: &mut Context) {
        context.poller.forget(&self.reports);
        context.children.kill(self.helper);
        while let Ok(Some(report)) = self.reports.next() {
            match report {
                Report::Pid(pid) => self.claim(pid, context),
                Report::End => break,
                _ => {}
            }
        }
        if let Some(pid) = self.pid.filter(|_| self.exit.is_none()) {
            context.children.claim(pid, None);
            context.children.kill(pid);
        }
    }
}
