//! Passes an app's output on to the attached clients that the app does not wait for.

use std::collections::BTreeMap;

use protocol::reply::Kind as Reply;
use protocol::{Code, Failure};

use super::clients::{Client, ClientState, Clients, UnreadOutput};
use super::limits::MAX_ATTACH_BACKLOG;
use crate::engine::{Stream, Task};
use crate::iottymux::{self, Backlog};

/// The backlog of each app that has a client with unread output. The app may have exited.
#[derive(Default)]
pub struct Backlogs(BTreeMap<Task, Backlog>);

impl Backlogs {
    /// Sends `output` to the clients that are attached to `task`, or keeps it for those that are
    /// behind.
    pub fn publish(&mut self, task: Task, stream: Stream, output: &[u8], clients: &mut Clients) {
        let is_reader = |client: &Client| match client.state {
            ClientState::Attach {
                task: attached_to,
                held: None,
                ..
            } => attached_to == task,
            _ => false,
        };
        if !clients.iter().any(is_reader) {
            return;
        }

        let positions = self.0.entry(task).or_default().add(stream, output);
        for client in clients.iter_mut().filter(|client| is_reader(client)) {
            let unread = client.unread.get_or_insert(UnreadOutput {
                task,
                positions: positions.clone(),
            });
            unread.positions.end = positions.end;
        }

        self.send_unread(clients);
        while self.0.values().map(Backlog::size).sum::<usize>() > MAX_ATTACH_BACKLOG {
            self.detach_slowest(clients);
            self.drop_what_is_read(clients);
        }
    }

    /// Sends each client as much of its unread output as its socket takes.
    pub fn send_unread(&mut self, clients: &mut Clients) {
        if self.0.is_empty() {
            return;
        }
        for client in clients.iter_mut() {
            self.send_unread_to(client);
        }
        self.drop_what_is_read(clients);
    }

    fn send_unread_to(&self, client: &mut Client) {
        let Some(UnreadOutput { task, positions }) = &mut client.unread else {
            return;
        };
        let connection = &mut client.connection;
        while !connection.is_behind()
            && let Some(backlog) = self.0.get(task)
            && let Some((stream, bytes)) = backlog.get(positions, connection.buffer_size())
        {
            connection.send(iottymux::reply_with(stream, bytes));
            positions.start += bytes.len() as u64;
        }
        if positions.is_empty() {
            client.finish_reading();
        }
    }

    fn drop_what_is_read(&mut self, clients: &Clients) {
        self.0.retain(|task, backlog| {
            let Some(position) = oldest_unread(*task, clients) else {
                return false;
            };
            backlog.drop_before(position);
            true
        });
    }

    /// Detaches the clients that are furthest behind in the largest backlog. They get an error,
    /// rather than a stream with a gap.
    fn detach_slowest(&self, clients: &mut Clients) {
        let Some((&task, _)) = self.0.iter().max_by_key(|(_, backlog)| backlog.size()) else {
            return;
        };
        let Some(oldest) = oldest_unread(task, clients) else {
            return;
        };
        for client in clients.iter_mut() {
            if client.position_in(task) == Some(oldest) {
                client.unread = None;
                client.answer(Reply::Failure(Failure::new(
                    Code::ResourceExhausted,
                    "detached for reading more slowly than the app writes",
                )));
            }
        }
    }
}

/// Returns the first position in the backlog of `task` that any client still needs.
fn oldest_unread(task: Task, clients: &Clients) -> Option<u64> {
    clients
        .iter()
        .filter_map(|client| client.position_in(task))
        .min()
}
