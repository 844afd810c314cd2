//! The engine that runs processes in a virtual machine. Roots are assembled here and shared with the guest, whose init
//! confines the processes. So writable layers, logs and exit records stay on the host.

mod console;
mod initramfs;
mod jail;
mod ledger;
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
use self::jail::Jail;
pub use self::ledger::{Ledger, Verdict};
use self::share::Share;
use super::serial::Serial;
use crate::engine::alarm::Alarm;
use crate::engine::children::Children;
use crate::engine::{Engine, Event, START_TIMEOUT, Task};
use crate::kvm::messages::order::Kind as Ordered;
use crate::kvm::messages::{Boot, Counters, News, Order, news};
use crate::ns::confine::join_network;
use crate::ns::confine::report::{self, Report, Reports};

/// Any other token is the number of a task that is being assembled.
const SERIAL: u64 = u64::MAX;
const CONSOLE: u64 = u64::MAX - 1;
const CHILDREN: u64 = u64::MAX - 2;
const ALARM: u64 = u64::MAX - 3;
const FILE_SERVER: &str = "the file server";
/// Input is sent a piece at a time, so only a guest that lies about having read it can let this much pile up.
const MAX_UNSENT: usize = 32 << 20;

pub struct KvmEngine {
    /// QEMU and the file server, with what to call them.
    programs: Vec<(Pid, &'static str)>,
    serial: Serial,
    console: Console,
    share: Share,
    counters_dir: PathBuf,
    assembling: BTreeMap<Task, Assembly>,
    ledger: Ledger,
    last_task: u64,
    events: VecDeque<Event>,
    children: Children,
    alarm: Alarm,
    poller: Poller,
}

struct Assembly {
    app: App,
    pid_target: Option<Task>,
    helper: Pid,
    reports: Reports,
    step: String,
    deadline: Instant,
}

impl KvmEngine {
    /// Returns once the guest is ready. The supervisor has nothing else to do until then.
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
        let ((console, console_end), (serial, serial_end)) =
            (Console::open(transcript.as_deref())?, UnixStream::pair()?);
        let (share, view) = Share::create(pod_dir, options.modules.clone())?;
        let mut machine = Self {
            programs: Vec::new(),
            serial: Serial::new(serial.into(), SERIAL)?,
            console,
            share,
            counters_dir: pod.counters_dir.clone().into(),
            assembling: BTreeMap::new(),
            ledger: Ledger::default(),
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

        let site = programs::Site {
            cgroup: &cgroup,
            pod_dir,
            console: &console_end,
        };
        let (file_server, files) = programs::start_file_server(&site, options, &view)?;
        machine.programs.push((file_server, FILE_SERVER));
        let jail = Jail::create(options)?;
        let qemu =
            programs::start_qemu(&site, options, &jail, &pod, &network, [&files, &serial_end])?;
        machine.programs.push((qemu, "QEMU"));
        drop((files, serial_end, network.taps));
        let boot = Boot {
            pod: Some(pod),
            time: 0,
            interfaces: network.interfaces,
            network: network.messages,
        };
        machine
            .wait_for_guest(boot, options)
            .context("boot the virtual machine")
            .map(|()| machine)
    }

