//! The engine that runs processes on this kernel, as children of the calling process.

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
use protocol::{App, Exec, Failure, Pod, TerminalSize, bail_with_code, error_with_code};

use self::confine::{Job, PodNamespaces, report};
use self::dial::Dialing;
use self::launch::Launch;
use self::notifiers::Notifiers;
use self::streams::Streams;
use self::task::{Phase, Role, TaskState};
use crate::engine::alarm::Alarm;
use crate::engine::children::Children;
use crate::engine::{Engine, Event, Task};

/// Tokens below the first task's.
const CHILDREN: u64 = 0;
const TIMER: u64 = 1;
const NOTIFIERS: u64 = 2;

pub struct NsEngine {
    cgroup: Cgroup,
    tasks: BTreeMap<Task, TaskState>,
    last_task: u64,
    alarm: Alarm,
    context: Context,
}

/// What tasks need in order to move on.
struct Context {
    namespaces: PodNamespaces,
    poller: Poller,
    children: Children,
    notifiers: Notifiers,
    events: VecDeque<Event>,
}

/// Which of a task's descriptors an event is for.
#[derive(Clone, Copy)]
enum Slot {
    Stdout,
    Stderr,
    Stdin,
    Setup,
}

impl Slot {
    const ALL: [Self; 4] = [Self::Stdout, Self::Stderr, Self::Stdin, Self::Setup];

    fn token(self, task: Task) -> u64 {
        task.0 << 2 | self as u64
    }

    fn from_token(token: u64) -> (Task, Self) {
        (Task(token >> 2), Self::ALL[(token & 3) as usize])
    }
}

impl NsEngine {
    pub fn new(pod: Pod, pod_dir: &Path) -> Result<Self> {
        let cgroup = crate::engine::join_pod_cgroup(&pod)?;
        let (poller, children) = (Poller::new()?, Children::new()?);
        let alarm = Alarm::new()?;
        poller.watch(&children, CHILDREN, Interest::EPOLLIN)?;
        poller.watch(&alarm, TIMER, Interest::EPOLLIN)?;
        let context = Context {
            namespaces: PodNamespaces::create(&pod, pod_dir)?,
            poller,
            children,
            notifiers: Notifiers::default(),
            events: VecDeque::new(),
        };
        Ok(Self {
            cgroup,
            tasks: BTreeMap::new(),
            last_task: 0,
            alarm,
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

    /// A running app, its cgroup, and its first process by number and by descriptor.
    fn running_app(&self, task: Task) -> Result<(&App, &Cgroup, Pid, OwnedFd)> {
        match self
            .tasks
            .get(&task)
            .map(|state| (&state.role, &state.phase))
        {
            Some((Role::App { app, cgroup, .. }, Phase::Running(pid))) => {
                Ok((app, cgroup, *pid, process::open_pidfd(*pid)?))
            }
            _ => bail_with_code!(FailedPrecondition, "the app is not running"),
        }
    }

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
                self.with_task(task, |state, _| state.exited(code));
            }
        }
    }

    fn wake_due_tasks(&mut self) {
        let now = Instant::now();
        let due = self
            .tasks
            .iter()
            .filter(|(_, state)| state.next_wake().is_some_and(|wake| wake <= now));
        for task in due.map(|(task, _)| *task).collect::<Vec<_>>() {
            self.with_task(task, |_, _| {});
        }
    }
}

impl Engine for NsEngine {
    fn start(&mut self, app: App, pid_target: Option<Task>) -> Result<Task> {
        let task = self.next_task();
        let target = pid_target
            .map(|target| self.running_app(target))
            .transpose()
            .context("join the target's PID namespace")?;
        let cgroup = self.cgroup.child(&app.id);
        let (streams, stdio) = Streams::open(
            task,
            app.stdin,
            app.terminal.then(|| app.attach.unwrap_or_default()),
        )?;
        let (reporter, reports) = report::channel()?;
        let job = Job {
            app: &app,
            cgroup: &cgroup,
            pod: &self.context.namespaces,
            stdio,
            reporter,
        };
        let helper = confine::start(&job, target.as_ref().map(|(.., pidfd)| pidfd.as_fd()))?;
        drop((job, target));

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
        let (app, cgroup, pid, pidfd) = self.running_app(app)?;
        let (streams, stdio) = Streams::open(
            task,
            command.stdin,
            command.terminal.then(|| command.size.unwrap_or_default()),
        )?;
        let (reporter, reports) = report::channel()?;
        let helper = confine::exec(
            &Job {
                app,
                cgroup,
                pod: &self.context.namespaces,
                stdio,
                reporter,
            },
            command,
            pid,
            &pidfd,
        )?;

        let role = Role::Command {
            tracked_in: command.track_descendants.then(|| cgroup.clone()),
            spares_children: command.handle != 0,
            awaits_output: command.await_output,
        };
        let launch = Launch::watch(task, helper, reports, &mut self.context)?;
        Ok(self.add(task, role, Phase::Launching(launch), streams))
    }

    fn dial(&mut self, port: u16) -> Result<Task> {
        let task = self.next_task();
        let dialing = Dialing::begin(task, port, &self.context.poller)?;
        Ok(self.add(
            task,
            Role::Connection,
            Phase::Dialing(dialing),
            Streams::none(task),
        ))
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
        let outcome =
            self.running_app(app).and_then(|(_, cgroup, ..)| {
                cgroup.limit(&serde_json::from_str(resources).map_err(|cause| {
                    error_with_code!(InvalidArgument, "read the limits: {cause}")
                })?)
            });
        self.context.events.push_back(Event::Updated(
            app,
            outcome.map_err(|error| Failure::from_error(&error)),
        ));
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
        self.with_task(task, |state, context| {
            state.streams.hold(held, &context.poller)
        });
    }

    fn next_event(&mut self, buffer: &mut [u8]) -> Result<Option<Event>> {
        // Output is read only into an empty queue, so it is the next event out, while `buffer` still has it.
        let ready = if self.context.events.is_empty() {
            self.context.poller.next(Some(Duration::ZERO))?
        } else {
            None
        };
        let token = ready.map(|(token, _)| token);
        match token {
            None => {}
            Some(CHILDREN) => self.reap(),
            Some(NOTIFIERS) => self
                .context
                .notifiers
                .serve(&self.context.poller, &mut self.context.children),
            Some(TIMER) => self.wake_due_tasks(),
            Some(token) => {
                let (task, slot) = Slot::from_token(token);
                self.with_task(task, |state, context| state.ready(slot, buffer, context));
            }
        }
        self.alarm
            .set(self.tasks.values().filter_map(TaskState::next_wake).min())?;
        Ok(self.context.events.pop_front())
    }
}

impl AsFd for NsEngine {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.context.poller.as_fd()
    }
}
