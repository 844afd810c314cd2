//! The engine that runs processes in a virtual machine.
//!
//! Each app's root is assembled on the host and shared with the guest, whose init confines the
//! processes. Writable layers, logs and exit records therefore stay on the host.

mod console;
mod guest_tasks;
mod initramfs;
mod jail;
mod network;
mod options;
mod programs;
mod share;

use std::collections::{BTreeMap, VecDeque};
use std::fs;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use linux::poller::{Interest, Poller};
use nix::unistd::Pid;
pub use options::{Accelerator, Options};
use protocol::error::{Code, warn};
use protocol::{App, Empty, Exec, Failure, Pod, TerminalSize, bail_with_code};

use self::console::Console;
pub use self::guest_tasks::{GuestTasks, ValidatedEvent};
use self::jail::Jail;
use self::share::Share;
use super::serial::Serial;
use crate::engine::alarm::Alarm;
use crate::engine::children::Children;
use crate::engine::{Engine, Event, START_TIMEOUT, Task};
use crate::kvm::messages::guest_event::Kind as EventKind;
use crate::kvm::messages::guest_request::Kind as RequestKind;
use crate::kvm::messages::{Boot, Counters, GuestEvent, GuestRequest};
use crate::ns::confine::join_network;
use crate::ns::confine::report::{self, Report, Reports};

// The poller's tokens. Any other token is the number of a task that is being assembled.
const SERIAL: u64 = u64::MAX;
const CONSOLE: u64 = u64::MAX - 1;
const CHILDREN: u64 = u64::MAX - 2;
const ALARM: u64 = u64::MAX - 3;

const FILE_SERVER: &str = "the file server";
/// The most bytes that may wait for the guest. Input is sent a piece at a time, so only a guest
/// that lies about having read it can let this much pile up.
const MAX_UNSENT: usize = 32 << 20;

/// One pod's virtual machine. Dropping it kills QEMU and the file server.
pub struct KvmEngine {
    /// QEMU and the file server, each with its name for error messages.
    programs: Vec<(Pid, &'static str)>,
    serial: Serial,
    console: Console,
    share: Share,
    counters_dir: PathBuf,
    assembling: BTreeMap<Task, Assembly>,
    guest_tasks: GuestTasks,
    last_task: u64,
    events: VecDeque<Event>,
    children: Children,
    alarm: Alarm,
    poller: Poller,
}

/// An app whose root a helper is still assembling. The guest does not know of it yet.
struct Assembly {
    app: App,
    pid_target: Option<Task>,
    helper: Pid,
    reports: Reports,
    /// What the helper last said that it was doing.
    step: String,
    deadline: Instant,
}

impl KvmEngine {
    /// Starts the machine, and blocks until the guest is ready. The supervisor has nothing else to
    /// do until then.
    pub fn boot(pod: Pod, pod_dir: &Path, options: &Options) -> Result<Self> {
        if pod.network_namespace.is_empty() || pod.host_ipc || pod.users.is_some() {
            bail_with_code!(
                InvalidArgument,
                "a virtual machine has neither the host's namespaces nor a user namespace"
            );
        }

        let cgroup = crate::engine::join_pod_cgroup(&pod)?.child("machine");
        join_network(&pod.network_namespace)?;
        let network = network::hand_over()?;

        let transcript = options.console_dir.as_ref().map(|dir| {
            dir.join(pod_dir.file_name().unwrap_or_default())
                .with_extension("log")
        });
        let (console, console_end) = Console::open(transcript.as_deref())?;
        let (serial, serial_end) = UnixStream::pair()?;
        let (share, view) = Share::create(pod_dir, options.modules.clone())?;
        let mut machine = Self {
            programs: Vec::new(),
            serial: Serial::new(serial.into(), SERIAL)?,
            console,
            share,
            counters_dir: pod.counters_dir.clone().into(),
            assembling: BTreeMap::new(),
            guest_tasks: GuestTasks::default(),
            last_task: 0,
            events: VecDeque::new(),
            children: Children::new()?,
            alarm: Alarm::new()?,
            poller: Poller::new()?,
        };
        for (fd, token) in [
            (machine.console.as_fd(), CONSOLE),
            (machine.children.as_fd(), CHILDREN),
            (machine.alarm.as_fd(), ALARM),
        ] {
            machine.poller.watch(fd, token, Interest::EPOLLIN)?;
        }

        let environment = programs::VmmEnvironment {
            cgroup: &cgroup,
            pod_dir,
            console: &console_end,
        };
        let (file_server, files) = programs::start_file_server(&environment, options, &view)?;
        machine.programs.push((file_server, FILE_SERVER));
        let jail = Jail::create(options)?;
        let qemu = programs::start_qemu(
            &environment,
            options,
            &jail,
            &pod,
            &network,
            [&files, &serial_end],
        )?;
        machine.programs.push((qemu, "QEMU"));
        drop((files, serial_end, network.taps));

        let boot = Boot {
            pod: Some(pod),
            time: 0,
            interfaces: network.interfaces,
            network: network.messages,
        };
        if let Err(error) = machine.wait_for_guest(boot, options) {
            // Kill QEMU before the jail is dropped, which empties the files that QEMU has mapped.
            drop(machine);
            return Err(error.context("boot the virtual machine"));
        }
        Ok(machine)
    }