    fn wait_for_guest(&mut self, boot: Boot, options: &Options) -> Result<()> {
        let (deadline, mut buffer, mut boot) = (
            Instant::now() + Duration::from_secs(options.boot_timeout_seconds),
            vec![0; 4096],
            Some(boot),
        );
        while let Some(patience) = deadline.checked_duration_since(Instant::now()) {
            self.serial.flush(&self.poller)?;
            self.attend(patience, &mut buffer)?;
            // The guest speaks first, so that the time is fresh when it gets it.
            match (
                self.serial.next::<News>()?.map(|news| news.kind),
                boot.take(),
            ) {
                (None, unsent) => boot = unsent,
                (Some(_), Some(boot)) => self.order(
                    Task(0),
                    Ordered::Boot(Boot {
                        time: protocol::now(),
                        ..boot
                    }),
                ),
                (Some(Some(news::Kind::Outcome(failure))), None) if failure.message.is_empty() => {
                    return Ok(());
                }
                (Some(Some(news::Kind::Outcome(failure))), None) => {
                    return Err(ledger::bounded(failure).into());
                }
                (Some(_), None) => bail_with_code!(Unknown, "the guest's answer makes no sense"),
            }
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

    /// Deals with one descriptor that is ready. An error is the end of the machine.
    fn attend(&mut self, patience: Duration, scratch: &mut [u8]) -> Result<()> {
        match self.poller.next(Some(patience))?.map(|(token, _)| token) {
            None => {}
            Some(SERIAL) if self.serial.fill(scratch) => {}
            // QEMU is on its way out, and its exit says more than the closed port.
            Some(SERIAL) => {
                std::thread::sleep(Duration::from_millis(10));
                self.reap()?;
            }
            Some(CONSOLE) => drop(self.console.read(scratch)),
            Some(CHILDREN) => self.reap()?,
            Some(ALARM) => {
                let overdue: Vec<_> = self
                    .assembling
                    .iter()
                    .filter(|(_, it)| it.deadline <= Instant::now())
                    .map(|(task, _)| *task)
                    .collect();
                overdue.into_iter().for_each(|task| {
                    self.abandon(
                        task,
                        Code::DeadlineExceeded,
                        &format!("no progress in {} seconds", START_TIMEOUT.as_secs()),
                    )
                });
            }
            Some(task) => self.hear_helper(Task(task)),
        }
        Ok(())
    }

    fn reap(&mut self) -> Result<()> {
        while let Some((pid, code)) = self.children.reap() {
            self.children.owner_of_exit(pid, code);
            if let Some(place) = self
                .programs
                .iter()
                .position(|(program, _)| *program == pid)
            {
                let (_, name) = self.programs.remove(place);
                // The file server ends cleanly only when QEMU has hung up, so QEMU's exit is on its way, and says why.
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

    fn hear_helper(&mut self, task: Task) {
        let Some(assembly) = self.assembling.get_mut(&task) else {
            return;
        };
        match assembly.reports.next() {
            Ok(None) => {}
            Ok(Some(Report::Step(step))) => assembly.step = step,
            Ok(Some(Report::Pid(_))) => {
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
                self.ledger.open(task, Some(app.id.clone()));
                self.order_beside(task, pid_target, Ordered::Start(share::for_guest(app)));
            }
            Ok(Some(Report::Failure(failure))) => self.give_up(task, failure),
            _ => self.abandon(
                task,
                Code::Unknown,
                "the helper was killed, perhaps for lack of memory",
            ),
        }
    }

    fn abandon(&mut self, task: Task, code: Code, why: &str) {
        if let Some(assembly) = self.assembling.get(&task) {
            self.give_up(
                task,
                Failure::new(code, format!("{}: {why}", assembly.step)),
            );
        }
    }

    fn give_up(&mut self, task: Task, failure: Failure) {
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

    fn begin(&mut self, other: Option<Task>, order: Ordered) -> Task {
        self.last_task += 1;
        self.ledger.open(Task(self.last_task), None);
        self.order_beside(Task(self.last_task), other, order);
        Task(self.last_task)
    }

    fn order(&mut self, task: Task, order: Ordered) {
        self.order_beside(task, None, order);
    }

    fn order_beside(&mut self, task: Task, other: Option<Task>, order: Ordered) {
        let order = Order {
            task: task.0,
            other_task: other.map_or(0, |other| other.0),
            kind: Some(order),
        };
        self.serial
            .send(&order)
            .unwrap_or_else(|error| warn(&error));
    }

    /// Where the daemon reads them, as if they were a cgroup of the host's.
    fn mirror(&self, app_id: &str, Counters { files }: Counters) -> std::io::Result<()> {
        let dir = self.counters_dir.join(app_id);
        fs::create_dir_all(&dir)?;
        files.iter().try_for_each(|(name, text)| {
            fs::write(dir.join("new"), text)
                .and_then(|()| fs::rename(dir.join("new"), dir.join(name)))
        })
    }
}

impl Engine for KvmEngine {
    fn start(&mut self, app: App, pid_target: Option<Task>) -> Result<Task> {
        self.last_task += 1;
        let (task, (reporter, reports)) = (Task(self.last_task), report::channel()?);
        self.poller.watch(&reports, task.0, Interest::EPOLLIN)?;
        let helper = self.share.add(&app, &reporter)?;
        self.children.add_helper(helper);
        let (step, deadline) = (
            "assemble the root filesystem".into(),
            Instant::now() + START_TIMEOUT,
        );
        self.assembling.insert(
            task,
            Assembly {
                app,
                pid_target,
                helper,
                reports,
                step,
                deadline,
            },
        );
        Ok(task)
    }

    fn exec(&mut self, app: Task, command: &Exec) -> Result<Task> {
        Ok(self.begin(Some(app), Ordered::Exec(command.clone())))
    }

    fn dial(&mut self, port: u16) -> Result<Task> {
        Ok(self.begin(None, Ordered::Dial(port.into())))
    }

    fn signal(&mut self, app: Task, signal: i32) -> Result<()> {
        if self.ledger.has(app) {
            self.order(app, Ordered::Signal(signal))
        } else {
            self.kill(app)
        }
        Ok(())
    }

    fn kill(&mut self, task: Task) {
        self.abandon(task, Code::Unknown, "it was stopped meanwhile");
        self.order(task, Ordered::Kill(Empty {}));
    }

    fn update(&mut self, app: Task, resources: &str) {
        let translated = serde_json::from_str(resources).and_then(|mut resources| {
            share::translate_limits(&mut resources);
            serde_json::to_string(&resources)
        });
        // The guest says what is wrong with one that cannot be read.
        self.order(
            app,
            Ordered::Update(translated.unwrap_or_else(|_| resources.into())),
        );
    }

    fn write(&mut self, task: Task, input: &[u8]) {
        self.order(task, Ordered::Input(input.into()));
    }

    fn close_input(&mut self, task: Task) {
        self.order(task, Ordered::CloseInput(Empty {}));
    }

    fn resize(&mut self, task: Task, size: TerminalSize) {
        self.order(task, Ordered::Resize(size));
    }

    fn hold_output(&mut self, task: Task, held: bool) {
        self.ledger.hold(task, held);
        self.order(task, Ordered::HoldOutput(held));
    }

    fn next_event(&mut self, buffer: &mut [u8]) -> Result<Option<Event>> {
        let mut has_attended = false;
        let event = loop {
            if let Some(event) = self.events.pop_front() {
                break Some(event);
            }
            let verdict = self
                .serial
                .next()
                .and_then(|news| news.map(|news| self.ledger.judge(news, buffer)).transpose());
            match verdict.context("the guest has broken the protocol")? {
                Some(Verdict::Event(event, ended_app)) => {
                    if let Some(id) = ended_app {
                        self.share.remove(&id);
                        let _ = fs::remove_dir_all(self.counters_dir.join(id));
                    }
                    break Some(event);
                }
                // Statistics are not worth a line in the log every few seconds.
                Some(Verdict::Counters(id, counters)) => drop(self.mirror(&id, counters)),
                Some(Verdict::Nothing) => {}
                None if std::mem::replace(&mut has_attended, true) => break None,
                None => self.attend(Duration::ZERO, buffer)?,
            }
        };
        self.serial.flush(&self.poller)?;
        ensure!(
            self.serial.backlog() < MAX_UNSENT,
            "the guest has stopped reading"
        );
        self.alarm.set(
            self.assembling
                .values()
                .map(|assembly| assembly.deadline)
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
    /// All that the guest has written is on the host already.
    fn drop(&mut self) {
        for (pid, _) in self.programs.iter().rev() {
            let _ = linux::sys::process::signal(*pid, libc::SIGKILL);
        }
    }
}
