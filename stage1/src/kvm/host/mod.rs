//! The engine that runs processes in a virtual machine.
//!
//! Each app's root is assembled on the host and shared with the guest, whose init confines the
//! processes. Writable layers, logs and exit records therefore stay on the host.

mod assembly;
mod boot;
mod console;
mod disks;
mod events;
mod file_server;
mod guest_tasks;
mod hardware;
mod initramfs;
mod jail;
mod memory_volumes;
mod monitor;
mod network;
mod options;
mod programs;
mod qemu;
mod resize;
mod share;
mod size;
mod trial;

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use linux::poller::Poller;
use nix::unistd::Pid;
pub use options::{Accelerator, Options};
use protocol::error::{Code, warn};
use protocol::{App, Empty, Exec, PodSize, TerminalSize, bail_with_code};

use self::assembly::Assembly;
use self::console::Console;
use self::disks::Disks;
pub use self::guest_tasks::{GuestTasks, ValidatedEvent};
use self::monitor::Monitor;
use self::resize::Resizes;
use self::share::Share;
pub use self::trial::try_programs;
use super::serial::Serial;
use crate::engine::alarm::Alarm;
use crate::engine::children::Children;
use crate::engine::{Engine, Event, Task};
use crate::kvm::messages::GuestRequest;
use crate::kvm::messages::guest_request::Kind as RequestKind;

// The poller's tokens. Any other token is the number of a task that is being assembled.
const SERIAL: u64 = u64::MAX;
const CONSOLE: u64 = u64::MAX - 1;
const CHILDREN: u64 = u64::MAX - 2;
const ALARM: u64 = u64::MAX - 3;
const MONITOR: u64 = u64::MAX - 4;

const FILE_SERVER: &str = "the file server";
/// The most bytes that may wait for the guest. Input is sent a piece at a time, so only a guest
/// that lies about having read it can let this much pile up.
const MAX_UNSENT: usize = 32 << 20;
/// While more bytes than this wait for the guest, execs and dials are refused. Otherwise their
/// callers could reach `MAX_UNSENT`, which ends the pod.
const MAX_UNSENT_FOR_COMMANDS: usize = 4 << 20;
/// While more bytes than this wait for the guest, only the latest size of each terminal is kept.
const MAX_UNSENT_FOR_RESIZES: usize = 64 << 10;

/// One pod's virtual machine. Dropping it kills QEMU and the file server.
pub struct KvmEngine {
    /// QEMU and the file server, each with its name for error messages.
    programs: Vec<(Pid, &'static str)>,
    serial: Serial,
    console: Console,
    monitor: Monitor,
    resizes: Resizes,
    disks: Disks,
    share: Share,
    counters_dir: PathBuf,
    assembling: BTreeMap<Task, Assembly>,
    guest_tasks: GuestTasks,
    /// The exec or dial whose output was returned last. The guest holds it until it is released.
    awaiting_release: Option<Task>,
    unsent_sizes: BTreeMap<Task, TerminalSize>,
    last_task: u64,
    events: VecDeque<Event>,
    children: Children,
    alarm: Alarm,
    poller: Poller,
}

impl KvmEngine {
    /// Sends the request for an exec or a dial, and returns its new task.
    fn start_command(&mut self, app: Option<Task>, kind: RequestKind) -> Result<Task> {
        if self.serial.backlog() > MAX_UNSENT_FOR_COMMANDS {
            bail_with_code!(
                ResourceExhausted,
                "the guest has not yet read the requests before this one"
            );
        }
        let task = self.new_task();
        self.guest_tasks.add(task, None);
        self.send_with_target(task, app, kind);
        Ok(task)
    }

    /// Sends the terminals' latest sizes, unless the guest is behind.
    fn send_sizes(&mut self) {
        while self.serial.backlog() <= MAX_UNSENT_FOR_RESIZES
            && let Some((task, size)) = self.unsent_sizes.pop_first()
        {
            self.send(task, RequestKind::Resize(size));
        }
    }

    fn new_task(&mut self) -> Task {
        self.last_task += 1;
        Task(self.last_task)
    }

