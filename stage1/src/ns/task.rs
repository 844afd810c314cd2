//! The life of one task: launching or dialing, running, ending.

use std::time::{Duration, Instant};

use anyhow::Result;
use linux::cgroup::Cgroup;
use linux::sys::process;
use nix::unistd::Pid;
use protocol::error::{Code, ContextWithCode, warn};
use protocol::{App, Failure};

use super::dial::Dialing;
use super::launch::{Launch, Launched};
use super::streams::Streams;
use super::{Context, Slot, descendants};
use crate::engine::{Event, Stream, Task};
use crate::ns::confine;

const KILLED: i32 = 128 + libc::SIGKILL;
/// How long after an exit we wait for the pipes to close, which a process in the background may never let them.
const DRAIN: Duration = Duration::from_millis(200);
/// How long killed processes may take to go. One that is stuck in the kernel must not hold back the exit for ever.
const PATIENCE: Duration = Duration::from_secs(10);

pub enum Role {
    App {
        app: Box<App>,
        cgroup: Cgroup,
        oom_kills_before_ours: Option<u64>,
    },
    Command {
        /// The app's cgroup, if a kill is to find all that the command has started.
        tracked_in: Option<Cgroup>,
        /// A kill is for the first process alone, and not for its process group.
        spares_children: bool,
        /// The exit is reported only once the output has ended.
        awaits_output: bool,
    },
    Connection,
}

pub enum Phase {
    Launching(Launch),
    Dialing(Dialing),
    Running(Pid),
    Connected,
    /// A command's reaper is stopped, so that it stays the ancestor of all that is being killed.
    Hunting(Pid, Retry),
    Ending(Ending),
    /// Reported as exited, while a process in the background writes on.
    Lingering,
    Over,
}

pub struct Ending {
    event: Event,
    /// Until an app's cgroup is gone, and its last hooks have run.
    clearing: Option<Retry>,
    hooks: Option<Pid>,
    /// Until the output is cut off.
    draining: Option<Instant>,
}

/// Nothing announces that a v1 cgroup is empty, or that a grandchild is dead; we look again, ever less often.
#[derive(Clone, Copy)]
pub struct Retry {
    since: Instant,
    next: Instant,
}

impl Retry {
    fn new() -> Self {
        let now = Instant::now();
        Self {
            since: now,
            next: now,
        }
    }

    /// Runs `attempt` if it is time to. True once it has succeeded, failed for good, or been tried long enough.
    fn until(&mut self, attempt: impl FnOnce() -> Result<bool>) -> bool {
        let now = Instant::now();
        if now < self.next {
            return false;
        }
        let waited = now - self.since;
        self.next = now + (waited / 2).clamp(Duration::from_millis(1), Duration::from_millis(100));
        attempt().inspect_err(warn).unwrap_or(true) || waited > PATIENCE
    }
}

pub struct TaskState {
    task: Task,
    pub role: Role,
    pub phase: Phase,
    pub streams: Streams,
}

impl TaskState {
    pub fn new(task: Task, role: Role, phase: Phase, streams: Streams) -> Self {
        Self {
            task,
            role,
            phase,
            streams,
        }
    }

    pub fn is_over(&self) -> bool {
        matches!(self.phase, Phase::Over)
    }

    pub fn next_wake(&self) -> Option<Instant> {
        match &self.phase {
            Phase::Launching(launch) => Some(launch.deadline),
            Phase::Hunting(_, retry) => Some(retry.next),
            Phase::Ending(ending) => ending.clearing.map(|retry| retry.next).or(ending.draining),
            _ => None,
        }
    }

    pub fn ready(&mut self, slot: Slot, buffer: &mut [u8], context: &mut Context) {
        match (slot, &mut self.phase) {
            (Slot::Stdout, _) => self.streams.read(Stream::Stdout, buffer, context),
            (Slot::Stderr, _) => self.streams.read(Stream::Stderr, buffer, context),
            (Slot::Stdin, _) => self.streams.flush(context),
            (Slot::Setup, Phase::Launching(launch)) => match launch.poll(context) {
                Some(Ok(launched)) => self.launched(launched, context),
                Some(Err(failure)) => self.fail(failure, context),
                None => {}
            },
            (Slot::Setup, Phase::Dialing(dialing)) => {
                let connected = dialing.ready(&context.poller).transpose();
                match connected.map(|socket| self.streams.use_two_way(socket?)) {
                    Some(Ok(())) => self.started(Phase::Connected, 0, context),
                    Some(Err(error)) => self.fail(Failure::from_error(&error), context),
                    None => {}
                }
            }
            (Slot::Setup, _) => {}
        }
    }

