//! The engine that runs processes on this kernel, as children of the calling process.

mod buffers;
pub mod confine;
mod descendants;
mod dial;
mod launch;
mod notifiers;
mod streams;
mod task;

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use linux::cgroup::Cgroup;
use linux::poller::{Interest, Poller};
use linux::sys::process;
use nix::unistd::Pid;
use protocol::{
    App, Exec, Failure, Pod, SharedPaths, Sysctl, TerminalSize, bail_with_code, error_with_code,
};

use self::buffers::{BufferSize, MAX_LARGE_BUFFERS};
use self::confine::{Job, PodNamespaces, report};
use self::descendants::Sweeper;
use self::dial::Dialing;
use self::launch::Launch;
use self::notifiers::Notifiers;
use self::streams::Streams;
use self::task::{Phase, Role, TaskState};
use crate::engine::alarm::Alarm;
use crate::engine::children::Children;
use crate::engine::quota::Quota;
use crate::engine::{Engine, Event, Task};

// The poller's tokens for the engine's own descriptors. They are all below the first task's.
const CHILDREN: u64 = 0;
const TIMER: u64 = 1;
const NOTIFIERS: u64 = 2;

/// Runs a pod's apps in namespaces. The calling process must have only one thread.
pub struct NsEngine {
    tasks: BTreeMap<Task, TaskState>,
    last_task: u64,
    alarm: Alarm,
    sweeper: Sweeper,
    large_buffers: Quota,
    context: Context,
}

/// The parts of the engine that all tasks share.
struct Context {
    pod_cgroup: Cgroup,
    namespaces: PodNamespaces,
    poller: Poller,
    children: Children,
    notifiers: Notifiers,
    /// The most bytes that are read at a time from an exec or a dial.
    command_output_limit: usize,
    /// Events that `next_event` has yet to return.
    events: VecDeque<Event>,
}

/// Which of a task's descriptors an event is for.
#[derive(Clone, Copy)]
enum Slot {
    Stdout,
    Stderr,
    Stdin,
    /// The report socket of a launch, or a socket that is still connecting.
    Setup,
}

impl Slot {
    const ALL: [Self; 4] = [Self::Stdout, Self::Stderr, Self::Stdin, Self::Setup];

    /// Returns the poller's token, which has the slot in its two low bits and the task above them.
    fn token(self, task: Task) -> u64 {
        task.0 << 2 | self as u64
    }

    fn from_token(token: u64) -> (Task, Self) {
        (Task(token >> 2), Self::ALL[(token & 3) as usize])
    }
}

/// What an exec or an update needs to know of a running app.
struct RunningApp<'a> {
    app: &'a App,
    cgroup: &'a Cgroup,
    /// The app's first process.
    pid: Pid,
    pidfd: OwnedFd,
}

impl NsEngine {
    /// Creates the pod's namespaces, and moves the calling process into the pod's cgroup.
    pub fn new(pod: Pod, pod_dir: &Path) -> Result<Self> {
        let pod_cgroup = crate::engine::join_pod_cgroup(&pod)?;
        let poller = Poller::new()?;
        let children = Children::new()?;
        let alarm = Alarm::new()?;
        poller.watch(&children, CHILDREN, Interest::EPOLLIN)?;
        poller.watch(&alarm, TIMER, Interest::EPOLLIN)?;

        let context = Context {
            pod_cgroup,
            namespaces: PodNamespaces::create(&pod, pod_dir)?,
            poller,
            children,
            notifiers: Notifiers::default(),
            command_output_limit: usize::MAX,
            events: VecDeque::new(),
        };
        Ok(Self {
            tasks: BTreeMap::new(),
            last_task: 0,
            alarm,
            sweeper: Sweeper::new(),
            large_buffers: Quota::new(MAX_LARGE_BUFFERS),
            context,
        })
    }

    fn next_task(&mut self) -> Task {
        self.last_task += 1;
        Task(self.last_task)
    }

    fn add(&mut self, task: Task, role: Role, phase: Phase, streams: Streams) -> Task {
        self.tasks
            .insert(task, TaskState::new(task, role, phase, streams));
        task
    }