    fn send(&mut self, task: Task, kind: RequestKind) {
        self.send_with_target(task, None, kind);
    }

    /// Queues a request. `target` is the app to run a command in, or whose PID namespace to join.
    fn send_with_target(&mut self, task: Task, target: Option<Task>, kind: RequestKind) {
        let request = GuestRequest {
            task: task.0,
            other_task: target.map_or(0, |target| target.0),
            kind: Some(kind),
        };
        if let Err(error) = self.serial.send(&request) {
            warn(&error);
        }
    }
}

impl Engine for KvmEngine {
    fn start(&mut self, app: App, pid_target: Option<Task>) -> Result<Task> {
        self.begin_assembly(app, pid_target)
    }

    fn exec(&mut self, app: Task, command: &Exec) -> Result<Task> {
        self.start_command(Some(app), RequestKind::Exec(command.clone()))
    }

    fn dial(&mut self, port: u16) -> Result<Task> {
        self.start_command(None, RequestKind::Dial(port.into()))
    }

    fn signal(&mut self, app: Task, signal: i32) -> Result<()> {
        if self.guest_tasks.contains(app) {
            self.send(app, RequestKind::Signal(signal))
        } else {
            self.kill(app)
        }
        Ok(())
    }

    fn kill(&mut self, task: Task) {
        self.cancel_assembly(task, Code::Unknown, "it was stopped meanwhile");
        self.send(task, RequestKind::Kill(Empty {}));
    }

    fn update(&mut self, app: Task, resources: &str) {
        let translated = serde_json::from_str(resources).and_then(|mut resources| {
            share::translate_limits(&mut resources);
            serde_json::to_string(&resources)
        });
        // Limits that cannot be parsed are sent as they are, and the guest reports the error.
        self.send(
            app,
            RequestKind::Update(translated.unwrap_or_else(|_| resources.into())),
        );
    }

    fn resize_pod(&mut self, size: PodSize) -> Result<Task> {
        Ok(self.queue_resize(size))
    }

    fn write(&mut self, task: Task, input: &[u8]) {
        self.send(task, RequestKind::Input(input.into()));
    }

    fn close_input(&mut self, task: Task) {
        self.send(task, RequestKind::CloseInput(Empty {}));
    }

    fn resize(&mut self, task: Task, size: TerminalSize) {
        self.unsent_sizes.insert(task, size);
        self.send_sizes();
    }

    fn hold_output(&mut self, task: Task, held: bool) {
        if self.awaiting_release == Some(task) {
            self.awaiting_release = None;
        }
        self.guest_tasks.hold(task, held);
        self.send(task, RequestKind::HoldOutput(held));
    }

    fn limit_command_output(&mut self, max_length: usize) {
        self.send(Task(0), RequestKind::LimitCommandOutput(max_length as u64));
    }

    fn next_event(&mut self, buffer: &mut [u8]) -> Result<Option<Event>> {
        // The caller has handled the last output without holding its task, so more may come.
        if let Some(task) = self.awaiting_release.take() {
            self.send(task, RequestKind::HoldOutput(false));
        }
        let event = self.take_event(buffer)?;
        if let Some(Event::Output { task, .. }) = event
            && self.guest_tasks.is_unheld_command(task)
        {
            self.awaiting_release = Some(task);
        }

        self.serial.flush(&self.poller)?;
        if !self.unsent_sizes.is_empty() {
            self.send_sizes();
            self.serial.flush(&self.poller)?;
        }
        ensure!(
            self.serial.backlog() < MAX_UNSENT,
            "the guest has stopped reading"
        );

        let deadlines = self.assembling.values().map(|assembly| assembly.deadline);
        self.alarm.set(
            deadlines
                .chain(self.resizes.due())
                .chain(self.disks.due())
                .min(),
        )?;
        Ok(event)
    }
}

impl AsFd for KvmEngine {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}

impl Drop for KvmEngine {
    /// Kills the machine without a shutdown, since all that the guest wrote is on the host already.
    fn drop(&mut self) {
        for (pid, _) in self.programs.iter().rev() {
            let _ = linux::sys::process::signal(*pid, libc::SIGKILL);
        }
    }
}
