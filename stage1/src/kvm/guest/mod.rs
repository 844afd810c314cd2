//! PID 1 of a pod's virtual machine. It runs the same engine as `ns`, and takes its commands from
//! the supervisor.

mod boot;
mod bundles;
mod disks;
mod memory_volumes;
pub mod modprobe;
pub mod modules;
mod network;
mod size;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use linux::cgroup::{Cgroup, mounted_hierarchies};
use linux::poller::{Interest, Poller};
use protocol::error::warn;
use protocol::{Empty, Exec, Failure, Pod, error_with_code};

use self::disks::Disks;
use self::size::Resizer;
use super::serial::{COUNTER_FILES, Serial};
use crate::engine::{Engine, Event, Stream, Task};
use crate::kvm::messages::guest_event::Kind as EventKind;
use crate::kvm::messages::guest_request::Kind as RequestKind;
use crate::kvm::messages::{Boot, Counters, Exit, GuestEvent, GuestRequest, Start};
use crate::ns::NsEngine;

/// Where the host's share is mounted. It has a bundle for each app, named by its ID.
pub const SHARE: &str = "/share";
/// The virtiofs tag of the host's share.
pub const SHARE_TAG: &str = "pod";
const POD_CGROUP: &str = "/pod";

// The poller's tokens.
const SERIAL: u64 = 0;
const ENGINE: u64 = 1;

/// While this many bytes are unsent, the apps' output stays in their pipes.
const MAX_BACKLOG: usize = 128 << 10;
const COUNTERS_INTERVAL: Duration = Duration::from_secs(2);

struct Guest {
    engine: NsEngine,
    cgroup: Cgroup,
    serial: Serial,
    resizer: Resizer,
    disks: Disks,
    /// The tasks that have not ended, by the supervisor's numbers for them.
    tasks: BTreeMap<u64, EngineTask>,
}

struct EngineTask {
    /// The number that the guest's own engine gave the task.
    task: Task,
    /// This is `None` for an exec or a dial.
    app_id: Option<String>,
}

/// Runs the guest's init. An error ends the machine, and is among the last lines of its console.
pub fn run() -> Result<Infallible> {
    let poller = Poller::new()?;
    let mut buffer = vec![0; 64 << 10];
    let mut serial = Serial::new(boot::bring_up()?, SERIAL)?;
    serial.send(&GuestEvent::default())?;
    serial.flush(&poller)?;

    let boot = wait_for_boot_request(&mut serial, &poller, &mut buffer)?;
    let set_up = set_up(boot);
    serial.send(&GuestEvent {
        task: 0,
        kind: Some(outcome(set_up.as_ref().err())),
    })?;
    serial.flush(&poller)?;
    let Ok((engine, cgroup)) = set_up else {
        // The supervisor has been sent the error, and will end the machine.
        loop {
            std::thread::park()
        }
    };

    Guest {
        engine,
        cgroup,
        serial,
        resizer: Resizer::default(),
        disks: Disks::default(),
        tasks: BTreeMap::new(),
    }
    .serve(&poller, &mut buffer)
}

fn wait_for_boot_request(serial: &mut Serial, poller: &Poller, buffer: &mut [u8]) -> Result<Boot> {
    loop {
        // The port reads as closed until the driver has learned that the host is connected.
        if poller.next(None)?.is_some() && !serial.fill(buffer) {
            std::thread::sleep(Duration::from_millis(1));
        }
        serial.flush(poller)?;
        if let Some(request) = serial.next::<GuestRequest>()?
            && let Some(RequestKind::Boot(boot)) = request.kind
        {
            return Ok(boot);
        }
    }
}

/// Applies the boot request, and returns the engine and the pod's cgroup.
fn set_up(request: Boot) -> Result<(NsEngine, Cgroup)> {
    let pod = request.pod.unwrap_or_default();
    boot::set_hostname_and_time(&pod.hostname, request.time)?;
    network::configure(&request.interfaces, request.network)
        .context("set up the guest's network")?;
    modprobe::install().context("install modprobe")?;

    let hierarchies = mounted_hierarchies()?;
    let cgroup = Cgroup::new(hierarchies.clone().into(), POD_CGROUP);
    let pod = Pod {
        hierarchies,
        cgroup: POD_CGROUP.into(),
        share_pid: pod.share_pid,
        sysctls: pod.sysctls,
        ..Pod::default()
    };
    Ok((NsEngine::new(pod, Path::new(SHARE))?, cgroup))
}

