//! The open connections, and what each is waiting for.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::num::NonZeroU64;
use std::os::unix::net::UnixListener;

use anyhow::{Context, Result, ensure};
use linux::poller::{Interest, Poller};
use protocol::reply;

use super::connection::Connection;
use crate::engine::Task;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// Its request has not come yet.
    Unknown,
    Watch,
    Start {
        task: Task,
        then_attach: bool,
    },
    Update(Task),
    /// An exec or a dial.
    Command {
        task: Task,
        /// Without one, the task is killed when its caller goes.
        handle: Option<NonZeroU64>,
        held: bool,
        killed: bool,
    },
    Attach {
        task: Task,
        stdin: bool,
        /// If the app is to wait for this client: whether it does now.
        held: Option<bool>,
    },
    /// Closed as soon as the last reply is out.
    Answered,
}

pub struct Client {
    pub connection: Connection,
    pub purpose: Purpose,
}

impl Client {
    pub fn answer(&mut self, last_reply: reply::Kind) {
        self.connection.send(last_reply);
        self.purpose = Purpose::Answered;
    }

    /// The task whose input and output this client is connected to.
    pub fn streams(&self) -> Option<Task> {
        match self.purpose {
            Purpose::Command { task, .. } | Purpose::Attach { task, .. } => Some(task),
            _ => None,
        }
    }

    fn is_finished(&self) -> bool {
        self.connection.broken
            || match self.purpose {
                Purpose::Answered => self.connection.backlog() == 0,
                Purpose::Command { .. } => false,
                _ => self.connection.ended,
            }
    }
}

pub struct Clients {
    by_token: BTreeMap<u64, Client>,
    last_token: u64,
}

impl Clients {
    pub fn after_token(last_token: u64) -> Self {
        Self {
            by_token: BTreeMap::new(),
            last_token,
        }
    }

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
                purpose: Purpose::Unknown,
            },
        );
        Ok(())
    }

    pub fn ready(&mut self, token: u64, readiness: Interest, scratch: &mut [u8]) {
        if let Some(client) = self.get(token) {
            client.connection.ready(readiness, scratch);
        }
    }

    pub fn get(&mut self, token: u64) -> Option<&mut Client> {
        self.by_token.get_mut(&token)
    }

    pub fn is_empty(&self) -> bool {
        self.by_token.is_empty()
    }

    /// Oldest first.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Client> {
        self.by_token.values_mut()
    }

    pub fn with(&mut self, purpose: Purpose) -> impl Iterator<Item = &mut Client> {
        self.iter_mut()
            .filter(move |client| client.purpose == purpose)
    }

    pub fn connected_to(&mut self, task: Task) -> impl Iterator<Item = (u64, &mut Client)> {
        let connected = self
            .by_token
            .iter_mut()
            .filter(move |(_, client)| client.streams() == Some(task));
        connected.map(|(token, client)| (*token, client))
    }

    pub fn command_with(&self, wanted: u64) -> Option<Task> {
        self.by_token
            .values()
            .find_map(|client| match client.purpose {
                Purpose::Command {
                    task,
                    handle: Some(handle),
                    ..
                } if handle.get() == wanted => Some(task),
                _ => None,
            })
    }

    pub fn sweep(&mut self, poller: &Poller) -> Result<()> {
        let finished: Vec<_> = self
            .by_token
            .iter()
            .filter(|(_, it)| it.is_finished())
            .map(|(token, _)| *token)
            .collect();
        for client in finished
            .iter()
            .filter_map(|token| self.by_token.remove(token))
        {
            client.connection.close(poller);
        }
        self.iter_mut()
            .try_for_each(|client| client.connection.watch(poller))
    }
}
