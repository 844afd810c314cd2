//! The engine runs confined processes and reports their bytes and exits.
//!
//! Its interface is commands in and events out, all plain data. No descriptor crosses it and no command waits for an
//! answer, so an engine can as well be at the far end of a serial port.

pub(crate) mod alarm;
pub(crate) mod children;

use std::os::fd::AsFd;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use linux::cgroup::{Cgroup, SUPERVISOR};
use oci_spec::runtime::{LinuxCpuBuilder, LinuxResourcesBuilder};
use protocol::{App, Exec, Failure, Limit, Pod, TerminalSize};

/// The supervisor must outlive its apps when the pod runs out of memory, and keep up with them when it is out of CPU.
const OWN_OOM_SCORE: i32 = -998;
const OWN_CPU_SHARES: u64 = 262_144;
/// Less than kubelet's two minutes, so that it hears which step hung.
pub(crate) const START_TIMEOUT: Duration = Duration::from_secs(100);

/// An app's process, a command run in an app, or a connection to a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Task(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stream {
    Stdout,
    Stderr,
}

/// A task reports either `Failed`, or `Started`, all of its output and then `Exited`.
pub enum Event {
    Failed(Task, Failure),
    Started {
        task: Task,
        pid: i32,
    },
    /// The bytes are at the front of the buffer that was passed to `next_event`.
    Output {
        task: Task,
        stream: Stream,
        length: usize,
    },
    /// All input so far has been written, or dropped because nobody reads it.
    InputTaken(Task),
    Updated(Task, Result<(), Failure>),
    /// By now an app's processes, cgroup and mounts are gone.
    Exited {
        task: Task,
        code: i32,
        /// Whose memory ran out, if that killed it.
        exceeded: Option<Limit>,
        at: i64,
    },
    /// The pod's init has died, and its PID namespace with it.
    PodBroken,
}

/// The descriptor is readable when there may be an event. A command to a task that has ended is ignored.
pub trait Engine: AsFd {
    fn start(&mut self, app: App, pid_target: Option<Task>) -> Result<Task>;
    fn exec(&mut self, app: Task, command: &Exec) -> Result<Task>;
    fn dial(&mut self, port: u16) -> Result<Task>;

    /// Signals an app's first process.
    fn signal(&mut self, app: Task, signal: i32) -> Result<()>;
    /// Ends a task and what it started.
    fn kill(&mut self, task: Task);
    /// Answered by `Updated`.
    fn update(&mut self, app: Task, resources: &str);

    /// Answered by `InputTaken`.
    fn write(&mut self, task: Task, input: &[u8]);
    /// A terminal gets its end-of-file character instead, and stays open.
    fn close_input(&mut self, task: Task);
    fn resize(&mut self, task: Task, size: TerminalSize);
    /// While held, output stays in the task's pipes, which in time blocks the task.
    fn hold_output(&mut self, task: Task, held: bool);

    /// Never blocks. Call it after every command, until it returns `None`.
    fn next_event(&mut self, buffer: &mut [u8]) -> Result<Option<Event>>;
}

/// Makes the engine for a pod, given the pod and its directory. The supervisor calls it once, when the daemon sends the
/// pod. It may move the calling process into the pod's cgroup and namespaces.
pub type EngineFactory = fn(Pod, &Path) -> Result<Box<dyn Engine>>;

/// Takes the supervisor's place in the pod's cgroup, and returns the pod's.
pub fn join_pod_cgroup(pod: &Pod) -> Result<Cgroup> {
    // Asked now, since helpers will have no /proc when they need to know.
    linux::users::is_rootless();
    let cgroup = Cgroup::new(pod.hierarchies.clone().into(), &pod.cgroup);
    cgroup.delegate_from(SUPERVISOR)?;
    linux::oom::set_score(OWN_OOM_SCORE)?;
    let cpu = LinuxCpuBuilder::default().shares(OWN_CPU_SHARES).build()?;
    // Without the cpu controller, there is no weight to lose by.
    let _ = cgroup
        .child(SUPERVISOR)
        .limit(&LinuxResourcesBuilder::default().cpu(cpu).build()?);
    Ok(cgroup)
}