    /// Waits for the guest's first message, sends it `boot`, and waits for the outcome.
    fn wait_for_guest(&mut self, boot: Boot, options: &Options) -> Result<()> {
        let deadline = Instant::now() + Duration::from_secs(options.boot_timeout_seconds);
        let mut buffer = vec![0; 4096];
        let mut unsent_boot = Some(boot);
        while let Some(timeout) = deadline.checked_duration_since(Instant::now()) {
            self.serial.flush(&self.poller)?;
            self.poll_once(timeout, &mut buffer)?;
            let Some(event) = self.serial.next::<GuestEvent>()? else {
                continue;
            };

            // The request waits for the guest's first message, so that its time is fresh.
            if let Some(mut boot) = unsent_boot.take() {
                boot.time = protocol::now();
                self.send(Task(0), RequestKind::Boot(boot));
                continue;
            }
            let Some(EventKind::Outcome(failure)) = event.kind else {
                bail_with_code!(Unknown, "the guest's answer makes no sense");
            };
            if failure.message.is_empty() {
                return Ok(());
            }
            return Err(guest_tasks::sanitize_failure(failure).into());
        }

        let hint = if options.accel == Accelerator::Kvm {
            ", as happens where /dev/kvm opens but cannot run a guest"
        } else {
            ""
        };
        bail_with_code!(
            DeadlineExceeded,
            "it is not up after {} seconds{hint}; {}",
            options.boot_timeout_seconds,
            self.console.last_lines()
        )
    }

    /// Handles one descriptor that is ready. An error means that the machine has ended.
    fn poll_once(&mut self, timeout: Duration, scratch: &mut [u8]) -> Result<()> {
        let Some((token, _)) = self.poller.next(Some(timeout))? else {
            return Ok(());
        };
        match token {
            SERIAL => {
                if !self.serial.fill(scratch) {
                    // QEMU is about to exit, and its exit explains more than the closed port does.
                    std::thread::sleep(Duration::from_millis(10));
                    self.reap()?;
                }
            }
            CONSOLE => {
                self.console.read(scratch);
            }
            CHILDREN => self.reap()?,
            ALARM => self.cancel_overdue_assemblies(),
            task => self.handle_helper_report(Task(task)),
        }
        Ok(())
    }

    fn cancel_overdue_assemblies(&mut self) {
        let overdue: Vec<_> = self
            .assembling
            .iter()
            .filter(|(_, assembly)| assembly.deadline <= Instant::now())
            .map(|(task, _)| *task)
            .collect();
        for task in overdue {
            let reason = format!("no progress in {} seconds", START_TIMEOUT.as_secs());
            self.cancel_assembly(task, Code::DeadlineExceeded, &reason);
        }
    }

    /// Reaps the children that have exited. Fails if that means the end of the machine.
    fn reap(&mut self) -> Result<()> {
        while let Some((pid, code)) = self.children.reap() {
            self.children.owner_of_exit(pid, code);
            if let Some(index) = self
                .programs
                .iter()
                .position(|(program, _)| *program == pid)
            {
                let (_, name) = self.programs.remove(index);
                // The file server exits with 0 only after QEMU has hung up. Wait for QEMU's own
                // exit, which says why.
                let cause = match (name, code) {
                    (FILE_SERVER, 0) => continue,
                    (_, 0) => "the guest has panicked or powered off".into(),
                    _ => format!("{name} has ended with {code}"),
                };
                return Err(anyhow!("{cause}; {}", self.console.last_lines()));
            }
        }
        Ok(())
    }

    fn handle_helper_report(&mut self, task: Task) {
        let Some(assembly) = self.assembling.get_mut(&task) else {
            return;
        };
        match assembly.reports.next() {
            Ok(None) => {}
            Ok(Some(Report::Step(step))) => assembly.step = step,
            Ok(Some(Report::Pid(_))) => self.start_in_guest(task),
            Ok(Some(Report::Failure(failure))) => self.fail_assembly(task, failure),
            _ => self.cancel_assembly(
                task,
                Code::Unknown,
                "the helper was killed, perhaps for lack of memory",
            ),
        }
    }

    /// Asks the guest to start an app whose root has been assembled.
    fn start_in_guest(&mut self, task: Task) {
        let Some(Assembly {
            app,
            pid_target,
            reports,
            ..
        }) = self.assembling.remove(&task)
        else {
            return;
        };
        self.poller.forget(&reports);
        self.guest_tasks.add(task, Some(app.id.clone()));
        self.send_with_target(task, pid_target, RequestKind::Start(share::for_guest(app)));
    }

