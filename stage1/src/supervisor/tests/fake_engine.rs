//! An engine that runs nothing. It tells the test of each command, and reports the events that the
//! test gives it.

use std::cell::RefCell;
use std::io::{Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::mpsc::{Receiver, Sender, channel};

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, raise};
use protocol::{App, Exec, Pod, TerminalSize};

use super::HANG_TIMEOUT;
use crate::engine::{Engine, Event, Stream, Task};

thread_local! {
    /// The engine that [`create`] returns. A factory is a plain function, so it can capture none.
    static PREPARED: RefCell<Option<FakeEngine>> = const { RefCell::new(None) };
}

/// What a test can have the engine do.
pub enum Action {
    Report(Event),
    /// Reports this text as a task's standard output.
    Print(Task, &'static str),
    /// Sends SIGTERM to the supervisor's thread.
    Terminate,
    /// Fails, as the kvm engine does when its guest dies.
    Fail(&'static str),
}

/// The supervisor's side. It numbers its tasks from 1.
pub struct FakeEngine {
    commands: Sender<String>,
    actions: Receiver<Action>,
    /// This has one byte to read for each action that is waiting.
    readiness: UnixStream,
    last_task: u64,
}

/// The test's side.
pub struct Controls {
    commands: Receiver<String>,
    actions: Sender<Action>,
    readiness: UnixStream,
}

/// Returns a new engine and its controls.
pub fn pair() -> (FakeEngine, Controls) {
    let (command_sender, command_receiver) = channel();
    let (action_sender, action_receiver) = channel();
    let (reader, writer) = UnixStream::pair().unwrap();
    reader.set_nonblocking(true).unwrap();

    let engine = FakeEngine {
        commands: command_sender,
        actions: action_receiver,
        readiness: reader,
        last_task: 0,
    };
    let controls = Controls {
        commands: command_receiver,
        actions: action_sender,
        readiness: writer,
    };
    (engine, controls)
}

/// Makes `engine` the one that [`create`] returns on this thread.
pub fn prepare(engine: FakeEngine) {
    PREPARED.set(Some(engine));
}

/// The factory to give to the supervisor.
pub fn create(_pod: Pod, _pod_dir: &Path) -> Result<Box<dyn Engine>> {
    Ok(Box::new(PREPARED.take().context("no engine is prepared")?))
}

impl Controls {
    pub fn act(&self, action: Action) {
        self.actions.send(action).unwrap();
        (&self.readiness).write_all(&[0]).unwrap();
    }

    /// Waits for the engine's next command, which must be `expected`.
    #[track_caller]
    pub fn expect(&self, expected: &str) {
        assert_eq!(self.commands.recv_timeout(HANG_TIMEOUT).unwrap(), expected);
    }

    /// Checks that the engine has had no further command so far.
    #[track_caller]
    pub fn expect_nothing(&self) {
        assert_eq!(self.commands.try_recv().ok(), None);
    }
}

impl FakeEngine {
    fn record(&self, command: String) {
        // The test may be over already.
        let _ = self.commands.send(command);
    }

    fn new_task(&mut self, command: String) -> Result<Task> {
        self.record(command);
        self.last_task += 1;
        Ok(Task(self.last_task))
    }
}

impl AsFd for FakeEngine {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.readiness.as_fd()
    }
}

impl Engine for FakeEngine {
    fn start(&mut self, app: App, _pid_target: Option<Task>) -> Result<Task> {
        self.new_task(format!("start {}", app.id))
    }

    fn exec(&mut self, app: Task, command: &Exec) -> Result<Task> {
        self.new_task(format!("exec {} {}", app.0, command.args.join(" ")))
    }

    fn dial(&mut self, port: u16) -> Result<Task> {
        self.new_task(format!("dial {port}"))
    }

    fn signal(&mut self, app: Task, signal: i32) -> Result<()> {
        self.record(format!("signal {} {signal}", app.0));
        Ok(())
    }

    fn kill(&mut self, task: Task) {
        self.record(format!("kill {}", task.0));
    }

    fn update(&mut self, app: Task, resources: &str) {
        self.record(format!("update {} {resources}", app.0));
    }

    fn write(&mut self, task: Task, input: &[u8]) {
        self.record(format!("write {} {}", task.0, input.escape_ascii()));
    }

    fn close_input(&mut self, task: Task) {
        self.record(format!("close_input {}", task.0));
    }

    fn resize(&mut self, task: Task, size: TerminalSize) {
        self.record(format!("resize {} {}x{}", task.0, size.columns, size.rows));
    }

    fn hold_output(&mut self, task: Task, held: bool) {
        self.record(format!("hold_output {} {held}", task.0));
    }

    fn next_event(&mut self, buffer: &mut [u8]) -> Result<Option<Event>> {
        match self.readiness.read(&mut [0]) {
            Ok(0) => anyhow::bail!("the test is over"),
            Ok(_) => {}
            Err(_) => return Ok(None),
        }

        match self.actions.recv()? {
            Action::Report(event) => Ok(Some(event)),
            Action::Print(task, text) => {
                buffer[..text.len()].copy_from_slice(text.as_bytes());
                Ok(Some(Event::Output {
                    task,
                    stream: Stream::Stdout,
                    length: text.len(),
                }))
            }
            Action::Terminate => {
                raise(Signal::SIGTERM)?;
                Ok(None)
            }
            Action::Fail(message) => anyhow::bail!(message),
        }
    }
}
