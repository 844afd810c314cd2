//! The main loop of the pod's one long-lived process.
//!
//! The supervisor takes the daemon's requests, drives the engine, and records what becomes of each
//! app, whether or not the daemon is running.

mod apps;
mod attached;
mod clients;
mod connection;
mod events;
mod inbox;
mod limits;
mod requests;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use linux::cgroup::Cgroup;
use linux::poller::{Interest, Poller};
use memmap2::MmapMut;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use protocol::EXIT_REASON_FILE;
use protocol::error::warn;

use self::apps::Apps;
use self::attached::Backlogs;
use self::clients::{Client, ClientState, Clients};
use self::limits::{MAX_UNSENT_IN_LARGE_PIECES, SMALL_BUFFER};
use crate::engine::{Engine, EngineFactory, Task};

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
    capabilities: &'static [&'static str],
    /// This is `None` until the daemon has sent the pod.
    engine: Option<Box<dyn Engine>>,
    /// This is an empty placeholder until the daemon has sent the pod.
    own_cgroup: Cgroup,
    apps: Apps,
    backlogs: Backlogs,
    /// The tasks that have not taken all the input that they were sent. Their clients wait.
    taking_input: BTreeSet<Task>,
    /// What the engine was last told by [`Engine::limit_command_output`].
    output_limit: usize,
    /// When the pod began to stop.
    stopping: Option<Instant>,
    init_died: bool,
}

/// Serves the listening socket on standard input until the pod has stopped.
///
/// `capabilities` are those of [`protocol::capability`] that the engine honours.
pub fn run(
    pod_dir: &Path,
    create_engine: EngineFactory,
    capabilities: &'static [&'static str],
) -> Result<()> {
    let listener = take_listener().context("take the listening socket from standard input")?;
    detach().context("detach from the launcher")?;
    let signals = catch_signals().context("catch signals")?;
    serve_pod(pod_dir, create_engine, capabilities, &listener, &signals)
}

/// Serves `listener` until the pod has stopped. If that fails, it writes the reason to a file.
fn serve_pod(
    pod_dir: &Path,
    create_engine: EngineFactory,
    capabilities: &'static [&'static str],
    listener: &UnixListener,
    signals: &SignalFd,
) -> Result<()> {
    let poller = Poller::new()?;
    poller.watch(listener, LISTENER, Interest::EPOLLIN)?;
    poller.watch(signals, SIGNALS, Interest::EPOLLIN)?;

    let mut supervisor = Supervisor {
        pod_dir: pod_dir.into(),
        poller,
        clients: Clients::after_token(ENGINE),
        create_engine,
        capabilities,
        engine: None,
        own_cgroup: Cgroup::new([].into(), ""),
        apps: Apps::default(),
        backlogs: Backlogs::default(),
        taking_input: BTreeSet::new(),
        output_limit: READ_SIZE,
        stopping: None,
        init_died: false,
    };
    let served = supervisor.serve(listener, signals);
    supervisor.engine = None;

    let outcome = if supervisor.init_died {
        served.and(Err(anyhow!("the pod's init was killed")))
    } else {
        served
    };
    if let Err(error) = &outcome {
        supervisor.apps.finish_logs();
        // A failure to write this is ignored, since the error also goes to the journal.
        let _ = std::fs::write(pod_dir.join(EXIT_REASON_FILE), format!("{error:#}"));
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

/// Detaches this process from its launcher.
fn detach() -> Result<()> {
    // This fails under systemd, where the process leads a session already.
    let _ = rustix::process::setsid();
    rustix::process::chdir("/")?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    // Forked children inherit this, so apps cannot inspect them even for a moment.
    nix::sys::prctl::set_dumpable(false)?;
    Ok(())
}

/// Blocks the signals that would end this process, and returns the descriptor on which they arrive.
fn catch_signals() -> Result<SignalFd> {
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
        // A fresh mapping takes memory only for the pages that are read into. A vector would be
        // filled with zeros, and so cost every idle pod its whole size.
        let mut buffer = MmapMut::map_anon(READ_SIZE).context("allocate the read buffer")?;
        let mut timeout = None;
        let mut is_accepting = true;
        loop {
            let accept_pause = self.clients.accept_pause_left();
            if is_accepting != self.clients.may_accept() {
                is_accepting = !is_accepting;
                let mut interest = Interest::empty();
                interest.set(Interest::EPOLLIN, is_accepting);
                self.poller.watch(listener, LISTENER, interest)?;
            }

            let wait = [timeout, accept_pause].into_iter().flatten().min();
            match self.poller.next(wait)? {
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
            self.update_clients();
            let busy = self.handle_events(&mut buffer)?;
            let has_more_to_do = self.update_clients();

            let abandoned = self.engine.is_none() && self.clients.is_empty();
            if abandoned || (self.stopping.is_some() && self.apps.is_empty()) {
                return Ok(());
            }
            timeout = if busy || has_more_to_do {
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
    /// Returns true if the engine was sent any command, or if a client has just broken.
    fn update_clients(&mut self) -> bool {
        self.backlogs.send_unread(&mut self.clients);
        self.update_watchers();

        let mut sent_commands = self.update_output_limit();
        if let Some(engine) = &mut self.engine {
            for client in self.clients.iter_mut() {
                if client.is_gone() {
                    sent_commands |= handle_departure(client, engine.as_mut(), &mut self.apps);
                }
                sent_commands |= update_output_hold(client, engine.as_mut());
            }
        }
        let has_broken_any = self.clients.close_finished_and_watch(&self.poller);
        sent_commands || has_broken_any
    }

    /// Sends a new hello to each watcher that has missed a status, once it has room.
    fn update_watchers(&mut self) {
        let needs_hello =
            |client: &Client| client.has_missed_status && !client.connection.is_behind();
        if !self.clients.iter().any(needs_hello) {
            return;
        }
        let hello = self.hello();
        for client in self.clients.iter_mut().filter(|client| needs_hello(client)) {
            client.has_missed_status = false;
            client.connection.send(hello.clone());
        }
    }

    /// Has the engine read execs and dials in small pieces while much of their output is unsent.
    /// Returns true if the engine was sent a command.
    fn update_output_limit(&mut self) -> bool {
        let sizes = self
            .clients
            .iter()
            .map(|client| client.connection.unsent_size());
        let limit = if sizes.sum::<usize>() > MAX_UNSENT_IN_LARGE_PIECES {
            SMALL_BUFFER
        } else {
            READ_SIZE
        };
        let Some(engine) = &mut self.engine else {
            return false;
        };
        if limit == self.output_limit {
            return false;
        }
        self.output_limit = limit;
        engine.limit_command_output(limit);
        true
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

    let is_behind = client.connection.is_behind() && !client.connection.broken && !is_detaching;
    if *held == is_behind {
        return false;
    }
    *held = is_behind;
    engine.hold_output(task, is_behind);
    true
}
