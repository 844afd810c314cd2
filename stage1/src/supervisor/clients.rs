//! Tracks the open connections, and what each is waiting for.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::num::NonZeroU64;
use std::ops::Range;
use std::os::unix::net::UnixListener;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use linux::poller::{Interest, Poller};
use protocol::error::warn;
use protocol::reply;

use super::connection::Connection;
use super::limits::{MAX_CONNECTIONS, Quotas};
use crate::engine::Task;

const ACCEPT_PAUSE: Duration = Duration::from_millis(200);

/// What a client is waiting for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ClientState {
    /// Its request has not come yet.
    New,
    /// It is sent every change of an app's status.
    Watch,
    /// It waits for an app to start, and may then be attached to it.
    Start { task: Task, then_attach: bool },
    /// It waits for an app's limits to be updated, or for the pod to be resized.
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
    /// Its last reply has been decided on, and it only waits to be closed.
    Answered,
}

/// The part of an app's backlog that an attached client has yet to be sent.
pub struct UnreadOutput {
    pub task: Task,
    pub positions: Range<u64>,
}

/// One connection, which carries one call.
pub struct Client {
    pub connection: Connection,
    pub state: ClientState,
    pub unread: Option<UnreadOutput>,
    /// The reply that ends the call, while it waits behind unread output.
    last_reply: Option<reply::Kind>,
    /// Whether this watcher was not sent a status, because it was behind.
    pub has_missed_status: bool,
}

impl Client {
    fn new(connection: Connection) -> Self {
        Self {
            connection,
            state: ClientState::New,
            unread: None,
            last_reply: None,
            has_missed_status: false,
        }
    }

    /// Ends the call with `last_reply`, which follows any output that is still unread.
    pub fn answer(&mut self, last_reply: reply::Kind) {
        self.state = ClientState::Answered;
        self.connection.ignore_requests();
        self.last_reply = Some(last_reply);
        if self.unread.is_none() {
            self.finish_reading();
        }
    }

    /// Notes that no output is unread, and sends the last reply if it was waiting for that.
    pub fn finish_reading(&mut self) {
        self.unread = None;
        if let Some(last_reply) = self.last_reply.take() {
            self.connection.send(last_reply);
        }
    }

    /// Returns where this client is in the backlog of `task`, if it has unread output there.
    pub fn position_in(&self, task: Task) -> Option<u64> {
        match &self.unread {
            Some(unread) if unread.task == task => Some(unread.positions.start),
            _ => None,
        }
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

    fn has_sent_last_reply(&self) -> bool {
        self.state == ClientState::Answered && self.unread.is_none() && !self.connection.is_behind()
    }

    fn is_finished(&self) -> bool {
        if self.connection.broken {
            return true;
        }
        match self.state {
            // Output that is still in the socket counts against the pod's memory, so a stream keeps
            // its permits until the client hangs up.
            ClientState::Answered if self.connection.is_stream() && !self.connection.ended => false,
            ClientState::Answered => self.has_sent_last_reply(),
            ClientState::Command { .. } => false,
            _ => self.connection.ended,
        }
    }
}

/// The open connections, by their tokens in the poller.
pub struct Clients {
    by_token: BTreeMap<u64, Client>,
    last_token: u64,
    /// When to try again, after a connection could not be accepted.
    accept_again_at: Option<Instant>,
    pub quotas: Quotas,
}

impl Clients {
    /// Returns an empty set, whose clients will get tokens above `last_token`.
    pub fn after_token(last_token: u64) -> Self {
        Self {
            by_token: BTreeMap::new(),
            last_token,
            accept_again_at: None,
            quotas: Quotas::new(),
        }
    }

    /// Returns whether another connection may be accepted.
    pub fn may_accept(&self) -> bool {
        self.by_token.len() < MAX_CONNECTIONS && self.accept_pause_left().is_none()
    }

    /// Returns what is left of the pause that follows a failed accept.
    pub fn accept_pause_left(&self) -> Option<Duration> {
        self.accept_again_at?.checked_duration_since(Instant::now())
    }

    /// Accepts one connection, if any is waiting. Only this process's own user may connect.
    pub fn accept(&mut self, listener: &UnixListener) -> Result<()> {
        let socket = match listener.accept() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
            Err(error) => {
                // The connection is still waiting, so without a pause this would spin.
                self.accept_again_at = Some(Instant::now() + ACCEPT_PAUSE);
                return Err(error).context("accept a connection");
            }
            Ok((socket, _)) => socket,
        };
        let peer = rustix::net::sockopt::socket_peercred(&socket)?.uid;
        ensure!(
            peer == rustix::process::geteuid(),
            "refused a connection from user {}",
            peer.as_raw()
        );

        self.last_token += 1;
        let connection = Connection::new(socket, self.last_token, self.quotas.clone())?;
        self.by_token
            .insert(self.last_token, Client::new(connection));
        Ok(())
    }

    /// Reads from or writes to a client's socket, as far as it is ready.
    pub fn handle_readiness(&mut self, token: u64, readiness: Interest, scratch: &mut [u8]) {
        if let Some(client) = self.get(token) {
            client.connection.handle_readiness(readiness, scratch);
        }
    }

    /// Returns the client with this token, unless it has been closed.
    pub fn get(&mut self, token: u64) -> Option<&mut Client> {
        self.by_token.get_mut(&token)
    }

    /// Returns whether no connection is open.
    pub fn is_empty(&self) -> bool {
        self.by_token.is_empty()
    }

    /// Returns the clients, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = &Client> {
        self.by_token.values()
    }

    /// Returns the clients, oldest first.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Client> {
        self.by_token.values_mut()
    }

    /// Returns the clients that wait for the same thing.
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
    /// Returns true if that has broken a connection, whose departure must then be handled.
    pub fn close_finished_and_watch(&mut self, poller: &Poller) -> bool {
        for client in self.iter_mut() {
            client.connection.release_long_request_permit();
            if client.connection.is_stream() && client.has_sent_last_reply() {
                client.connection.end_replies();
            }
        }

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

        // A pod at its memory limit may be unable to watch a socket. That costs only this client.
        let mut has_broken_any = false;
        for client in self.iter_mut() {
            if let Err(error) = client.connection.watch(poller) {
                warn(&error);
                client.connection.broken = true;
                has_broken_any = true;
            }
        }
        has_broken_any
    }
}
