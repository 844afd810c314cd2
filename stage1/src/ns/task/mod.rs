//! Takes one task through its phases: launching or dialing, running, and ending.

mod cleanup;
mod ending;
mod kill;
mod retry;

use std::os::fd::OwnedFd;
use std::time::Instant;

use linux::cgroup::Cgroup;
use nix::unistd::Pid;
use protocol::error::warn;
use protocol::{App, Failure};

use self::ending::Ending;
use super::dial::Dialing;
use super::launch::{Launch, Launched};
use super::streams::Streams;
use super::{Context, Slot};
use crate::engine::{Event, Stream, Task};

/// What kind of task this is.
pub enum Role {
    App {
        app: Box<App>,
        cgroup: Cgroup,
        /// The cgroup's count of OOM kills when the supervisor first killed the app.
        oom_kills_before_ours: Option<u64>,
    },
    Command {
        /// The app's cgroup, if a kill must find all that the command has started. The task's
        /// process is then a reaper, with the command as its child.
        tracked_in: Option<Cgroup>,
        /// Whether a kill is for the first process alone, and not for its process group.
        spares_children: bool,
        /// Whether the exit is reported only once the output has ended.
        awaits_output: bool,
    },
    /// A connection to a port in the pod.
    Connection,
}

/// How far a task has got.
pub enum Phase {
    Launching(Launch),
    Dialing(Dialing),
    Running(Pid),
    Connected,
    /// A command's descendants are being killed. Its reaper is stopped meanwhile, so that it stays
    /// the ancestor of them all.
    KillingDescendants {
        reaper: Pid,
        deadline: Instant,
    },
    /// The task has exited or failed, but that is not reported yet.
    Ending(Ending),
    /// The exit has been reported, but a process in the background still holds a pipe. Its output
    /// is read and dropped.
    DrainingOutput,
    Over,
}

/// All that the engine knows of one task.
pub struct TaskState {
    task: Task,
    pub role: Role,
    pub phase: Phase,
    pub streams: Streams,
}

impl TaskState {
    /// Returns the state of a task that has just been launched.
    pub fn new(task: Task, role: Role, phase: Phase, streams: Streams) -> Self {
        Self {
            task,
            role,
            phase,
            streams,
        }
    }

    /// Returns whether the engine can forget this task.
    pub fn is_over(&self) -> bool {
        matches!(self.phase, Phase::Over)
    }

    /// Returns when the task must next be advanced, even if nothing happens to it.
    pub fn next_wake(&self) -> Option<Instant> {
        match &self.phase {
            Phase::Launching(launch) => Some(launch.deadline),
            Phase::Ending(ending) => ending.next_wake(),
            _ => None,
        }
    }

    /// Handles one of the task's descriptors, which the poller has found ready.
    pub fn handle_ready(&mut self, slot: Slot, buffer: &mut [u8], context: &mut Context) {
        match (slot, &mut self.phase) {
            (Slot::Stdout, _) => self.read(Stream::Stdout, buffer, context),
            (Slot::Stderr, _) => self.read(Stream::Stderr, buffer, context),
            (Slot::Stdin, _) => self.streams.flush(context),
            (Slot::Setup, Phase::Launching(launch)) => match launch.poll(context) {
                Some(Ok(launched)) => self.launched(launched, context),
                Some(Err(failure)) => self.fail(failure, context),
                None => {}
            },
            (Slot::Setup, Phase::Dialing(dialing)) => match dialing.ready(&context.poller) {
                Ok(Some(socket)) => self.connected(socket, context),
                Ok(None) => {}
                Err(error) => self.fail(Failure::from_error(&error), context),
            },
            (Slot::Setup, _) => {}
        }
    }

    fn read(&mut self, stream: Stream, buffer: &mut [u8], context: &mut Context) {
        let length = match self.role {
            Role::App { .. } => buffer.len(),
            _ => buffer.len().min(context.command_output_limit),
        };
        self.streams.read(stream, &mut buffer[..length], context);
    }

    /// Stops or resumes reading the task's output.
    pub fn hold_output(&mut self, held: bool, context: &Context) {
        // The caller may not have seen the task's end yet. It would never release this hold.
        if !matches!(self.phase, Phase::DrainingOutput) {
            self.streams.hold(held, &context.poller);
        }
    }

    fn connected(&mut self, socket: OwnedFd, context: &mut Context) {
        match self.streams.use_two_way(socket) {
            Ok(()) => self.started(Phase::Connected, 0, context),
            Err(error) => self.fail(Failure::from_error(&error), context),
        }
    }

    fn launched(&mut self, launched: Launched, context: &mut Context) {
        let pid = launched.pid;
        if let Some(master) = launched.terminal
            && let Err(error) = self.streams.use_terminal(master)
        {
            warn(&error.context("take over a terminal"));
            context.children.kill(pid);
        }

        self.started(Phase::Running(pid), pid.as_raw(), context);
        if let Some(code) = launched.exit {
            self.exited(code, context);
        } else if launched.kill_pending {
            self.kill(context);
        }
    }

    fn started(&mut self, phase: Phase, pid: i32, context: &mut Context) {
        self.phase = phase;
        self.streams.hold(false, &context.poller);
        context.events.push_back(Event::Started {
            task: self.task,
            pid,
        });
    }

    /// Takes every step that an event or the passing of time has made possible.
    pub fn advance(&mut self, context: &mut Context) {
        match &mut self.phase {
            Phase::Launching(launch) if launch.deadline <= Instant::now() => {
                launch.abandon(context);
                let failure = launch.timed_out();
                self.fail(failure, context);
            }
            Phase::Connected if self.streams.is_delivered() => self.exited(0, context),
            Phase::DrainingOutput if !self.streams.is_held_open() => self.phase = Phase::Over,
            _ => {}
        }
        self.advance_ending(context);
    }
}