    fn running_app(&self, task: Task) -> Result<RunningApp<'_>> {
        if let Some(state) = self.tasks.get(&task)
            && let Role::App { app, cgroup, .. } = &state.role
            && let Phase::Running(pid) = state.phase
        {
            return Ok(RunningApp {
                app,
                cgroup,
                pid,
                pidfd: process::open_pidfd(pid)?,
            });
        }
        bail_with_code!(FailedPrecondition, "the app is not running")
    }

    /// Applies the limits in `resources`, which is OCI's JSON, to a running app.
    fn apply_limits(&self, app: Task, resources: &str) -> Result<()> {
        let running = self.running_app(app)?;
        let resources = serde_json::from_str(resources)
            .map_err(|cause| error_with_code!(InvalidArgument, "read the limits: {cause}"))?;
        running.cgroup.limit(&resources)?;
        if running.app.delegates_cgroup {
            running.cgroup.delegated().limit(&resources)?;
        }
        Ok(())
    }

    /// Runs `action` on a task if it still exists. Then advances the task, and removes it if it is
    /// over.
    fn with_task(&mut self, task: Task, action: impl FnOnce(&mut TaskState, &mut Context)) {
        let Some(state) = self.tasks.get_mut(&task) else {
            return;
        };
        action(state, &mut self.context);
        state.advance(&mut self.context);
        if state.is_over() {
            self.tasks.remove(&task);
        }
    }

    fn reap(&mut self) {
        while let Some((pid, code)) = self.context.children.reap() {
            if Some(pid) == self.context.namespaces.init_pid() {
                self.context.events.push_back(Event::PodBroken);
            } else if let Some(task) = self.context.children.owner_of_exit(pid, code) {
                self.with_task(task, |state, context| state.exited(code, context));
            }
        }
    }

    /// Returns when to sweep, if any command's descendants are being killed.
    fn next_sweep(&self) -> Option<Instant> {
        self.tasks.values().find_map(TaskState::reaper_to_sweep)?;
        Some(self.sweeper.next_sweep())
    }

    fn sweep_if_due(&mut self) {
        if self.next_sweep().is_none_or(|due| due > Instant::now()) {
            return;
        }
        let tasks = self.tasks.values();
        let reapers: Vec<_> = tasks.filter_map(TaskState::reaper_to_sweep).collect();
        let with_descendants = self.sweeper.sweep(&reapers);
        for state in self.tasks.values_mut() {
            state.after_sweep(&with_descendants);
        }
    }

    fn wake_due_tasks(&mut self) {
        let now = Instant::now();
        let due: Vec<Task> = self
            .tasks
            .iter()
            .filter(|(_, state)| state.next_wake().is_some_and(|wake| wake <= now))
            .map(|(task, _)| *task)
            .collect();
        for task in due {
            // Advancing the task is all that is needed.
            self.with_task(task, |_, _| {});
        }
    }

    /// Handles the descriptor with this token, which the poller has found ready.
    fn handle_ready(&mut self, token: u64, buffer: &mut [u8]) {
        match token {
            CHILDREN => self.reap(),
            NOTIFIERS => {
                let context = &mut self.context;
                context
                    .notifiers
                    .serve(&context.poller, &mut context.children);
            }
            TIMER => {
                self.sweep_if_due();
                self.wake_due_tasks();
            }
            _ => {
                let (task, slot) = Slot::from_token(token);
                self.with_task(task, |state, context| {
                    state.handle_ready(slot, buffer, context)
                });
            }
        }
    }
}

impl Engine for NsEngine {
    fn shared_paths(&self) -> Option<SharedPaths> {
        Some(self.context.namespaces.shared_paths())
    }

    fn set_sysctls(&mut self, sysctls: &[Sysctl]) -> Result<()> {
        self.context.namespaces.set_sysctls(sysctls)
    }

