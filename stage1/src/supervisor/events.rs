//! Handles the engine's events: records them, and passes them on to clients.

use protocol::reply::Kind as Reply;
use protocol::{AppStatus, Empty, Limit};

use super::Supervisor;
use super::clients::ClientState;
use crate::engine::{Event, Stream, Task};
use crate::iottymux;

impl Supervisor {
    /// Handles one event. The bytes of an `Output` are at the front of `buffer`.
    pub(super) fn handle_event(&mut self, event: Event, buffer: &[u8]) {
        match event {
            Event::Started { task, pid } => self.handle_start(task, pid),
            Event::Output {
                task,
                stream,
                length,
            } => self.handle_output(task, stream, &buffer[..length]),
            Event::InputTaken(task) => self.resume_clients(task),
            Event::Updated(task, outcome) => {
                if let Some(client) = self.clients.in_state(ClientState::Update(task)).next() {
                    client.answer(match outcome {
                        Ok(()) => Reply::Done(Empty {}),
                        Err(failure) => Reply::Failure(failure),
                    });
                }
            }
            Event::Failed(task, failure) => {
                let last_reply = Reply::Failure(failure.clone());
                self.handle_end(task, &last_reply, |status| {
                    AppStatus::start_failed(status.id, failure)
                });
            }
            Event::Exited {
                task,
                code,
                exceeded,
                oom_kills,
                at,
            } => {
                self.handle_end(task, &Reply::Exit(code), |status| AppStatus {
                    oom_kills,
                    ..exited_status(status, code, exceeded, at)
                });
            }
            Event::PodBroken => {
                self.init_died = true;
                self.stop_at_once();
            }
        }
    }

    /// Takes requests again from the clients that were waiting for `task` to read their input.
    fn resume_clients(&mut self, task: Task) {
        self.taking_input.remove(&task);
        let mut resumed = Vec::new();
        for (token, client) in self.clients.connected_to(task) {
            if client.connection.paused {
                resumed.push(token);
            }
        }
        for token in resumed {
            self.handle_requests(token);
        }
    }

    fn handle_start(&mut self, task: Task, pid: i32) {
        let Some(app) = self.apps.get(task) else {
            // The task is an exec or a dial.
            for (_, client) in self.clients.connected_to(task) {
                client.connection.send(Reply::Done(Empty {}));
            }
            return;
        };

        app.status.pid = pid;
        app.status.started_at = protocol::now();
        app.record();
        let status = app.status.clone();
        self.publish_status(Some(task), &status);
    }

    fn handle_output(&mut self, task: Task, stream: Stream, output: &[u8]) {
        if let Some(app) = self.apps.get(task) {
            app.mux.log(stream, output);
            self.backlogs
                .publish(task, stream, output, &mut self.clients);
        }

        // The task waits for any of these clients that is behind.
        for (_, client) in self.clients.connected_to(task) {
            if let ClientState::Command { held, .. }
            | ClientState::Attach {
                held: Some(held), ..
            } = &mut client.state
            {
                client.connection.send(iottymux::reply_with(stream, output));
                if let Some(engine) = &mut self.engine
                    && client.connection.is_behind()
                {
                    engine.hold_output(task, true);
                    *held = true;
                }
            }
        }
        self.update_output_limit();
    }

    /// Records the end of a task if it is an app, and sends `last_reply` to its clients.
    fn handle_end(
        &mut self,
        task: Task,
        last_reply: &Reply,
        final_status: impl FnOnce(AppStatus) -> AppStatus,
    ) {
        self.taking_input.remove(&task);
        if let Some(status) = self.apps.finish_app(task, final_status) {
            self.publish_status(Some(task), &status);
        }
        for (_, client) in self.clients.connected_to(task) {
            client.answer(last_reply.clone());
        }
    }

    /// Sends an app's status to the watchers, and to the clients that wait for `task` to start.
    pub(super) fn publish_status(&mut self, task: Option<Task>, status: &AppStatus) {
        for client in self.clients.in_state(ClientState::Watch) {
            client.has_missed_status |= client.connection.is_behind();
            if !client.has_missed_status {
                client.connection.send(Reply::Status(status.clone()));
            }
        }

        let Some(task) = task else { return };
        let stdin = self.apps.get(task).is_some_and(|app| app.stdin);
        for client in self.clients.iter_mut() {
            if let ClientState::Start {
                task: awaited,
                then_attach,
            } = client.state
                && awaited == task
            {
                let reply = Reply::Status(status.clone());
                if then_attach && status.is_running() {
                    client.connection.send(reply);
                    client.state = ClientState::Attach {
                        task,
                        stdin,
                        held: Some(false),
                    };
                } else {
                    client.answer(reply);
                }
            }
        }
    }
}

/// Returns `status` with the app's exit added.
fn exited_status(status: AppStatus, code: i32, exceeded: Option<Limit>, at: i64) -> AppStatus {
    // A short program can exit before its start has been handled.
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
}