    fn launched(
        &mut self,
        Launched {
            pid,
            terminal,
            exit,
            doomed,
        }: Launched,
        context: &mut Context,
    ) {
        if let Some(Err(error)) = terminal.map(|master| self.streams.use_terminal(master)) {
            warn(&error.context("take over a terminal"));
            context.children.kill(pid);
        }
        self.started(Phase::Running(pid), pid.as_raw(), context);
        if let Some(code) = exit {
            self.exited(code);
        } else if doomed {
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

    fn fail(&mut self, failure: Failure, context: &mut Context) {
        self.streams.close(context);
        self.end(Event::Failed(self.task, failure));
    }

    pub fn exited(&mut self, code: i32) {
        if let Phase::Launching(launch) = &mut self.phase {
            launch.exit = Some(code);
            return;
        }
        // A child that was OOM-killed earlier does not make this exit one, nor does it a kill that we sent.
        let exceeded = match &self.role {
            Role::App {
                cgroup,
                oom_kills_before_ours: before,
                ..
            } => (code == KILLED && cgroup.oom_kills().unwrap_or(0) > before.unwrap_or(0))
                .then(|| cgroup.exceeded_limit()),
            _ => None,
        };
        self.end(Event::Exited {
            task: self.task,
            code,
            exceeded,
            at: protocol::now(),
        });
    }

    fn end(&mut self, event: Event) {
        self.streams.release_terminal();
        let clearing = matches!(self.role, Role::App { .. }).then(Retry::new);
        let awaits_output = matches!(
            self.role,
            Role::Command {
                awaits_output: true,
                ..
            }
        );
        let draining = (!awaits_output).then(|| Instant::now() + DRAIN);
        self.phase = Phase::Ending(Ending {
            event,
            clearing,
            hooks: None,
            draining,
        });
    }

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

    pub fn kill(&mut self, context: &mut Context) {
        if let Role::Command { awaits_output, .. } = &mut self.role
            && std::mem::take(awaits_output)
            && matches!(self.phase, Phase::Ending(_))
        {
            self.streams.cut_off();
        }
        match (&mut self.phase, &mut self.role) {
            // Killing the reaper would set the command free.
            (
                Phase::Launching(launch),
                Role::Command {
                    tracked_in: Some(_),
                    ..
                },
            ) => launch.doomed = true,
            (Phase::Launching(launch), _) => {
                launch.abandon(context);
                let failure = launch.cut_short(Code::Unknown, "it was stopped meanwhile");
                self.fail(failure, context);
            }
            (Phase::Dialing(dialing), _) => {
                dialing.abandon(&context.poller);
                self.fail(
                    Failure::new(Code::Unknown, "the connection was given up"),
                    context,
                );
            }
            (Phase::Connected, _) => self.streams.close(context),
            (
                &mut Phase::Running(pid),
                Role::App {
                    cgroup,
                    oom_kills_before_ours,
                    ..
                },
            ) => {
                oom_kills_before_ours.get_or_insert_with(|| cgroup.oom_kills().unwrap_or(0));
                context.children.kill(pid);
            }
            (
                &mut Phase::Running(reaper),
                Role::Command {
                    tracked_in: Some(_),
                    ..
                },
            ) => {
                let _ = process::signal(reaper, libc::SIGSTOP);
                self.phase = Phase::Hunting(reaper, Retry::new());
            }
            (
                &mut Phase::Running(pid),
                Role::Command {
                    spares_children: true,
                    ..
                },
            ) => {
                context.children.kill(pid);
                // A child that writes on gets SIGPIPE.
                self.streams.close(context);
            }
            (&mut Phase::Running(pid), _) => {
                // It leads a session, and so a process group.
                let _ = nix::sys::signal::killpg(pid, nix::sys::signal::SIGKILL);
                context.children.kill(pid);
            }
            (Phase::Hunting(..) | Phase::Ending(_) | Phase::Lingering | Phase::Over, _) => {}
        }
    }

    /// Takes every step that has become possible, by an event or by the clock.
    pub fn advance(&mut self, context: &mut Context) {
        match (&mut self.phase, &self.role) {
            (Phase::Launching(launch), _) if launch.deadline <= Instant::now() => {
                launch.abandon(context);
                let failure = launch.timed_out();
                self.fail(failure, context);
            }
            (
                Phase::Hunting(reaper, retry),
                Role::Command {
                    tracked_in: Some(cgroup),
                    ..
                },
            ) => {
                let reaper = *reaper;
                if retry.until(|| descendants::kill(cgroup, reaper).map(|found| !found)) {
                    let _ = process::signal(reaper, libc::SIGCONT);
                    self.phase = Phase::Running(reaper);
                }
            }
            (Phase::Connected, _) if self.streams.is_delivered() => self.exited(0),
            (Phase::Lingering, _) if !self.streams.is_held_open() => self.phase = Phase::Over,
            _ => {}
        }
        self.settle(context);
    }

    fn settle(&mut self, context: &mut Context) {
        let Phase::Ending(ending) = &mut self.phase else {
            return;
        };
        if let (Some(retry), Role::App { app, cgroup, .. }) = (&mut ending.clearing, &self.role) {
            let clear = || {
                // An app's mounts go with its last process, and its cgroup can go only after that.
                if !cgroup.remove()? {
                    return cgroup.kill().map(|()| false);
                }
                linux::resctrl::remove_groups(&app.id)
                    .unwrap_or_else(|error| protocol::error::warn(&error));
                if app.has_hooks && ending.hooks.is_none() {
                    context.children.add_helper(
                        *ending
                            .hooks
                            .insert(confine::run_last_hooks(app, &context.namespaces)?),
                    );
                }
                Ok(ending
                    .hooks
                    .is_none_or(|helper| !context.children.is_alive(helper)))
            };
            if !retry.until(clear) {
                return;
            }
            ending.clearing = None;
        }
        if ending
            .draining
            .take_if(|deadline| *deadline <= Instant::now())
            .is_some()
        {
            self.streams.cut_off();
        }
        if !self.streams.is_delivered() {
            return;
        }

        let lingers = matches!(self.role, Role::Command { .. }) && self.streams.is_held_open();
        if lingers {
            self.streams.abandon_input(context);
            self.streams.hold(false, &context.poller);
        } else {
            self.streams.close(context);
        }
        let next = if lingers {
            Phase::Lingering
        } else {
            Phase::Over
        };
        if let Phase::Ending(ending) = std::mem::replace(&mut self.phase, next) {
            context.events.push_back(ending.event);
        }
    }
}
