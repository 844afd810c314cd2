//! Handles the daemon's requests. `stage1.proto` says what each one means.

use std::num::NonZeroU64;

use anyhow::{Context, Result};
use linux::poller::Interest;
use protocol::request::Kind as Request;
use protocol::{
    App, AppStatus, Empty, Failure, Hello, Pod, bail_with_code, capability, error_with_code, reply,
};

use super::apps::LiveApp;
use super::clients::ClientState;
use super::{ENGINE, Supervisor};
use crate::engine::quota::Permit;
use crate::engine::{Engine, Task};

/// The reply to send now, if any, and the client's next state.
type Outcome = (Option<reply::Kind>, ClientState);

const DONE: reply::Kind = reply::Kind::Done(Empty {});

/// Returns the outcome for a client whose exec or dial has been handed to the engine.
fn await_command(task: Task, handle: Option<NonZeroU64>) -> Outcome {
    let state = ClientState::Command {
        task,
        handle,
        held: false,
        killed: false,
    };
    (None, state)
}

impl Supervisor {
    /// Handles every request that has arrived from the client with this token.
    pub(super) fn handle_requests(&mut self, token: u64) {
        while let Some(client) = self.clients.get(token) {
            let state = client.state;
            client.connection.paused = client
                .connected_task()
                .is_some_and(|task| self.taking_input.contains(&task));
            let request = match client.connection.next_request() {
                Ok(Some(request)) => request,
                Ok(None) => return,
                Err(error) => {
                    client.connection.broken = true;
                    protocol::error::warn(&error);
                    return;
                }
            };

            let outcome = match request.kind {
                None => Err(error_with_code!(
                    Unimplemented,
                    "this pod's supervisor is too old for the request"
                )),
                Some(request) if state == ClientState::New => {
                    self.handle_first_request(token, request)
                }
                Some(request) => self.handle_follow_up(state, request),
            };
            let (reply, next_state) = match outcome {
                Ok(outcome) => outcome,
                Err(error) => {
                    let failure = reply::Kind::Failure(Failure::from_error(&error));
                    (Some(failure), ClientState::Answered)
                }
            };

            if let Some(client) = self.clients.get(token) {
                client.state = next_state;
                match reply {
                    Some(reply) if next_state == ClientState::Answered => client.answer(reply),
                    Some(reply) => client.connection.send(reply),
                    None => {}
                }
            }
        }
    }

    /// Handles the request that opens a call.
    fn handle_first_request(&mut self, token: u64, request: Request) -> Result<Outcome> {
        if let Some(permit) = self.permit_for(&request)?
            && let Some(client) = self.clients.get(token)
        {
            client.connection.become_stream(permit);
        }

        match request {
            Request::Watch(_) => return Ok((Some(self.hello()), ClientState::Watch)),
            Request::Init(pod) => self.init(token, pod)?,
            Request::SetSysctls(list) => self.engine()?.set_sysctls(&list.sysctls)?,
            Request::Start(app) => return self.start(app),
            Request::Signal(signal) => {
                if let Some((task, _)) = self.apps.find(&signal.app) {
                    self.engine()?.signal(task, signal.signal)?;
                }
            }
            Request::Update(update) => {
                let (task, _) = self.apps.running(&update.app)?;
                self.engine()?.update(task, &update.resources);
                return Ok((None, ClientState::Update(task)));
            }
            Request::ResizePod(size) => {
                let task = self.engine()?.resize_pod(size)?;
                return Ok((None, ClientState::Update(task)));
            }
            Request::ReopenLog(id) => {
                let (_, app) = self.apps.running(&id)?;
                app.mux.reopen_log(&self.own_cgroup)?;
            }
            Request::Exec(exec) => {
                let (app, _) = self.apps.running(&exec.app)?;
                let task = self.engine()?.exec(app, &exec)?;
                return Ok(await_command(task, NonZeroU64::new(exec.handle)));
            }
            Request::Attach(attach) => {
                let (task, app) = self.apps.running(&attach.app)?;
                return Ok((
                    Some(DONE),
                    ClientState::Attach {
                        task,
                        stdin: attach.stdin && app.stdin,
                        held: None,
                    },
                ));
            }
            Request::Dial(port) => {
                let port = port
                    .try_into()
                    .map_err(|_| error_with_code!(InvalidArgument, "{port} is not a port"))?;
                let task = self.engine()?.dial(port)?;
                return Ok(await_command(task, None));
            }
            Request::KillExec(handle) => {
                if let Some(task) = self.clients.command_with_handle(handle) {
                    self.engine()?.kill(task);
                }
            }
            Request::KillPod(_) => {
                self.stop_at_once();
                return Ok((None, ClientState::Watch));
            }
            Request::Input(_) | Request::CloseInput(_) | Request::Resize(_) => {
                bail_with_code!(
                    InvalidArgument,
                    "input must follow an exec, an attach or a dial"
                )
            }
        }
        Ok((Some(DONE), ClientState::Answered))
    }

