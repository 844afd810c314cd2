//! The main loop of the pod's one long-lived process.
//!
//! The supervisor takes the daemon's requests, drives the engine, and records what becomes of each
//! app, whether or not the daemon is running.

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
use self::clients::{Client, ClientState, Clients};
use crate::engine::{Engine, EngineFactory};

// The poller's tokens. Those of clients come after these.
const LISTENER: u64 = 0;
const SIGNALS: u64 = 1;
const ENGINE: u64 = 2;

/// A pipe's default capacity.
const READ_SIZE: usize = 64 << 10;
/// How many of the engine's events are handled before clients are served again.
const MAX_EVENTS_PER_TURN: usize = 16;

struct Supervisor {
    pod_dir: PathBuf,
    poller: Poller,
    clients: Clients,
    create_engine: EngineFactory,
    /// This is `None` until the daemon has sent the pod.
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
        // A failure to write this is ignored, since the error also goes to the journal.
        let _ = std::fs::write(pod_dir.join(LAST_WORDS), format!("{error:#}"));
    }

    // Keep the sockets open until this process exits. When they close, the daemon kills the pod's
    // cgroup, which would cut our own shutdown short.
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

/// Detaches this process from its launcher, and returns the descriptor on which its signals arrive.
fn detach() -> Result<SignalFd> {
    // This fails under systemd, where the process leads a session already.
    let _ = nix::unistd::setsid();
    nix::unistd::chdir("/")?;
    nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(0o022));
    // Forked children inherit this, so apps cannot inspect them even for a moment.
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
                Some((LISTENER, _)) => {
                    if let Err(error) = self.clients.accept(listener) {
                        warn(&error);
                    }
                }
                Some((SIGNALS, _)) => {
                    if let Some(signal) = signals.read_signal()?
                        && signal.ssi_signo != Signal::SIGHUP as u32
                    {
                        self.stop_gracefully();
                    }
                }
                Some((client, readiness)) => {
                    self.clients
                        .handle_readiness(client, readiness, &mut buffer);
                    self.handle_requests(client);
                }
            }

            let next_kill = self.kill_overdue_apps();
            self.update_clients()?;
            let busy = self.handle_events(&mut buffer)?;
            let sent_commands = self.update_clients()?;

            let abandoned = self.engine.is_none() && self.clients.is_empty();
            if abandoned || (self.stopping.is_some() && self.apps.is_empty()) {
                return Ok(());
            }
            timeout = if busy || sent_commands {
                Some(Duration::ZERO)
            } else {
                next_kill
            };
        }
    }

    /// Handles some of the engine's events. Returns true if it may have more.
    fn handle_events(&mut self, buffer: &mut [u8]) -> Result<bool> {
        for _ in 0..MAX_EVENTS_PER_TURN {
            let Some(engine) = &mut self.engine else {
                return Ok(false);
            };
            let Some(event) = engine.next_event(buffer)? else {
                return Ok(false);
            };
            self.handle_event(event, buffer);
        }
        Ok(true)
    }

    /// Tells the engine about clients that have left or fallen behind, and closes finished ones.
    /// Returns true if the engine was sent any command.
    fn update_clients(&mut self) -> Result<bool> {
        let mut sent_commands = false;
        if let Some(engine) = &mut self.engine {
            for client in self.clients.iter_mut() {
                if client.is_gone() {
                    sent_commands |= handle_departure(client, engine.as_mut(), &mut self.apps);
                }
                sent_commands |= update_output_hold(client, engine.as_mut());
            }
        }
        self.clients.close_finished_and_watch(&self.poller)?;
        Ok(sent_commands)
    }

    /// Sends each app its stop signal, unless the pod is stopping already.
    fn stop_gracefully(&mut self) {
        if self.stopping.is_some() {
            return;
        }
        self.stopping = Some(Instant::now());

        let Some(engine) = &mut self.engine else {
            return;
        };
        for (task, app) in self.apps.iter() {
            if let Err(error) = engine.signal(task, app.stop_signal) {
                warn(&error);
            }
        }
    }

    fn stop_at_once(&mut self) {
        self.stopping.get_or_insert_with(Instant::now);
        if let Some(engine) = &mut self.engine {
            for (task, _) in self.apps.iter() {
                engine.kill(task);
            }
        }
    }

    /// Kills the apps whose grace period is over, and returns the time until the next one ends.
    fn kill_overdue_apps(&mut self) -> Option<Duration> {
        let waited = self.stopping?.elapsed();
        let engine = self.engine.as_mut()?;
        for (task, app) in self.apps.iter() {
            if app.grace <= waited {
                engine.kill(task);
            }
        }
        self.apps
            .iter()
            .filter_map(|(_, app)| app.grace.checked_sub(waited))
            .min()
    }
}

/// Closes the input of, or kills, the task of a client that has gone. Returns true if the engine
/// was sent a command.
fn handle_departure(client: &mut Client, engine: &mut dyn Engine, apps: &mut Apps) -> bool {
    match &mut client.state {
        ClientState::Attach {
            task, stdin: true, ..
        } if apps.get(*task).is_some_and(|app| app.stdin_once) => {
            engine.close_input(*task);
            true
        }
        // A command with a handle runs on. The engine keeps reading its output, which is dropped.
        ClientState::Command {
            task,
            handle: Some(_),
            held,
            ..
        } => {
            engine.close_input(*task);
            if *held {
                engine.hold_output(*task, false);
                *held = false;
            }
            client.connection.broken = true;
            true
        }
        ClientState::Command { task, killed, .. } if !*killed => {
            *killed = true;
            engine.kill(*task);
            true
        }
        _ => false,
    }
}

/// Holds a task's output while its client is behind, and releases it afterwards. Returns true if
/// the engine was sent a command.
fn update_output_hold(client: &mut Client, engine: &mut dyn Engine) -> bool {
    let is_detaching = client.is_gone() && matches!(client.state, ClientState::Attach { .. });
    let (task, held) = match &mut client.state {
        ClientState::Command { task, held, .. } => (*task, held),
        ClientState::Attach {
            task,
            held: Some(held),
            ..
        } => (*task, held),
        _ => return false,
    };

    let is_behind = client.connection.backlog() > 0 && !client.connection.broken && !is_detaching;
    if *held == is_behind {
        return false;
    }
    *held = is_behind;
    engine.hold_output(task, is_behind);
    true
}
