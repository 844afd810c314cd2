//! PID 1 of a pod's virtual machine. It runs the same engine as `ns`, and takes its commands from the supervisor.

mod boot;
pub mod modprobe;
mod network;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use linux::cgroup::{Cgroup, mounted_hierarchies};
use linux::poller::{Interest, Poller};
use protocol::error::warn;
use protocol::{Empty, Failure, Pod};
use rustix::mount::{UnmountFlags, unmount};

use super::serial::{COUNTER_FILES, Serial};
use crate::engine::{Engine, Event, Stream, Task};
use crate::kvm::messages::news::Kind as Said;
use crate::kvm::messages::order::Kind as Ordered;
use crate::kvm::messages::{Boot, Counters, Exit, News, Order};
use crate::ns::NsEngine;

/// Where the host's share is mounted. It has a bundle for each app, named by its ID.
pub const SHARE: &str = "/share";
pub const SHARE_TAG: &str = "pod";
/// The modules to load are in this directory of the initramfs, named so that they sort in order.
pub const MODULES: &str = "modules";
const POD_CGROUP: &str = "/pod";
const SERIAL: u64 = 0;
const ENGINE: u64 = 1;
/// With more than this unsent, apps' output stays in their pipes.
const MAX_BACKLOG: usize = 128 << 10;
const COUNTERS_EVERY: Duration = Duration::from_secs(2);

struct Guest {
    engine: NsEngine,
    cgroup: Cgroup,
    serial: Serial,
    /// By the supervisor's numbers: ours, and the ID of an app.
    tasks: BTreeMap<u64, (Task, Option<String>)>,
}

/// An error ends the machine, and is among the last lines of its console.
pub fn run() -> Result<Infallible> {
    let (poller, mut buffer) = (Poller::new()?, vec![0; 64 << 10]);
    let mut serial = Serial::new(boot::bring_up()?, SERIAL)?;
    serial.send(&News::default())?;
    serial.flush(&poller)?;
    let boot = loop {
        // The port reads as closed until the driver has heard that the host is there.
        if poller.next(None)?.is_some() && !serial.fill(&mut buffer) {
            std::thread::sleep(Duration::from_millis(1));
        }
        serial.flush(&poller)?;
        if let Some(Order {
            kind: Some(Ordered::Boot(boot)),
            ..
        }) = serial.next()?
        {
            break boot;
        }
    };
    let set_up = set_up(boot);
    serial.send(&News {
        task: 0,
        kind: Some(outcome(set_up.as_ref().err())),
    })?;
    serial.flush(&poller)?;
    // The supervisor knows why, and ends the machine.
    let Ok((engine, cgroup)) = set_up else {
        loop {
            std::thread::park()
        }
    };
    Guest {
        engine,
        cgroup,
        serial,
        tasks: BTreeMap::new(),
    }
    .serve(&poller, &mut buffer)
}

