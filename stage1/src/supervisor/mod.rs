//! The pod's one long-lived process. It takes the daemon's requests, drives the engine, and records what becomes of
//! each app, whether or not the daemon is there to hear it.

mod apps;
mod clients;
mod connection;
mod events;
mod requests;

use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use linux::poller::{Interest, Poller};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use protocol::LAST_WORDS;
use protocol::error::warn;

use self::apps::Apps;
use self::clients::{Clients, Purpose};
use crate::engine::{Engine, EngineFactory};

/// Tokens below the first client's.
const LISTENER: u64 = 0;
const SIGNALS: u64 = 1;
const ENGINE: u64 = 2;

/// A pipe's default capacity.
const READ_SIZE: usize = 64 << 10;
/// How many events the engine gets before clients have their turn.
const ENGINE_TURN: usize = 16;

struct Supervisor {
    pod_dir: PathBuf,
    poller: Poller,
    clients: Clients,
    create_engine: EngineFactory,
    /// Once the daemon has sent the pod.
    engine: Option<Box<dyn Engine>>,
    apps: Apps,
    /// When the pod began to stop.
    stopping: Option<Instant>,
    init_died: bool,
}

/// Serves the listening socket on standard input until the pod has stopped.
pub fn run(pod_dir: &Path, create_engine: EngineFactory) -> Result<()> {
    let listener = take_listener().context("take the listening socket from standard input")?;
    let signals = detach().context("detach from the launcher")?;
    let poller = Poller::new()?;
    poller.watch(&listener, LISTENER, Interest::EPOLLIN)?;
    poller.watch(&signals, SIGNALS, Interest::EPOLLIN)?;

    let mut supervisor = Supervisor {
        pod_dir: pod_dir.into(),
        poller,
        clients: Clients::after_token(ENGINE),
        create_engine,
        engine: None,
        apps: Apps::default(),
        stopping: None,
        init_died: false,
    };
    let served = supervisor.serve(&listener, &signals);
    supervisor.engine = None;
    let outcome = if supervisor.init_died {
        served.and(Err(anyhow!("the pod's init was killed")))
    } else {
        served
    };
    if let Err(error) = &outcome {
        supervisor.apps.finish_logs();
        // It is in the journal too.
        let _ = std::fs::write(pod_dir.join(LAST_WORDS), format!("{error:#}"));
    }
    // The daemon takes the end of its connection for our death, and kills what is left. Let that not be us.
    std::mem::forget(supervisor.clients);
    outcome
}

fn take_listener() -> Result<UnixListener> {
    let listener = UnixListener::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    listener.local_addr()?;
    listener.set_nonblocking(true)?;
    rustix::stdio::dup2_stdin(std::fs::File::open("/dev/null")?)?;
    Ok(listener)
}

fn detach() -> Result<SignalFd> {
    // Under systemd we lead a session already.
    let _ = nix::unistd::setsid();
    nix::unistd::chdir("/")?;
    nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(0o022));
    // Every process that we fork inherits this, and so is closed to apps from its first moment.
    nix::sys::prctl::set_dumpable(false)?;

    let mask: SigSet = [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]
        .into_iter()
        .collect();
    mask.thread_block()?;
    Ok(SignalFd::with_flags(
        &mask,
        SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK,
    )?)
}

impl Supervisor {
    fn serve(&mut self, listener: &UnixListener, signals: &SignalFd) -> Result<()> {
        let mut buffer = vec![0; READ_SIZE];
        let mut timeout = None;
        loop {
            match self.poller.next(timeout)? {
                None | Some((ENGINE, _)) => {}
                Some((LISTENER, _)) => self
                    .clients
                    .accept(listener)
                    .unwrap_or_else(|error| warn(&error)),
                Some((SIGNALS, _)) => {
                    if signals
                        .read_signal()?
                        .is_some_and(|signal| signal.ssi_signo != Signal::SIGHUP as u32)
                    {
                        self.stop_gracefully();
                    }
                }
                Some((client, readiness)) => {
                    self.clients.ready(client, readiness, &mut buffer);
                    self.take_requests(client);
                }
            }
            let next_kill = self.kill_overdue_apps();
            self.tend_clients()?;
            let busy = self.take_events(&mut buffer)?;
            let prodded = self.tend_clients()?;

            let abandoned = self.engine.is_none() && self.clients.is_empty();
            if abandoned || (self.stopping.is_some() && self.apps.is_empty()) {
                return Ok(());
            }
            timeout = if busy || prodded {
                Some(Duration::ZERO)
            } else {
                next_kill
            };
        }
    }

