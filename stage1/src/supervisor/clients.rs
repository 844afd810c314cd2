//! Tracks the open connections, and what each is waiting for.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::num::NonZeroU64;
use std::os::unix::net::UnixListener;

use anyhow::{Context, Result, ensure};
use linux::poller::{Interest, Poller};
use protocol::reply;

use super::connection::Connection;
use crate::engine::Task;

/// What a client is waiting for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ClientState {
    /// Its request has not come yet.
    New,
    /// It is sent every change of an app's status.
    Watch,
    /// It waits for an app to start, and may then be attached to it.
    Start { task: Task, then_attach: bool },
    /// It waits for an app's limits to be updated.
    Update(Task),
    /// It is connected to an exec or a dial.
    Command {
        task: Task,
        /// The number by which the task can be killed. Without one, the task is killed when its
        /// client goes.
        handle: Option<NonZeroU64>,
        /// Whether the task's output is held until this client catches up.
        held: bool,
        /// Whether the task has been killed because its client has gone.
        killed: bool,
    },
    /// It is attached to an app.
    Attach {
        task: Task,
        /// Whether the client may write to the app's input.
        stdin: bool,
        /// Whether the app's output is held until this client catches up. This is `None` if the app
        /// never waits for this client.
        held: Option<bool>,
    },
    /// It is closed as soon as its last reply has been sent.
    Answered,
}

/// One connection, which carries one call.
pub struct Client {
    pub connection: Connection,
    pub state: ClientState,
}

impl Client {
    /// Sends the reply that ends the call.
    pub fn answer(&mut self, last_reply: reply::Kind) {
        self.connection.send(last_reply);
        self.state = ClientState::Answered;
    }

    /// Returns the task whose input and output this client is connected to.
    pub fn connected_task(&self) -> Option<Task> {
        match self.state {
            ClientState::Command { task, .. } | ClientState::Attach { task, .. } => Some(task),
            _ => None,
        }
    }

    /// Returns whether the client has hung up, or its connection has failed.
    pub fn is_gone(&self) -> bool {
        self.connection.ended || self.connection.broken
    }

    fn is_finished(&self) -> bool {
        if self.connection.broken {
            return true;
        }
        match self.state {
            ClientState::Answered => self.connection.backlog() == 0,
            ClientState::Command { .. } => false,
            _ => self.connection.ended,
        }
    }
}

/// The open connections, by their tokens in the poller.
pub struct Clients {
    by_token: BTreeMap<u64, Client>,
    last_token: u64,
}

impl Clients {
    /// Returns an empty set, whose clients will get tokens above `last_token`.
    pub fn after_token(last_token: u64) -> Self {
        Self {
            by_token: BTreeMap::new(),
            last_token,
        }
    }

    /// Accepts one connection, if any is waiting. Only this process's own user may connect.
    pub fn accept(&mut self, listener: &UnixListener) -> Result<()> {
        let socket = match listener.accept() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
            accepted => accepted.context("accept a connection")?.0,
        };
        let peer = rustix::net::sockopt::socket_peercred(&socket)?.uid;
        ensure!(
            peer == rustix::process::geteuid(),
            "refused a connection from user {}",
            peer.as_raw()
        );

        self.last_token += 1;
        let connection = Connection::new(socket, self.last_token)?;
        self.by_token.insert(
            self.last_token,
            Client {
                connection,
                state: ClientState::New,
            },
        );
        Ok(())
    }

    pub fn handle_readiness(&mut self, token: u64, readiness: Interest, scratch: &mut [u8]) {
        if let Some(client) = self.get(token) {
            client.connection.handle_readiness(readiness, scratch);
        }
    }

    pub fn get(&mut self, token: u64) -> Option<&mut Client> {
        self.by_token.get_mut(&token)
    }

    pub fn is_empty(&self) -> bool {
        self.by_token.is_empty()
    }

    /// Returns the clients, oldest first.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Client> {
        self.by_token.values_mut()
    }

    pub fn in_state(&mut self, state: ClientState) -> impl Iterator<Item = &mut Client> {
        self.iter_mut().filter(move |client| client.state == state)
    }

    /// Returns the clients that are connected to the input and output of `task`, with their tokens.
    pub fn connected_to(&mut self, task: Task) -> impl Iterator<Item = (u64, &mut Client)> {
        let connected = self
            .by_token
            .iter_mut()
            .filter(move |(_, client)| client.connected_task() == Some(task));
        connected.map(|(token, client)| (*token, client))
    }

    /// Returns the task of the exec that was given the handle `wanted`.
    pub fn command_with_handle(&self, wanted: u64) -> Option<Task> {
        for client in self.by_token.values() {
            if let ClientState::Command {
                task,
                handle: Some(handle),
                ..
            } = client.state
                && handle.get() == wanted
            {
                return Some(task);
            }
        }
        None
    }

    /// Closes the connections that are finished, and tells the poller what the others wait for.
    pub fn close_finished_and_watch(&mut self, poller: &Poller) -> Result<()> {
        let finished: Vec<_> = self
            .by_token
            .iter()
            .filter(|(_, client)| client.is_finished())
            .map(|(token, _)| *token)
            .collect();
        for token in finished {
            if let Some(client) = self.by_token.remove(&token) {
                client.connection.close(poller);
            }
        }

        for client in self.iter_mut() {
            client.connection.watch(poller)?;
        }
        Ok(())
    }
}
