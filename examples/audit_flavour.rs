//! A flavour that reuses nacelle's supervisor and iottymux, and brings only an engine of its own.
//!
//! Its engine wraps the built-in one, and records every command that is run in an app. The record is the file
//! `audit.log` in the pod's directory. An engine for another kind of isolation would implement the same trait.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use anyhow::{Context, Result};
use protocol::{App, Exec, Pod, TerminalSize};
use stage1::engine::{Engine, Event, Task};

fn main() -> Result<()> {
    let pod_dir = std::env::args_os()
        .nth(1)
        .context("the daemon passes the pod's directory")?;
    stage1::run(
        Path::new(&pod_dir),
        create_engine,
        protocol::capability::ALL,
    )
}

fn create_engine(pod: Pod, pod_dir: &Path) -> Result<Box<dyn Engine>> {
    let log = File::create(pod_dir.join("audit.log")).context("create the audit log")?;
    let inner = stage1::builtin::create_engine(pod, pod_dir)?;
    Ok(Box::new(AuditEngine { inner, log }))
}

struct AuditEngine {
    inner: Box<dyn Engine>,
    log: File,
}

impl AsFd for AuditEngine {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inner.as_fd()
    }
}

impl Engine for AuditEngine {
    /// Writes the record first, so that a command that cannot be recorded is not run.
    fn exec(&mut self, app: Task, command: &Exec) -> Result<Task> {
        let record = serde_json::json!({"app": command.app, "args": command.args});
        writeln!(self.log, "{record}").context("write the audit log")?;
        self.inner.exec(app, command)
    }

    fn shared_paths(&self) -> Option<protocol::SharedPaths> {
        self.inner.shared_paths()
    }

    fn start(&mut self, app: App, pid_target: Option<Task>) -> Result<Task> {
        self.inner.start(app, pid_target)
    }

    fn dial(&mut self, port: u16) -> Result<Task> {
        self.inner.dial(port)
    }

    fn signal(&mut self, app: Task, signal: i32) -> Result<()> {
        self.inner.signal(app, signal)
    }

    fn kill(&mut self, task: Task) {
        self.inner.kill(task);
    }

    fn update(&mut self, app: Task, resources: &str) {
        self.inner.update(app, resources);
    }

    fn write(&mut self, task: Task, input: &[u8]) {
        self.inner.write(task, input);
    }

    fn close_input(&mut self, task: Task) {
        self.inner.close_input(task);
    }

    fn resize(&mut self, task: Task, size: TerminalSize) {
        self.inner.resize(task, size);
    }

    fn hold_output(&mut self, task: Task, held: bool) {
        self.inner.hold_output(task, held);
    }

    fn limit_command_output(&mut self, max_length: usize) {
        self.inner.limit_command_output(max_length);
    }

    fn next_event(&mut self, buffer: &mut [u8]) -> Result<Option<Event>> {
        self.inner.next_event(buffer)
    }
}
