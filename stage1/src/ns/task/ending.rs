//! Takes a task from its exit or failure to the event that reports it.

use std::time::{Duration, Instant};

use protocol::{Failure, Limit};

use super::cleanup::Cleanup;
use super::{Phase, Role, TaskState};
use crate::engine::Event;
use crate::ns::Context;

/// The exit code of a process that SIGKILL has ended.
const KILLED: i32 = 128 + libc::SIGKILL;
/// How long to wait after an exit for the pipes to close. A process in the background may keep them
/// open for ever.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(200);

/// What is left to do before a task's end is reported.
pub struct Ending {
    /// The `Exited` or `Failed` event to report.
    event: Event,
    /// Present until an app's cgroup is gone and its `poststop` hooks have run.
    cleanup: Option<Cleanup>,
    /// When to cut the output off, if that is still to come.
    drain_deadline: Option<Instant>,
}

impl Ending {
    /// Returns when the next step is due.
    pub fn next_wake(&self) -> Option<Instant> {
        match &self.cleanup {
            Some(cleanup) => Some(cleanup.next_wake()),
            None => self.drain_deadline,
        }
    }
}

impl TaskState {
    pub(super) fn fail(&mut self, failure: Failure, context: &mut Context) {
        self.streams.close(context);
        self.end(Event::Failed(self.task, failure));
    }

    /// Records that the task's process has exited.
    pub fn exited(&mut self, code: i32, context: &Context) {
        if let Phase::Launching(launch) = &mut self.phase {
            launch.exit = Some(code);
            return;
        }
        let exceeded = self.exceeded_limit(code, context);
        let oom_kills = match &self.role {
            Role::App { cgroup, .. } => cgroup.oom_kills().unwrap_or(0),
            _ => 0,
        };
        self.end(Event::Exited {
            task: self.task,
            code,
            exceeded,
            oom_kills,
            at: protocol::now(),
        });
    }

    /// Returns the memory limit that was exceeded, if the OOM killer caused an exit with `code`.
    fn exceeded_limit(&self, code: i32, context: &Context) -> Option<Limit> {
        let Role::App {
            cgroup,
            oom_kills_before_ours,
            ..
        } = &self.role
        else {
            return None;
        };
        // An earlier OOM kill of a child must not count, whether the app then exits by itself or is
        // killed by the supervisor.
        if code == KILLED && cgroup.oom_kills().unwrap_or(0) > oom_kills_before_ours.unwrap_or(0) {
            Some(cgroup.exceeded_limit(&context.pod_cgroup))
        } else {
            None
        }
    }

    /// Enters the `Ending` phase, which will report `event`.
    fn end(&mut self, event: Event) {
        self.streams.release_terminal();
        let cleanup = match self.role {
            Role::App { .. } => Some(Cleanup::new()),
            _ => None,
        };
        let drain_deadline = match self.role {
            Role::Command {
                awaits_output: true,
                ..
            } => None,
            _ => Some(Instant::now() + DRAIN_TIMEOUT),
        };
        self.phase = Phase::Ending(Ending {
            event,
            cleanup,
            drain_deadline,
        });
    }

    /// Reports the task's end, once an app is cleaned up and all output is delivered.
    pub(super) fn advance_ending(&mut self, context: &mut Context) {
        let Phase::Ending(ending) = &mut self.phase else {
            return;
        };

        if let Some(cleanup) = &mut ending.cleanup
            && let Role::App { app, cgroup, .. } = &self.role
        {
            if !cleanup.advance(app, cgroup, context) {
                return;
            }
            ending.cleanup = None;
        }

        if let Some(deadline) = ending.drain_deadline
            && deadline <= Instant::now()
        {
            ending.drain_deadline = None;
            self.streams.cut_off();
        }
        if self.streams.is_delivered() {
            self.report_end(context);
        }
    }

    /// Leaves the `Ending` phase, and queues its event.
    fn report_end(&mut self, context: &mut Context) {
        let is_command = matches!(self.role, Role::Command { .. });
        let next = if is_command && self.streams.is_held_open() {
            self.streams.abandon_input(context);
            self.streams.hold(false, &context.poller);
            Phase::DrainingOutput
        } else {
            self.streams.close(context);
            Phase::Over
        };
        if let Phase::Ending(ending) = std::mem::replace(&mut self.phase, next) {
            context.events.push_back(ending.event);
        }
    }
}