    /// Returns the permit that `request` needs if it opens a stream. Fails if the pod has none left.
    fn permit_for(&self, request: &Request) -> Result<Option<Permit>> {
        let quotas = &self.clients.quotas;
        let permit = match request {
            // Only probes and hooks ask for their descendants to be tracked.
            Request::Exec(exec) if exec.track_descendants => quotas.admit_probe()?,
            Request::Exec(_) | Request::Attach(_) | Request::Dial(_) => quotas.admit_stream()?,
            Request::Start(app) if app.attach.is_some() => quotas.admit_stream()?,
            _ => return Ok(None),
        };
        Ok(Some(permit))
    }

    /// Returns the reply that brings a watcher up to date.
    pub(super) fn hello(&self) -> reply::Kind {
        reply::Kind::Hello(Hello {
            version: protocol::VERSION,
            apps: self.apps.snapshot(),
            pid: nix::unistd::getpid().as_raw(),
            capabilities: self.capabilities.iter().map(ToString::to_string).collect(),
        })
    }

    /// Handles a later request on a connection, which carries input or a terminal's size.
    fn handle_follow_up(&mut self, state: ClientState, request: Request) -> Result<Outcome> {
        let (task, may_write, may_close) = match state {
            ClientState::Command { task, .. } => (task, true, true),
            ClientState::Attach { task, stdin, .. } => {
                let may_close = stdin && self.apps.get(task).is_some_and(|app| app.stdin_once);
                (task, stdin, may_close)
            }
            _ => bail_with_code!(InvalidArgument, "a connection carries one call"),
        };
        match request {
            Request::Input(input) if may_write => {
                self.engine()?.write(task, &input);
                self.taking_input.insert(task);
            }
            Request::CloseInput(_) if may_close => self.engine()?.close_input(task),
            // The end of its input detaches a client, unless the app waits for that client.
            Request::CloseInput(_)
                if !matches!(state, ClientState::Attach { held: Some(_), .. }) =>
            {
                return Ok((Some(DONE), ClientState::Answered));
            }
            Request::Resize(size) => self.engine()?.resize(task, size),
            _ => {}
        }
        Ok((None, state))
    }

    fn engine(&mut self) -> Result<&mut Box<dyn Engine>> {
        self.engine
            .as_mut()
            .ok_or_else(|| error_with_code!(FailedPrecondition, "the pod has not been set up"))
    }

    /// Creates the engine, and tells the client with this token what the pod's apps will share.
    fn init(&mut self, token: u64, pod: Pod) -> Result<()> {
        if self.engine.is_some() {
            bail_with_code!(AlreadyExists, "the pod has been set up already");
        }
        self.own_cgroup = crate::engine::supervisor_cgroup(&pod);
        let engine = (self.create_engine)(pod, &self.pod_dir)?;
        self.poller
            .watch(engine.as_fd(), ENGINE, Interest::EPOLLIN)?;

        if let Some(paths) = engine.shared_paths()
            && let Some(client) = self.clients.get(token)
        {
            client.connection.send(reply::Kind::SharedPaths(paths));
        }
        self.engine = Some(engine);
        Ok(())
    }

    /// Starts an app. If it has been started before, the client gets the outcome of that start.
    fn start(&mut self, app: App) -> Result<Outcome> {
        let then_attach = app.attach.is_some();
        let known = match self.apps.find(&app.id) {
            Some((task, live)) if !live.status.is_running() => {
                return Ok((None, ClientState::Start { task, then_attach }));
            }
            Some((_, live)) => Some(live.status.clone()),
            None => self.apps.past_status(&app)?,
        };
        if let Some(status) = known {
            return Ok((Some(reply::Kind::Status(status)), ClientState::Answered));
        }

        let id = app.id.clone();
        let bundle = app.bundle.clone();
        match self.launch(app) {
            Ok(task) => Ok((None, ClientState::Start { task, then_attach })),
            Err(error) => {
                let status = AppStatus::start_failed(id, Failure::from_error(&error));
                self.apps.record_end(bundle.as_ref(), &status);
                self.publish_status(None, &status);
                Ok((Some(reply::Kind::Status(status)), ClientState::Answered))
            }
        }
    }

    fn launch(&mut self, app: App) -> Result<Task> {
        if self.stopping.is_some() {
            bail_with_code!(FailedPrecondition, "the pod is stopping");
        }
        capability::check_supervisor(&app.needs, self.capabilities)?;

        let target = if app.pid_target.is_empty() {
            None
        } else {
            let (task, _) = self
                .apps
                .running(&app.pid_target)
                .with_context(|| format!("join the PID namespace of app {}", app.pid_target))?;
            Some(task)
        };

        let live = LiveApp::prepare(&app, &self.own_cgroup)?;
        let task = self.engine()?.start(app, target)?;
        self.apps.insert(task, live);
        Ok(task)
    }
}
