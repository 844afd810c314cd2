//! The engine runs confined processes and reports their bytes and exits.
//!
//! Its interface is commands in and events out, all plain data. No descriptor crosses it and no command waits for an
//! answer, so an engine can as well be at the far end of a serial port.

mod confine;
mod local;

use std::os::fd::AsFd;

use anyhow::Result;
pub use local::Local;

use crate::protocol::{App, Exec, Failure, TerminalSize};

/// An app's process, a command run in an app, or a connection to a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Task(u64);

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
        oom_killed: bool,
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
    fn close_input(&mut self, task: Task);
    fn resize(&mut self, task: Task, size: TerminalSize);
    /// While held, output stays in the task's pipes, which in time blocks the task.
    fn hold_output(&mut self, task: Task, held: bool);

    /// Never blocks. Call it after every command, until it returns `None`.
    fn next_event(&mut self, buffer: &mut [u8]) -> Result<Option<Event>>;
}
