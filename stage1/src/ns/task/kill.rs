//! Signals and kills a task.

use std::collections::BTreeSet;
use std::time::Instant;

use anyhow::Result;
use linux::cgroup::Cgroup;
use linux::sys::process;
use nix::unistd::Pid;
use protocol::Failure;
use protocol::error::{Code, ContextWithCode};

use super::retry::KILL_TIMEOUT;
use super::{Phase, Role, TaskState};
use crate::ns::Context;

impl TaskState {
    /// Sends `signal` to the task's process. SIGKILL, or any signal to a task that is not running,
    /// kills the task.
    pub fn signal(&mut self, signal: i32, context: &mut Context) -> Result<()> {
        match self.phase {
            Phase::Running(pid) if signal != libc::SIGKILL => {
                process::signal(pid, signal)
                    .context_with_code(Code::InvalidArgument, || format!("send signal {signal}"))?;
            }
            _ => self.kill(context),
        }
        Ok(())
    }

    /// Ends the task, in whatever way its phase and role need.
    pub fn kill(&mut self, context: &mut Context) {
        // A command that is killed no longer waits for its output to end.
        if let Role::Command { awaits_output, .. } = &mut self.role
            && *awaits_output
        {
            *awaits_output = false;
            if matches!(self.phase, Phase::Ending(_)) {
                self.streams.cut_off();
            }
        }

        let has_reaper = matches!(
            self.role,
            Role::Command {
                tracked_in: Some(_),
                ..
            }
        );
        match &mut self.phase {
            // Abandoning the launch would kill the reaper, and leave the command running.
            Phase::Launching(launch) if has_reaper => launch.kill_pending = true,
            Phase::Launching(launch) => {
                launch.abandon(context);
                let failure = launch.failure_in_step(Code::Unknown, "it was stopped meanwhile");
                self.fail(failure, context);
            }
            Phase::Dialing(dialing) => {
                dialing.abandon(&context.poller);
                let failure = Failure::new(Code::Unknown, "the connection was given up");
                self.fail(failure, context);
            }
            Phase::Connected => self.streams.close(context),
            &mut Phase::Running(pid) => self.kill_running(pid, context),
            Phase::KillingDescendants { .. }
            | Phase::Ending(_)
            | Phase::DrainingOutput
            | Phase::Over => {}
        }
    }

    /// Returns the command's reaper and the app's cgroup, if the next sweep is to kill what the
    /// command has started.
    pub fn reaper_to_sweep(&self) -> Option<(Pid, &Cgroup)> {
        if let Phase::KillingDescendants { reaper, .. } = self.phase
            && let Role::Command {
                tracked_in: Some(cgroup),
                ..
            } = &self.role
        {
            return Some((reaper, cgroup));
        }
        None
    }

    /// Lets the command's reaper exit, unless the sweep has still found descendants of it.
    pub fn after_sweep(&mut self, with_descendants: &BTreeSet<Pid>) {
        if let Phase::KillingDescendants { reaper, deadline } = self.phase
            && (!with_descendants.contains(&reaper) || deadline <= Instant::now())
        {
            let _ = process::signal(reaper, libc::SIGCONT);
            self.phase = Phase::Running(reaper);
        }
    }

    fn kill_running(&mut self, pid: Pid, context: &mut Context) {
        match &mut self.role {
            Role::App {
                cgroup,
                oom_kills_before_ours,
                ..
            } => {
                if oom_kills_before_ours.is_none() {
                    *oom_kills_before_ours = Some(cgroup.oom_kills().unwrap_or(0));
                }
                context.children.kill(pid);
            }
            Role::Command {
                tracked_in: Some(_),
                ..
            } => {
                // The process is the command's reaper.
                let _ = process::signal(pid, libc::SIGSTOP);
                self.phase = Phase::KillingDescendants {
                    reaper: pid,
                    deadline: Instant::now() + KILL_TIMEOUT,
                };
            }
            Role::Command {
                spares_children: true,
                ..
            } => {
                context.children.kill(pid);
                // A child that goes on writing gets SIGPIPE.
                self.streams.close(context);
            }
            _ => {
                // The process leads a session, and so also a process group.
                let _ = nix::sys::signal::killpg(pid, nix::sys::signal::SIGKILL);
                context.children.kill(pid);
            }
        }
    }
}