fn set_up(
    Boot {
        pod,
        time,
        interfaces,
        network,
    }: Boot,
) -> Result<(NsEngine, Cgroup)> {
    let pod = pod.unwrap_or_default();
    boot::take_on(&pod.hostname, time)?;
    network::configure(&interfaces, network).context("set up the guest's network")?;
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

fn outcome(error: Option<&anyhow::Error>) -> Said {
    Said::Outcome(error.map(Failure::from_error).unwrap_or_default())
}

impl Guest {
    fn serve(&mut self, poller: &Poller, buffer: &mut [u8]) -> Result<Infallible> {
        let mut counted = Instant::now();
        loop {
            while let Some(order) = self.serial.next()? {
                self.obey(order)?;
            }
            while self.serial.backlog() < MAX_BACKLOG
                && let Some(event) = self.engine.next_event(buffer)?
            {
                self.pass_on(event, buffer)?;
            }
            if counted.elapsed() >= COUNTERS_EVERY {
                counted = Instant::now();
                self.tasks
                    .keys()
                    .copied()
                    .collect::<Vec<_>>()
                    .into_iter()
                    .try_for_each(|number| self.count(number))?;
            }
            let may_have_events = self.serial.backlog() >= MAX_BACKLOG;
            self.serial.flush(poller)?;
            let has_room = self.serial.backlog() < MAX_BACKLOG;
            poller.watch(
                &self.engine,
                ENGINE,
                if has_room {
                    Interest::EPOLLIN
                } else {
                    Interest::empty()
                },
            )?;
            let timeout = if may_have_events && has_room {
                Duration::ZERO
            } else {
                COUNTERS_EVERY.saturating_sub(counted.elapsed())
            };
            if matches!(poller.next(Some(timeout))?, Some((SERIAL, _))) && !self.serial.fill(buffer)
            {
                bail!("the supervisor has gone");
            }
        }
    }

    fn obey(
        &mut self,
        Order {
            task: number,
            other_task,
            kind,
        }: Order,
    ) -> Result<()> {
        let (task, other) = [number, other_task]
            .map(|number| self.tasks.get(&number).map(|(task, _)| *task))
            .into();
        let engine = &mut self.engine;
        let not_running =
            || protocol::error_with_code!(FailedPrecondition, "the app is not running");
        let begun = match (kind, task) {
            (Some(Ordered::Start(app)), _) if other_task != 0 && other.is_none() => {
                Err(not_running())
                    .with_context(|| format!("join the PID namespace of app {}", app.pid_target))
            }
            (Some(Ordered::Start(app)), _) => engine
                .start(app.clone(), other)
                .map(|task| (task, Some(app.id))),
            (Some(Ordered::Exec(exec)), _) => other
                .ok_or_else(not_running)
                .and_then(|app| engine.exec(app, &exec))
                .map(|task| (task, None)),
            (Some(Ordered::Dial(port)), _) => {
                engine.dial(port.try_into()?).map(|task| (task, None))
            }
            (Some(Ordered::Update(_)), None) => {
                return self.say(number, outcome(Some(&not_running())));
            }
            (Some(order), Some(task)) => {
                match order {
                    Ordered::Signal(signal) => engine
                        .signal(task, signal)
                        .unwrap_or_else(|error| warn(&error)),
                    Ordered::Kill(_) => engine.kill(task),
                    Ordered::Update(resources) => engine.update(task, &resources),
                    Ordered::Input(input) => engine.write(task, &input),
                    Ordered::CloseInput(_) => engine.close_input(task),
                    Ordered::Resize(size) => engine.resize(task, size),
                    Ordered::HoldOutput(held) => engine.hold_output(task, held),
                    Ordered::Boot(_) | Ordered::Start(_) | Ordered::Exec(_) | Ordered::Dial(_) => {}
                }
                return Ok(());
            }
            _ => return Ok(()),
        };
        match begun {
            Ok(task) => drop(self.tasks.insert(number, task)),
            Err(error) => self.say(number, Said::Failed(Failure::from_error(&error)))?,
        }
        Ok(())
    }

    fn pass_on(&mut self, event: Event, buffer: &[u8]) -> Result<()> {
        let (task, said) = match event {
            Event::Failed(task, failure) => (task, Said::Failed(failure)),
            Event::Started { task, .. } => (task, Said::Started(Empty {})),
            Event::Output {
                task,
                stream: Stream::Stdout,
                length,
            } => (task, Said::Stdout(buffer[..length].into())),
            Event::Output {
                task,
                stream: Stream::Stderr,
                length,
            } => (task, Said::Stderr(buffer[..length].into())),
            Event::InputTaken(task) => (task, Said::InputTaken(Empty {})),
            Event::Updated(task, result) => (task, Said::Outcome(result.err().unwrap_or_default())),
            Event::Exited {
                task,
                code,
                exceeded,
                ..
            } => (
                task,
                Said::Exited(Exit {
                    code,
                    exceeded: exceeded.unwrap_or_default().into(),
                }),
            ),
            Event::PodBroken => bail!("the pod's init was killed"),
        };
        let Some(number) = self
            .tasks
            .iter()
            .find(|(_, (ours, _))| *ours == task)
            .map(|(number, _)| *number)
        else {
            return Ok(());
        };
        match said {
            Said::Started(_) | Said::Outcome(_) => self.count(number)?,
            Said::Failed(_) | Said::Exited(_) => self
                .tasks
                .remove(&number)
                .and_then(|(_, app)| app)
                .into_iter()
                .for_each(|id| let_go(&id)),
            _ => {}
        }
        self.say(number, said)
    }

    fn count(&mut self, number: u64) -> Result<()> {
        let Some((_, Some(id))) = self.tasks.get(&number) else {
            return Ok(());
        };
        let cgroup = self.cgroup.child(id);
        let files = COUNTER_FILES
            .iter()
            .filter_map(|file| Some(((*file).to_owned(), cgroup.read(file).ok()?)))
            .collect();
        self.say(number, Said::Counters(Counters { files }))
    }

    fn say(&mut self, task: u64, said: Said) -> Result<()> {
        self.serial.send(&News {
            task,
            kind: Some(said),
        })
    }
}

/// The host's file server keeps a volume busy for as long as we have any of its names cached.
fn let_go(app_id: &str) {
    let _ = unmount(Path::new(SHARE).join(app_id), UnmountFlags::DETACH);
    // 2 drops names and inodes, and 4 keeps the kernel from logging that.
    for command in ["4", "2"] {
        std::fs::write("/proc/sys/vm/drop_caches", command)
            .context("drop the caches")
            .unwrap_or_else(|error| warn(&error));
    }
}