    /// Fails `task` if it is still being assembled, with an error that names the current step.
    fn cancel_assembly(&mut self, task: Task, code: Code, reason: &str) {
        if let Some(assembly) = self.assembling.get(&task) {
            let failure = Failure::new(code, format!("{}: {reason}", assembly.step));
            self.fail_assembly(task, failure);
        }
    }

    /// Kills an assembly's helper, removes what it has shared, and reports `failure`.
    fn fail_assembly(&mut self, task: Task, failure: Failure) {
        let Some(Assembly {
            app,
            helper,
            reports,
            ..
        }) = self.assembling.remove(&task)
        else {
            return;
        };
        self.poller.forget(&reports);
        self.children.kill(helper);
        self.share.remove(&app.id);
        self.events.push_back(Event::Failed(task, failure));
    }

    /// Sends the request for an exec or a dial, and returns its new task.
    fn start_command(&mut self, app: Option<Task>, kind: RequestKind) -> Task {
        let task = self.new_task();
        self.guest_tasks.add(task, None);
        self.send_with_target(task, app, kind);
        task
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

    /// Writes an app's counters where the daemon reads them, as if they were a cgroup on the host.
    fn write_counters(&self, app_id: &str, counters: Counters) -> std::io::Result<()> {
        let dir = self.counters_dir.join(app_id);
        fs::create_dir_all(&dir)?;
        for (name, text) in &counters.files {
            fs::write(dir.join("new"), text)?;
            fs::rename(dir.join("new"), dir.join(name))?;
        }
        Ok(())
    }

    /// Returns the next message that has arrived from the guest, once it has been validated.
    fn next_validated(&mut self, buffer: &mut [u8]) -> Result<Option<ValidatedEvent>> {
        match self.serial.next()? {
            Some(event) => Ok(Some(self.guest_tasks.validate(event, buffer)?)),
            None => Ok(None),
        }
    }

    /// Returns the next event, if there is one. This polls at most once, and does not wait.
    fn take_event(&mut self, buffer: &mut [u8]) -> Result<Option<Event>> {
        let mut has_polled = false;
        loop {
            if let Some(event) = self.events.pop_front() {
                return Ok(Some(event));
            }
            let validated = self
                .next_validated(buffer)
                .context("the guest has broken the protocol")?;
            match validated {
                Some(ValidatedEvent::Event(event, ended_app)) => {
                    if let Some(id) = ended_app {
                        self.share.remove(&id);
                        let _ = fs::remove_dir_all(self.counters_dir.join(id));
                    }
                    return Ok(Some(event));
                }
                Some(ValidatedEvent::Counters(id, counters)) => {
                    // A failure is ignored, since statistics are not worth a log line every few
                    // seconds.
                    let _ = self.write_counters(&id, counters);
                }
                Some(ValidatedEvent::Nothing) => {}
                None if has_polled => return Ok(None),
                None => {
                    has_polled = true;
                    self.poll_once(Duration::ZERO, buffer)?;
                }
            }
        }
    }
}

impl Engine for KvmEngine {
    fn start(&mut self, app: App, pid_target: Option<Task>) -> Result<Task> {
        let task = self.new_task();
        let (reporter, reports) = report::channel()?;
        self.poller.watch(&reports, task.0, Interest::EPOLLIN)?;
        let helper = self.share.add(&app, &reporter)?;
        self.children.add_helper(helper);

        let assembly = Assembly {
            app,
            pid_target,
            helper,
            reports,
            step: "assemble the root filesystem".into(),
            deadline: Instant::now() + START_TIMEOUT,
        };
        self.assembling.insert(task, assembly);
        Ok(task)
    }

    fn exec(&mut self, app: Task, command: &Exec) -> Result<Task> {
        Ok(self.start_command(Some(app), RequestKind::Exec(command.clone())))
    }

    fn dial(&mut self, port: u16) -> Result<Task> {
        Ok(self.start_command(None, RequestKind::Dial(port.into())))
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

    fn write(&mut self, task: Task, input: &[u8]) {
        self.send(task, RequestKind::Input(input.into()));
    }

    fn close_input(&mut self, task: Task) {
        self.send(task, RequestKind::CloseInput(Empty {}));
    }

    fn resize(&mut self, task: Task, size: TerminalSize) {
        self.send(task, RequestKind::Resize(size));
    }

    fn hold_output(&mut self, task: Task, held: bool) {
        self.guest_tasks.hold(task, held);
        self.send(task, RequestKind::HoldOutput(held));
    }

    fn next_event(&mut self, buffer: &mut [u8]) -> Result<Option<Event>> {
        let event = self.take_event(buffer)?;

        self.serial.flush(&self.poller)?;
        ensure!(
            self.serial.backlog() < MAX_UNSENT,
            "the guest has stopped reading"
        );

        let deadlines = self.assembling.values().map(|assembly| assembly.deadline);
        self.alarm.set(deadlines.min())?;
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
