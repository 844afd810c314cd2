//! What the supervisor does when asked. `stage1.proto` says what each request means.

use std::num::NonZeroU64;

use anyhow::{Context, Result};
use linux::poller::Interest;
use protocol::request::Kind as Request;
use protocol::{
    App, AppStatus, Empty, Failure, Hello, Pod, bail_with_code, error_with_code, reply,
};

use super::apps::LiveApp;
use super::clients::Purpose;
use super::{ENGINE, Supervisor};
use crate::engine::{Engine, Task};

/// What to send now, and what the client waits for after that.
type Outcome = (Option<reply::Kind>, Purpose);

const DONE: reply::Kind = reply::Kind::Done(Empty {});

impl Supervisor {
    pub(super) fn take_requests(&mut self, token: u64) {
        while let Some(client) = self.clients.get(token) {
            let purpose = client.purpose;
            let outcome = match client.connection.next_request() {
                Ok(None) => return,
                Ok(Some(_)) if purpose == Purpose::Answered => continue,
                Ok(Some(None)) => Err(error_with_code!(
                    Unimplemented,
                    "this pod's supervisor is too old for the request"
                )),
                Ok(Some(Some(request))) if purpose == Purpose::Unknown => self.begin(request),
                Ok(Some(Some(request))) => self.follow_up(token, purpose, request),
                Err(error) => {
                    client.connection.broken = true;
                    return protocol::error::warn(&error);
                }
            };
            let failed = |error| {
                (
                    Some(reply::Kind::Failure(Failure::from_error(&error))),
                    Purpose::Answered,
                )
            };
            let (reply, purpose) = outcome.unwrap_or_else(failed);
            if let Some(client) = self.clients.get(token) {
                reply
                    .into_iter()
                    .for_each(|reply| client.connection.send(reply));
                client.purpose = purpose;
            }
        }
    }

    fn begin(&mut self, request: Request) -> Result<Outcome> {
        let command = |task, handle| {
            Ok((
                None,
                Purpose::Command {
                    task,
                    handle,
                    held: false,
                    killed: false,
                },
            ))
        };
        match request {
            Request::Watch(_) => {
                let pid = nix::unistd::getpid().as_raw();
                let hello = Hello {
                    version: protocol::VERSION,
                    apps: self.apps.snapshot(),
                    pid,
                };
                return Ok((Some(reply::Kind::Hello(hello)), Purpose::Watch));
            }
            Request::Init(pod) => self.init(pod)?,
            Request::Start(app) => return self.start(app),
            Request::Signal(signal) => {
                if let Some((task, _)) = self.apps.find(&signal.app) {
                    self.engine()?.signal(task, signal.signal)?;
                }
            }
            Request::Update(update) => {
                let (task, _) = self.apps.running(&update.app)?;
                self.engine()?.update(task, &update.resources);
                return Ok((None, Purpose::Update(task)));
            }
            Request::ReopenLog(id) => self.apps.running(&id)?.1.mux.reopen_log()?,
            Request::Exec(exec) => {
                let (app, _) = self.apps.running(&exec.app)?;
                return command(
                    self.engine()?.exec(app, &exec)?,
                    NonZeroU64::new(exec.handle),
                );
            }
            Request::Attach(attach) => {
                let (task, app) = self.apps.running(&attach.app)?;
                return Ok((
                    Some(DONE),
                    Purpose::Attach {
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
                return command(self.engine()?.dial(port)?, None);
            }
            Request::KillExec(handle) => {
                if let Some(task) = self.clients.command_with(handle) {
                    self.engine()?.kill(task);
                }
            }
            Request::KillPod(_) => {
                self.stop_at_once();
                return Ok((None, Purpose::Watch));
            }
            Request::Input(_) | Request::CloseInput(_) | Request::Resize(_) => {
                bail_with_code!(
                    InvalidArgument,
                    "input must follow an exec, an attach or a dial"
                )
            }
        }
        Ok((Some(DONE), Purpose::Answered))
    }

    fn follow_up(&mut self, token: u64, purpose: Purpose, request: Request) -> Result<Outcome> {
        let (task, may_write, may_close) = match purpose {
            Purpose::Command { task, .. } => (task, true, true),
            Purpose::Attach { task, stdin, .. } => (
                task,
                stdin,
                stdin && self.apps.get(task).is_some_and(|app| app.stdin_once),
            ),
            _ => bail_with_code!(InvalidArgument, "a connection carries one call"),
        };
        match request {
            Request::Input(input) if may_write => {
                self.engine()?.write(task, &input);
                self.clients
                    .get(token)
                    .into_iter()
                    .for_each(|client| client.connection.paused = true);
            }
            Request::CloseInput(_) if may_close => self.engine()?.close_input(task),
            // One that the app waits for stays to the end.
            Request::CloseInput(_) if !matches!(purpose, Purpose::Attach { held: Some(_), .. }) => {
                return Ok((Some(DONE), Purpose::Answered));
            }
            Request::Resize(size) => self.engine()?.resize(task, size),
            _ => {}
        }
        Ok((None, purpose))
    }

    fn engine(&mut self) -> Result<&mut Box<dyn Engine>> {
        self.engine
            .as_mut()
            .ok_or_else(|| error_with_code!(FailedPrecondition, "the pod has not been set up"))
    }

    fn init(&mut self, pod: Pod) -> Result<()> {
        if self.engine.is_some() {
            bail_with_code!(AlreadyExists, "the pod has been set up already");
        }
        let engine = (self.create_engine)(pod, &self.pod_dir)?;
        self.poller
            .watch(engine.as_fd(), ENGINE, Interest::EPOLLIN)?;
        self.engine = Some(engine);
        Ok(())
    }

    fn start(&mut self, app: App) -> Result<Outcome> {
        let then_attach = app.attach.is_some();
        let known = match self.apps.find(&app.id) {
            Some((task, live)) if !live.status.is_running() => {
                return Ok((None, Purpose::Start { task, then_attach }));
            }
            Some((_, live)) => Some(live.status.clone()),
            None => self.apps.past(&app)?,
        };
        let (id, bundle) = (app.id.clone(), app.bundle.clone());
        let status = match known.ok_or_else(|| self.launch(app)) {
            Ok(status) => status,
            Err(Ok(task)) => return Ok((None, Purpose::Start { task, then_attach })),
            Err(Err(error)) => {
                let status = AppStatus::start_failed(id, Failure::from_error(&error));
                self.apps.record_end(bundle.as_ref(), &status);
                self.announce(None, &status);
                status
            }
        };
        Ok((Some(reply::Kind::Status(status)), Purpose::Answered))
    }

    fn launch(&mut self, app: App) -> Result<Task> {
        if self.stopping.is_some() {
            bail_with_code!(FailedPrecondition, "the pod is stopping");
        }
        let target = (!app.pid_target.is_empty())
            .then(|| self.apps.running(&app.pid_target).map(|(task, _)| task));
        let target = target
            .transpose()
            .with_context(|| format!("join the PID namespace of app {}", app.pid_target))?;
        let live = LiveApp::prepare(&app)?;
        let task = self.engine()?.start(app, target)?;
        self.apps.insert(task, live);
        Ok(task)
    }
}
