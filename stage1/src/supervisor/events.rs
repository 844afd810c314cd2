//! What the supervisor does with the engine's events.

use protocol::reply::Kind as Reply;
use protocol::{AppStatus, Code, Empty, Failure};

use super::Supervisor;
use super::clients::Purpose;
use super::connection::Connection;
use crate::engine::{Event, Stream, Task};
use crate::iottymux;

/// How far an attached client may fall behind. This memory counts against the pod's limit.
const MAX_BACKLOG: usize = 1 << 20;

impl Supervisor {
    pub(super) fn handle(&mut self, event: Event, buffer: &[u8]) {
        match event {
            Event::Started { task, pid } => self.started(task, pid),
            Event::Output {
                task,
                stream,
                length,
            } => self.output(task, stream, &buffer[..length]),
            Event::InputTaken(task) => {
                let resume = |(token, client): (u64, &mut super::clients::Client)| {
                    std::mem::take(&mut client.connection.paused).then_some(token)
                };
                let resumed: Vec<_> = self.clients.connected_to(task).filter_map(resume).collect();
                resumed
                    .into_iter()
                    .for_each(|token| self.take_requests(token));
            }
            Event::Updated(task, outcome) => {
                if let Some(client) = self.clients.with(Purpose::Update(task)).next() {
                    client.answer(outcome.map_or_else(Reply::Failure, |()| Reply::Done(Empty {})));
                }
            }
            Event::Failed(task, failure) => {
                let last_reply = Reply::Failure(failure.clone());
                self.ended(task, &last_reply, |status| {
                    AppStatus::start_failed(status.id, failure)
                });
            }
            Event::Exited {
                task,
                code,
                exceeded,
                at,
            } => self.ended(task, &Reply::Exit(code), |status| {
                // A short program can be over before we have heard that it began.
                let started_at = status.started_at.min(at);
                AppStatus {
                    pid: 0,
                    started_at,
                    finished_at: at,
                    exit_code: code,
                    oom_killed: exceeded.is_some(),
                    exceeded: exceeded.unwrap_or_default().into(),
                    ..status
                }
            }),
            Event::PodBroken => {
                self.init_died = true;
                self.stop_at_once();
            }
        }
    }

    fn started(&mut self, task: Task, pid: i32) {
        let Some(app) = self.apps.get(task) else {
            return self
                .clients
                .connected_to(task)
                .for_each(|(_, client)| client.connection.send(Reply::Done(Empty {})));
        };
        (app.status.pid, app.status.started_at) = (pid, protocol::now());
        app.record();
        let status = app.status.clone();
        self.announce(Some(task), &status);
    }

    fn output(&mut self, task: Task, stream: Stream, output: &[u8]) {
        if let Some(app) = self.apps.get(task) {
            app.mux.log(stream, output);
        }
        for (_, client) in self.clients.connected_to(task) {
            if let Purpose::Command { held, .. }
            | Purpose::Attach {
                held: Some(held), ..
            } = &mut client.purpose
            {
                client.connection.send(iottymux::reply_with(stream, output));
                if let Some(engine) = self
                    .engine
                    .as_mut()
                    .filter(|_| client.connection.backlog() > 0)
                {
                    engine.hold_output(task, true);
                    *held = true;
                }
            } else if let Err(too_slow) = forward(&mut client.connection, stream, output) {
                client.answer(Reply::Failure(too_slow));
            }
        }
    }

    fn ended(
        &mut self,
        task: Task,
        last_reply: &Reply,
        conclude: impl FnOnce(AppStatus) -> AppStatus,
    ) {
        if let Some(status) = self.apps.retire(task, conclude) {
            self.announce(Some(task), &status);
        }
        self.clients
            .connected_to(task)
            .for_each(|(_, client)| client.answer(last_reply.clone()));
    }

    pub(super) fn announce(&mut self, task: Option<Task>, status: &AppStatus) {
        self.clients
            .with(Purpose::Watch)
            .for_each(|client| client.connection.send(Reply::Status(status.clone())));
        let Some(task) = task else { return };
        let stdin = self.apps.get(task).is_some_and(|app| app.stdin);
        for client in self.clients.iter_mut() {
            let Purpose::Start {
                task: awaited,
                then_attach,
            } = client.purpose
            else {
                continue;
            };
            if awaited == task {
                client.answer(Reply::Status(status.clone()));
                if then_attach && status.is_running() {
                    client.purpose = Purpose::Attach {
                        task,
                        stdin,
                        held: Some(false),
                    };
                }
            }
        }
    }
}

/// Passes output on to an attached client. One that is too slow is told so, rather than given a stream with a gap.
fn forward(client: &mut Connection, stream: Stream, output: &[u8]) -> Result<(), Failure> {
    if client.backlog() > MAX_BACKLOG {
        return Err(Failure::new(
            Code::ResourceExhausted,
            "detached for reading more slowly than the app writes",
        ));
    }
    client.send(iottymux::reply_with(stream, output));
    Ok(())
}