/// Returns the answer to a boot, an update or a step of a resize, which succeeded if there is no `error`.
fn outcome(error: Option<&anyhow::Error>) -> EventKind {
    EventKind::Outcome(error.map(Failure::from_error).unwrap_or_default())
}

fn not_running() -> anyhow::Error {
    error_with_code!(FailedPrecondition, "the app is not running")
}

impl Guest {
    fn serve(&mut self, poller: &Poller, buffer: &mut [u8]) -> Result<Infallible> {
        let mut counters_sent_at = Instant::now();
        let mut has_balloon = false;
        loop {
            while let Some(request) = self.serial.next()? {
                self.handle_request(request)?;
            }
            while self.serial.backlog() < MAX_BACKLOG
                && let Some(event) = self.engine.next_event(buffer)?
            {
                self.forward_event(event, buffer)?;
            }
            if counters_sent_at.elapsed() >= COUNTERS_INTERVAL {
                counters_sent_at = Instant::now();
                // The balloon waits until now, so that the pod's start need not wait for it.
                if !has_balloon && let Err(error) = modules::load_balloon() {
                    warn(&error);
                }
                has_balloon = true;
                let numbers: Vec<_> = self.tasks.keys().copied().collect();
                for number in numbers {
                    self.send_counters(number)?;
                }
            }

            let may_have_events = self.serial.backlog() >= MAX_BACKLOG;
            self.serial.flush(poller)?;
            let has_room = self.serial.backlog() < MAX_BACKLOG;
            let interest = if has_room {
                Interest::EPOLLIN
            } else {
                Interest::empty()
            };
            poller.watch(&self.engine, ENGINE, interest)?;

            let timeout = if may_have_events && has_room {
                Duration::ZERO
            } else {
                COUNTERS_INTERVAL.saturating_sub(counters_sent_at.elapsed())
            };
            if let Some((SERIAL, _)) = poller.next(Some(timeout))?
                && !self.serial.fill(buffer)
            {
                bail!("the supervisor has gone");
            }
        }
    }

    fn handle_request(&mut self, request: GuestRequest) -> Result<()> {
        let number = request.task;
        let Some(kind) = request.kind else {
            return Ok(());
        };
        let started = match kind {
            RequestKind::Start(start) => self.start_app(start, request.other_task),
            RequestKind::Exec(exec) => self.start_exec(&exec, request.other_task),
            RequestKind::Dial(port) => self.start_dial(port.try_into()?),
            RequestKind::LimitCommandOutput(max_length) => {
                self.engine.limit_command_output(max_length.try_into()?);
                return Ok(());
            }
            RequestKind::PrepareResize(change) => {
                let prepared = self.resizer.prepare(change);
                return self.send(number, outcome(prepared.as_ref().err()));
            }
            RequestKind::FinishResize(size) => {
                let finished = self.resizer.finish(size);
                return self.send(number, outcome(finished.as_ref().err()));
            }
            command => return self.control_task(number, command),
        };

        match started {
            Ok(local) => {
                self.tasks.insert(number, local);
                Ok(())
            }
            Err(error) => self.send(number, EventKind::Failed(Failure::from_error(&error))),
        }
    }

    /// Returns the engine's task for one of the supervisor's numbers.
    fn engine_task(&self, number: u64) -> Option<Task> {
        self.tasks.get(&number).map(|local| local.task)
    }

    /// Starts an app in the PID namespace of the task `target_number`, unless that is 0.
    fn start_app(&mut self, start: Start, target_number: u64) -> Result<EngineTask> {
        let id = start
            .app
            .as_ref()
            .map(|app| app.id.clone())
            .unwrap_or_default();
        let started = self.launch(start, target_number);
        if started.is_err() {
            bundles::release(&id, &mut self.disks);
        }
        Ok(EngineTask {
            task: started?,
            app_id: Some(id),
        })
    }

    fn launch(&mut self, start: Start, target_number: u64) -> Result<Task> {
        let app = bundles::complete(start, &mut self.disks)?;
        let pid_target = self.engine_task(target_number);
        if target_number != 0 && pid_target.is_none() {
            return Err(not_running())
                .with_context(|| format!("join the PID namespace of app {}", app.pid_target));
        }
        self.engine.start(app, pid_target)
    }

    fn start_exec(&mut self, exec: &Exec, app_number: u64) -> Result<EngineTask> {
        let app = self.engine_task(app_number).ok_or_else(not_running)?;
        let task = self.engine.exec(app, exec)?;
        Ok(EngineTask { task, app_id: None })
    }