    fn start(&mut self, app: App, pid_target: Option<Task>) -> Result<Task> {
        let task = self.next_task();
        let target_pidfd = match pid_target {
            Some(target) => {
                let running = self
                    .running_app(target)
                    .context("join the target's PID namespace")?;
                Some(running.pidfd)
            }
            None => None,
        };
        let cgroup = if app.cgroup.is_empty() {
            self.context.pod_cgroup.child(&app.id)
        } else {
            self.context.pod_cgroup.at(&app.cgroup)
        };

        let terminal = if app.terminal {
            Some(app.attach.unwrap_or_default())
        } else {
            None
        };
        let (streams, stdio) = Streams::open(task, app.stdin, terminal)?;
        let (reporter, reports) = report::channel()?;
        let job = Job {
            app: &app,
            cgroup: &cgroup,
            pod: &self.context.namespaces,
            stdio,
            reporter,
        };
        let helper = confine::start(&job, target_pidfd.as_ref().map(AsFd::as_fd))?;
        // The helper has its own copies of these descriptors now.
        drop(job);
        drop(target_pidfd);

        let launch = Launch::watch(task, helper, reports, &mut self.context)?;
        let role = Role::App {
            app: Box::new(app),
            cgroup,
            oom_kills_before_ours: None,
        };
        Ok(self.add(task, role, Phase::Launching(launch), streams))
    }

    fn exec(&mut self, app: Task, command: &Exec) -> Result<Task> {
        let task = self.next_task();
        let RunningApp {
            app,
            cgroup,
            pid,
            pidfd,
        } = self.running_app(app)?;

        let terminal = if command.terminal {
            Some(command.size.unwrap_or_default())
        } else {
            None
        };
        let (mut streams, stdio) = Streams::open(task, command.stdin, terminal)?;
        if command.stdin && !command.terminal {
            streams.set_buffer_size(BufferSize::choose(&self.large_buffers))?;
        }
        let (reporter, reports) = report::channel()?;
        let job = Job {
            app,
            cgroup,
            pod: &self.context.namespaces,
            stdio,
            reporter,
        };
        let helper = confine::exec(&job, command, pid, &pidfd)?;
        // The helper has its own copies of the job's descriptors now.
        drop(job);

        let tracked_in = if command.track_descendants {
            Some(cgroup.clone())
        } else {
            None
        };
        let role = Role::Command {
            tracked_in,
            spares_children: command.handle != 0,
            awaits_output: command.await_output,
        };
        let launch = Launch::watch(task, helper, reports, &mut self.context)?;
        Ok(self.add(task, role, Phase::Launching(launch), streams))
    }

    fn dial(&mut self, port: u16) -> Result<Task> {
        let task = self.next_task();
        let buffer_size = BufferSize::choose(&self.large_buffers);
        let dialing = Dialing::begin(task, port, buffer_size.for_socket(), &self.context.poller)?;
        let mut streams = Streams::none(task);
        streams.set_buffer_size(buffer_size)?;
        Ok(self.add(task, Role::Connection, Phase::Dialing(dialing), streams))
    }

    fn signal(&mut self, app: Task, signal: i32) -> Result<()> {
        let mut sent = Ok(());
        self.with_task(app, |state, context| sent = state.signal(signal, context));
        sent
    }

    fn kill(&mut self, task: Task) {
        self.with_task(task, TaskState::kill);
    }

    fn update(&mut self, app: Task, resources: &str) {
        let outcome = self
            .apply_limits(app, resources)
            .map_err(|error| Failure::from_error(&error));
        self.context.events.push_back(Event::Updated(app, outcome));
    }

    fn write(&mut self, task: Task, input: &[u8]) {
        self.with_task(task, |state, context| state.streams.write(input, context));
    }

    fn close_input(&mut self, task: Task) {
        self.with_task(task, |state, context| state.streams.end_input(context));
    }

    fn resize(&mut self, task: Task, size: TerminalSize) {
        self.with_task(task, |state, _| state.streams.resize(size));
    }

    fn hold_output(&mut self, task: Task, held: bool) {
        self.with_task(task, |state, context| state.hold_output(held, context));
    }

    fn limit_command_output(&mut self, max_length: usize) {
        self.context.command_output_limit = max_length;
    }

    fn next_event(&mut self, buffer: &mut [u8]) -> Result<Option<Event>> {
        // Descriptors are handled only while the queue is empty. An `Output` event is then the next
        // one to be returned, while `buffer` still holds its bytes.
        if self.context.events.is_empty()
            && let Some((token, _)) = self.context.poller.next(Some(Duration::ZERO))?
        {
            self.handle_ready(token, buffer);
        }

        let wakes = self.tasks.values().filter_map(TaskState::next_wake);
        self.alarm.set(wakes.chain(self.next_sweep()).min())?;
        Ok(self.context.events.pop_front())
    }
}

impl AsFd for NsEngine {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.context.poller.as_fd()
    }
}