    /// True if the engine may have more.
    fn take_events(&mut self, buffer: &mut [u8]) -> Result<bool> {
        for _ in 0..ENGINE_TURN {
            let Some(engine) = &mut self.engine else {
                return Ok(false);
            };
            let Some(event) = engine.next_event(buffer)? else {
                return Ok(false);
            };
            self.handle(event, buffer);
        }
        Ok(true)
    }

    /// Matches each command to its caller's pace, and lets go of finished clients. True if the engine was given orders.
    fn tend_clients(&mut self) -> Result<bool> {
        let mut prodded = false;
        if let Some(engine) = &mut self.engine {
            for client in self.clients.iter_mut() {
                let connection = &client.connection;
                let is_gone = connection.ended || connection.broken;
                if let Purpose::Attach {
                    task, stdin: true, ..
                } = client.purpose
                    && is_gone
                    && self.apps.get(task).is_some_and(|app| app.stdin_once)
                {
                    engine.close_input(task);
                    prodded = true;
                }
                if let Purpose::Command {
                    task,
                    handle: Some(_),
                    held,
                    ..
                } = client.purpose
                    && is_gone
                {
                    // The command runs on. The engine keeps reading its output, which now goes to nobody.
                    engine.close_input(task);
                    if held {
                        engine.hold_output(task, false);
                    }
                    client.connection.broken = true;
                    prodded = true;
                    continue;
                }
                if let Purpose::Command { task, killed, .. } = &mut client.purpose
                    && is_gone
                    && !std::mem::replace(killed, true)
                {
                    engine.kill(*task);
                    prodded = true;
                }
                let is_leaving = is_gone && matches!(client.purpose, Purpose::Attach { .. });
                let (Purpose::Command { task, held, .. }
                | Purpose::Attach {
                    task,
                    held: Some(held),
                    ..
                }) = &mut client.purpose
                else {
                    continue;
                };
                let behind = connection.backlog() > 0 && !connection.broken && !is_leaving;
                if std::mem::replace(held, behind) != behind {
                    engine.hold_output(*task, behind);
                    prodded = true;
                }
            }
        }
        self.clients.sweep(&self.poller)?;
        Ok(prodded)
    }

    fn stop_gracefully(&mut self) {
        let (None, engine) = (self.stopping, &mut self.engine) else {
            return;
        };
        self.stopping = Some(Instant::now());
        let Some(engine) = engine else { return };
        for (task, app) in self.apps.iter() {
            engine
                .signal(task, app.stop_signal)
                .unwrap_or_else(|error| warn(&error));
        }
    }

    fn stop_at_once(&mut self) {
        self.stopping.get_or_insert_with(Instant::now);
        if let Some(engine) = &mut self.engine {
            self.apps.iter().for_each(|(task, _)| engine.kill(task));
        }
    }

    /// Returns the time until the next grace period ends.
    fn kill_overdue_apps(&mut self) -> Option<Duration> {
        let (waited, engine) = (self.stopping?.elapsed(), self.engine.as_mut()?);
        self.apps
            .iter()
            .filter(|(_, app)| app.grace <= waited)
            .for_each(|(task, _)| engine.kill(task));
        self.apps
            .iter()
            .filter_map(|(_, app)| app.grace.checked_sub(waited))
            .min()
    }
}