    fn start_dial(&mut self, port: u16) -> Result<EngineTask> {
        let task = self.engine.dial(port)?;
        Ok(EngineTask { task, app_id: None })
    }

    /// Passes a command on to a task. If the task has ended, only an update gets an answer.
    fn control_task(&mut self, number: u64, command: RequestKind) -> Result<()> {
        let Some(task) = self.engine_task(number) else {
            if matches!(command, RequestKind::Update(_)) {
                self.send(number, outcome(Some(&not_running())))?;
            }
            return Ok(());
        };

        let engine = &mut self.engine;
        match command {
            RequestKind::Signal(signal) => {
                if let Err(error) = engine.signal(task, signal) {
                    warn(&error);
                }
            }
            RequestKind::Kill(_) => engine.kill(task),
            RequestKind::Update(resources) => engine.update(task, &resources),
            RequestKind::Input(input) => engine.write(task, &input),
            RequestKind::CloseInput(_) => engine.close_input(task),
            RequestKind::Resize(size) => engine.resize(task, size),
            RequestKind::HoldOutput(held) => engine.hold_output(task, held),
            RequestKind::Boot(_)
            | RequestKind::Start(_)
            | RequestKind::Exec(_)
            | RequestKind::Dial(_)
            | RequestKind::PrepareResize(_)
            | RequestKind::FinishResize(_)
            | RequestKind::LimitCommandOutput(_) => {}
        }
        Ok(())
    }

    /// Sends one of the engine's events to the supervisor.
    fn forward_event(&mut self, event: Event, buffer: &[u8]) -> Result<()> {
        let (task, kind) = translate_event(event, buffer)?;
        let Some((&number, local)) = self.tasks.iter().find(|(_, local)| local.task == task) else {
            return Ok(());
        };

        match kind {
            EventKind::Started(_) | EventKind::Outcome(_) => self.send_counters(number)?,
            // The supervisor releases the hold once it has passed this output on.
            EventKind::Stdout(_) | EventKind::Stderr(_) if local.app_id.is_none() => {
                self.engine.hold_output(task, true);
            }
            EventKind::Failed(_) | EventKind::Exited(_) => {
                if let Some(local) = self.tasks.remove(&number)
                    && let Some(app_id) = local.app_id
                {
                    bundles::release(&app_id, &mut self.disks);
                }
            }
            _ => {}
        }
        self.send(number, kind)
    }

    /// Sends the text of a task's cgroup files, if the task is an app.
    fn send_counters(&mut self, number: u64) -> Result<()> {
        let Some(EngineTask {
            app_id: Some(id), ..
        }) = self.tasks.get(&number)
        else {
            return Ok(());
        };
        let cgroup = self.cgroup.child(id);
        let mut counters = Counters::default();
        for file in COUNTER_FILES {
            if let Ok(text) = cgroup.read(file) {
                counters.files.insert(file.to_owned(), text);
            }
        }
        self.send(number, EventKind::Counters(counters))
    }

    fn send(&mut self, number: u64, kind: EventKind) -> Result<()> {
        self.serial.send(&GuestEvent {
            task: number,
            kind: Some(kind),
        })
    }
}

/// Returns the task that an event is about, and the message that reports the event.
fn translate_event(event: Event, buffer: &[u8]) -> Result<(Task, EventKind)> {
    Ok(match event {
        Event::Failed(task, failure) => (task, EventKind::Failed(failure)),
        Event::Started { task, .. } => (task, EventKind::Started(Empty {})),
        Event::Output {
            task,
            stream,
            length,
        } => {
            let output = buffer[..length].to_vec();
            match stream {
                Stream::Stdout => (task, EventKind::Stdout(output)),
                Stream::Stderr => (task, EventKind::Stderr(output)),
            }
        }
        Event::InputTaken(task) => (task, EventKind::InputTaken(Empty {})),
        Event::Updated(task, result) => {
            (task, EventKind::Outcome(result.err().unwrap_or_default()))
        }
        Event::Exited {
            task,
            code,
            exceeded,
            oom_kills,
            ..
        } => {
            let exceeded = exceeded.unwrap_or_default().into();
            (
                task,
                EventKind::Exited(Exit {
                    code,
                    exceeded,
                    oom_kills,
                }),
            )
        }
        Event::PodBroken => bail!("the pod's init was killed"),
    })
}
