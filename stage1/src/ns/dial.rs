//! Connecting to a port on the pod's loopback, IPv4 first, without blocking.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;

use anyhow::Result;
use linux::poller::{Interest, Poller};
use protocol::error::{Code, ContextWithCode};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, connect, socket_with, sockopt};

use super::Slot;
use crate::engine::Task;

pub struct Dialing {
    task: Task,
    port: u16,
    socket: OwnedFd,
    /// Once IPv6 is being tried. This is the error worth telling: most pods have no IPv6.
    ipv4_error: Option<io::Error>,
}

impl Dialing {
    pub fn begin(task: Task, port: u16, poller: &Poller) -> Result<Self> {
        let (socket, ipv4_error) = match attempt(Ipv4Addr::LOCALHOST.into(), port) {
            Ok(socket) => (socket, None),
            Err(error) => match attempt(Ipv6Addr::LOCALHOST.into(), port) {
                Ok(socket) => (socket, Some(error)),
                Err(_) => return failed(port, error),
            },
        };
        poller.watch(&socket, Slot::Setup.token(task), Interest::EPOLLOUT)?;
        Ok(Self {
            task,
            port,
            socket,
            ipv4_error,
        })
    }

    /// The connected socket, or `None` if the other address is now being tried.
    pub fn ready(&mut self, poller: &Poller) -> Result<Option<OwnedFd>> {
        self.abandon(poller);
        let Err(error) = sockopt::socket_error(&self.socket)? else {
            sockopt::set_tcp_nodelay(&self.socket, true)?;
            return Ok(Some(self.socket.try_clone()?));
        };
        if let Some(ipv4_error) = self.ipv4_error.take() {
            return failed(self.port, ipv4_error);
        }
        let Ok(socket) = attempt(Ipv6Addr::LOCALHOST.into(), self.port) else {
            return failed(self.port, error.into());
        };
        poller.watch(&socket, Slot::Setup.token(self.task), Interest::EPOLLOUT)?;
        (self.socket, self.ipv4_error) = (socket, Some(error.into()));
        Ok(None)
    }

    pub fn abandon(&self, poller: &Poller) {
        poller.forget(&self.socket);
    }
}

fn attempt(address: IpAddr, port: u16) -> io::Result<OwnedFd> {
    let family = if address.is_ipv4() {
        AddressFamily::INET
    } else {
        AddressFamily::INET6
    };
    let socket = socket_with(
        family,
        SocketType::STREAM,
        SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
        None,
    )?;
    match connect(&socket, &SocketAddr::new(address, port)) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
        Err(error) => Err(error.into()),
    }
}

fn failed<T>(port: u16, cause: io::Error) -> Result<T> {
    Err(cause).context_with_code(Code::Unavailable, || {
        format!("connect to localhost:{port} in the pod")
    })
}
