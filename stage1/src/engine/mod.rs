//! The engine runs confined processes and reports their bytes and exits.
//!
//! Its interface is commands in and events out, all plain data. No descriptor crosses it and no command waits for an
//! answer, so an engine can as well be at the far end of a serial port.

mod alarm;
mod children;
mod confine;
pub mod guest;
mod local;
mod machine;
mod serial;

use std::os::fd::AsFd;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
pub use machine::{Accelerator, Ledger, Options as MachineOptions, Verdict};
use oci_spec::runtime::{LinuxCpuBuilder, LinuxResourcesBuilder};

use self::local::Local;
use self::machine::Machine;
use crate::cgroup::{Cgroup, SUPERVISOR};
use crate::error::{Blame, Code};

use crate::protocol::{App, Exec, Failure, Limit, Pod, TerminalSize};

/// The supervisor must outlive its apps when the pod runs out of memory, and keep up with them when it is out of CPU.
const OWN_OOM_SCORE: i32 = -998;
const OWN_CPU_SHARES: u64 = 262_144;
/// Less than kubelet's two minutes, so that it hears which step hung.
const START_TIMEOUT: Duration = Duration::from_secs(100);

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

/// The options of a flavour whose stage1 is ours.
#[derive(serde::Deserialize)]
#[serde(tag = "engine", rename_all = "lowercase", deny_unknown_fields)]
enum Choice {
    Ns {},
    Kvm(MachineOptions),
}

fn choose(options: &str) -> Result<Choice> {
    if matches!(options, "" | "{}") {
        return Ok(Choice::Ns {});
    }
    serde_json::from_str(options).blame(Code::FailedPrecondition, || "read the flavour's options".into())
}

/// Why a pod with these options could not start here, as far as can be told beforehand.
pub fn check_options(options: &str) -> Result<()> {
    if let Choice::Kvm(options) = choose(options)? { options.check() } else { Ok(()) }
}

/// Moves the calling process into the pod's cgroup and namespaces.
pub fn create(pod: Pod, pod_dir: &Path) -> Result<Box<dyn Engine>> {
    Ok(match choose(&pod.options)? {
        Choice::Ns {} => Box::new(Local::new(pod, pod_dir)?),
        Choice::Kvm(options) => Box::new(Machine::boot(pod, pod_dir, &options)?),
    })
}

/// Takes the supervisor's place in the pod's cgroup, and returns the pod's.
fn settle_in(pod: &Pod) -> Result<Cgroup> {
    // Asked now, since helpers will have no /proc when they need to know.
    crate::users::is_rootless();
    let cgroup = Cgroup::new(pod.hierarchies.clone().into(), &pod.cgroup);
    cgroup.delegate_from(SUPERVISOR)?;
    confine::set_oom_score(OWN_OOM_SCORE)?;
    let cpu = LinuxCpuBuilder::default().shares(OWN_CPU_SHARES).build()?;
    // Without the cpu controller, there is no weight to lose by.
    let _ = cgroup.child(SUPERVISOR).limit(&LinuxResourcesBuilder::default().cpu(cpu).build()?);
    Ok(cgroup)
}
