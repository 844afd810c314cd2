//! Defines the engine, which runs confined processes and reports their output and exits.
//!
//! Its interface is commands in and events out, all plain data. No descriptor crosses it, and no
//! command waits for an answer, so an engine can also be at the far end of a serial port.

pub(crate) mod alarm;
pub(crate) mod children;
pub(crate) mod quota;

use std::os::fd::AsFd;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use linux::cgroup::{Cgroup, SUPERVISOR};
use oci_spec::runtime::{LinuxCpuBuilder, LinuxResourcesBuilder};
use protocol::{
    App, Exec, Failure, Limit, Pod, PodSize, SharedPaths, Sysctl, TerminalSize, bail_with_code,
};

/// The supervisor must outlive its apps when the pod runs out of memory.
const OWN_OOM_SCORE: i32 = -998;
/// The supervisor must keep up with its apps when the pod is short of CPU.
const OWN_CPU_SHARES: u64 = 262_144;
/// How long a start or an exec may take. It is less than kubelet's two minutes, so that kubelet
/// hears which step hung.
pub(crate) const START_TIMEOUT: Duration = Duration::from_secs(100);

/// Identifies an app's process, a command run in an app, or a connection to a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Task(pub u64);

/// One of a task's two outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stream {
    /// Standard output. A terminal and a connection have only this one.
    Stdout,
    /// Standard error.
    Stderr,
}

/// What an engine reports. A task reports either `Failed` alone, or else `Started`, all of its
/// output, and then `Exited`.
pub enum Event {
    /// The task could not be started.
    Failed(Task, Failure),
    /// The task's program is running, or its connection is made.
    Started {
        /// The task that has started.
        task: Task,
        /// The PID on the host, or zero if the task has no process there.
        pid: i32,
    },
    /// The task has written `length` bytes. They are at the front of the buffer that was passed to
    /// [`Engine::next_event`].
    Output {
        /// The task that has written.
        task: Task,
        /// The output that it has written to.
        stream: Stream,
        /// The number of bytes.
        length: usize,
    },
    /// All input so far has been written, or dropped because nobody reads it.
    InputTaken(Task),
    /// The outcome of [`Engine::update`] or [`Engine::resize_pod`].
    Updated(Task, Result<(), Failure>),
    /// The task has ended. By now an app's processes, cgroup and mounts are gone.
    Exited {
        /// The task that has ended.
        task: Task,
        /// The exit code, or 128 plus the number of the signal that killed the process.
        code: i32,
        /// The memory limit that was exceeded, if that killed the process.
        exceeded: Option<Limit>,
        /// How many of an app's processes the OOM killer has killed.
        oom_kills: u64,
        /// The time of the exit, in Unix nanoseconds.
        at: i64,
    },
    /// The pod's init has died, and its PID namespace with it.
    PodBroken,
}

/// Runs the tasks of one pod. The descriptor is readable when there may be an event. A command to a
/// task that has ended is ignored, except that an update is still answered.
pub trait Engine: AsFd {
    /// Returns the paths on the host of what the pod's apps share. An engine whose apps are not on
    /// the host's kernel has none.
    fn shared_paths(&self) -> Option<SharedPaths> {
        None
    }

    /// Sets sysctls in the pod's namespaces. Only the ns engine is asked to.
    fn set_sysctls(&mut self, _sysctls: &[Sysctl]) -> Result<()> {
        bail_with_code!(
            Unimplemented,
            "the pod's flavour takes its sysctls with the pod"
        )
    }

    /// Begins to start an app. If `pid_target` is given, the app joins that app's PID namespace.
    fn start(&mut self, app: App, pid_target: Option<Task>) -> Result<Task>;

    /// Begins to run a command in a running app.
    fn exec(&mut self, app: Task, command: &Exec) -> Result<Task>;

    /// Begins to connect to a TCP port on the pod's loopback.
    fn dial(&mut self, port: u16) -> Result<Task>;

    /// Signals an app's first process.
    fn signal(&mut self, app: Task, signal: i32) -> Result<()>;

    /// Ends a task and what it started.
    fn kill(&mut self, task: Task);

    /// Changes an app's limits to `resources`, which is OCI's `linux.resources` as JSON. The answer
    /// is [`Event::Updated`].
    fn update(&mut self, app: Task, resources: &str);

    /// Begins to fit the pod's guest to new limits. The answer is [`Event::Updated`], for the task
    /// that this returns.
    fn resize_pod(&mut self, _size: PodSize) -> Result<Task> {
        // kubelet would take `Unimplemented` as leave to go on with the resize.
        bail_with_code!(
            FailedPrecondition,
            "the pod's flavour cannot resize a guest"
        )
    }

    /// Sends input to a task. The answer is [`Event::InputTaken`].
    fn write(&mut self, task: Task, input: &[u8]);

    /// Ends a task's input. A terminal gets its end-of-file character instead, and stays open.
    fn close_input(&mut self, task: Task);

    /// Resizes a task's terminal, if it has one.
    fn resize(&mut self, task: Task, size: TerminalSize);

    /// Stops or resumes reading a task's output. While it is held, output stays in the task's
    /// pipes, which in time blocks the task.
    fn hold_output(&mut self, task: Task, held: bool);

    /// Sets the most bytes that an `Output` event of an exec or a dial may have from now on. The
    /// supervisor keeps one such event for each client that is behind, so it lowers this while
    /// many are. An engine that ignores it costs its pod more memory then.
    fn limit_command_output(&mut self, _max_length: usize) {}

    /// Returns the next event, without blocking. Call it after every command, until it returns
    /// `None`.
    fn next_event(&mut self, buffer: &mut [u8]) -> Result<Option<Event>>;
}

/// Makes the engine for a pod, given the pod and its directory. The supervisor calls it once, when
/// the daemon sends the pod. It may move the calling process into the pod's cgroup and namespaces.
pub type EngineFactory = fn(Pod, &Path) -> Result<Box<dyn Engine>>;

/// Returns the cgroup that the pod's supervisor goes in.
pub(crate) fn supervisor_cgroup(pod: &Pod) -> Cgroup {
    Cgroup::new(pod.hierarchies.clone().into(), &pod.cgroup).child(supervisor_cgroup_name(pod))
}

fn supervisor_cgroup_name(pod: &Pod) -> &str {
    if pod.supervisor_cgroup.is_empty() {
        SUPERVISOR
    } else {
        &pod.supervisor_cgroup
    }
}

/// Moves the caller into the supervisor's cgroup, below the pod's, and gives it priority over the
/// apps. Returns the pod's cgroup.
pub fn join_pod_cgroup(pod: &Pod) -> Result<Cgroup> {
    // This caches the answer now, because helpers will have no /proc when they need it.
    linux::users::is_rootless();

    let cgroup = Cgroup::new(pod.hierarchies.clone().into(), &pod.cgroup);
    cgroup.delegate_from(supervisor_cgroup_name(pod))?;
    linux::oom::set_score(OWN_OOM_SCORE)?;

    let cpu = LinuxCpuBuilder::default().shares(OWN_CPU_SHARES).build()?;
    let resources = LinuxResourcesBuilder::default().cpu(cpu).build()?;
    // This fails without the cpu controller, but then the apps have no weight to compete with.
    let _ = supervisor_cgroup(pod).limit(&resources);
    Ok(cgroup)
}
