//! Takes one task through its phases: launching or dialing, running, and ending.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use anyhow::Result;
use linux::cgroup::Cgroup;
use linux::sys::process;
use nix::unistd::Pid;
use protocol::error::{Code, ContextWithCode, warn};
use protocol::{App, Failure, Limit};

use super::dial::Dialing;
use super::launch::{Launch, Launched};
use super::streams::Streams;
use super::{Context, Slot, descendants};
use crate::engine::{Event, Stream, Task};
use crate::ns::confine;

/// The exit code of a process that SIGKILL has ended.
const KILLED: i32 = 128 + libc::SIGKILL;
/// How long to wait after an exit for the pipes to close. A process in the background may keep them
/// open for ever.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(200);
/// How long killed processes may take to go. One that is stuck in the kernel must not hold back the
/// exit for ever.
const KILL_TIMEOUT: Duration = Duration::from_secs(10);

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
    KillingDescendants(Pid, Retry),
    /// The task has exited or failed, but that is not reported yet.
    Ending(Ending),
    /// The exit has been reported, but a process in the background still holds a pipe. Its output
    /// is read and dropped.
    DrainingOutput,
    Over,
}

/// What is left to do before a task's end is reported.
pub struct Ending {
    /// The `Exited` or `Failed` event to report.
    event: Event,
    /// Present until an app's cgroup is gone and its `poststop` hooks have run.
    cleanup: Option<Retry>,
    /// The helper that runs those hooks, once it has been forked.
    hook_helper: Option<Pid>,
    /// When to cut the output off, if that is still to come.
    drain_deadline: Option<Instant>,
}

/// A schedule for checking something again, ever less often. The kernel does not announce that a v1
/// cgroup is empty, or that a grandchild is dead.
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

    /// Runs `attempt` if it is due. Returns true once it has returned true or an error, or has been
    /// tried for long enough.
    fn poll(&mut self, attempt: impl FnOnce() -> Result<bool>) -> bool {
        let now = Instant::now();
        if now < self.next {
            return false;
        }
        let waited = now - self.since;
        self.next = now + (waited / 2).clamp(Duration::from_millis(1), Duration::from_millis(100));

        match attempt() {
            Ok(is_done) => is_done || waited > KILL_TIMEOUT,
            Err(error) => {
                warn(&error);
                true
            }
        }
    }
}

/// All that the engine knows of one task.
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

    /// Returns whether the engine can forget this task.
    pub fn is_over(&self) -> bool {
        matches!(self.phase, Phase::Over)
    }

    /// Returns when the task must next be advanced, even if nothing happens to it.
    pub fn next_wake(&self) -> Option<Instant> {
        match &self.phase {
            Phase::Launching(launch) => Some(launch.deadline),
            Phase::KillingDescendants(_, retry) => Some(retry.next),
            Phase::Ending(ending) => ending
                .cleanup
                .map(|retry| retry.next)
                .or(ending.drain_deadline),
            _ => None,
        }
    }

    /// Handles one of the task's descriptors, which the poller has found ready.
    pub fn handle_ready(&mut self, slot: Slot, buffer: &mut [u8], context: &mut Context) {
        match (slot, &mut self.phase) {
            (Slot::Stdout, _) => self.streams.read(Stream::Stdout, buffer, context),
            (Slot::Stderr, _) => self.streams.read(Stream::Stderr, buffer, context),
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
            self.exited(code);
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

    fn fail(&mut self, failure: Failure, context: &mut Context) {
        self.streams.close(context);
        self.end(Event::Failed(self.task, failure));
    }

    /// Records that the task's process has exited.
    pub fn exited(&mut self, code: i32) {
        if let Phase::Launching(launch) = &mut self.phase {
            launch.exit = Some(code);
            return;
        }
        let exceeded = self.exceeded_limit(code);
        self.end(Event::Exited {
            task: self.task,
            code,
            exceeded,
            at: protocol::now(),
        });
    }

    /// Returns the memory limit that was exceeded, if the OOM killer caused an exit with `code`.
    fn exceeded_limit(&self, code: i32) -> Option<Limit> {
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
            Some(cgroup.exceeded_limit())
        } else {
            None
        }
    }

    /// Enters the `Ending` phase, which will report `event`.
    fn end(&mut self, event: Event) {
        self.streams.release_terminal();
        let cleanup = match self.role {
            Role::App { .. } => Some(Retry::new()),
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
            hook_helper: None,
            drain_deadline,
        });
    }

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
            Phase::KillingDescendants(..)
            | Phase::Ending(_)
            | Phase::DrainingOutput
            | Phase::Over => {}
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
                self.phase = Phase::KillingDescendants(pid, Retry::new());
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

    /// Takes every step that an event or the passing of time has made possible.
    pub fn advance(&mut self, context: &mut Context) {
        match (&mut self.phase, &self.role) {
            (Phase::Launching(launch), _) if launch.deadline <= Instant::now() => {
                launch.abandon(context);
                let failure = launch.timed_out();
                self.fail(failure, context);
            }
            (
                Phase::KillingDescendants(reaper, retry),
                Role::Command {
                    tracked_in: Some(cgroup),
                    ..
                },
            ) => {
                let reaper = *reaper;
                if retry.poll(|| descendants::kill(cgroup, reaper).map(|found| !found)) {
                    let _ = process::signal(reaper, libc::SIGCONT);
                    self.phase = Phase::Running(reaper);
                }
            }
            (Phase::Connected, _) if self.streams.is_delivered() => self.exited(0),
            (Phase::DrainingOutput, _) if !self.streams.is_held_open() => self.phase = Phase::Over,
            _ => {}
        }
        self.advance_ending(context);
    }

    /// Reports the task's end, once an app is cleaned up and all output is delivered.
    fn advance_ending(&mut self, context: &mut Context) {
        let Phase::Ending(ending) = &mut self.phase else {
            return;
        };

        if let Some(retry) = &mut ending.cleanup
            && let Role::App { app, cgroup, .. } = &self.role
        {
            if !retry.poll(|| clean_up_app(app, cgroup, &mut ending.hook_helper, context)) {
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

/// Makes one attempt to remove an ended app's cgroup, and then starts its `poststop` hooks. Returns
/// whether the cgroup is gone and the hooks have finished.
fn clean_up_app(
    app: &App,
    cgroup: &Cgroup,
    hook_helper: &mut Option<Pid>,
    context: &mut Context,
) -> Result<bool> {
    // An app's mounts go with its last process, and its cgroup can go only after that.
    if !cgroup.remove()? {
        cgroup.kill()?;
        return Ok(false);
    }
    if let Err(error) = linux::resctrl::remove_groups(&app.id) {
        warn(&error);
    }

    if app.has_hooks && hook_helper.is_none() {
        let helper = confine::spawn_poststop_helper(app, &context.namespaces)?;
        *hook_helper = Some(helper);
        context.children.add_helper(helper);
    }
    Ok(hook_helper.is_none_or(|helper| !context.children.is_alive(helper)))
}
