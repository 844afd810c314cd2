//! The server for exec, attach and port-forward.
//!
//! A CRI call only hands out a URL. Whoever opens it gets a session over SPDY or WebSocket, each of which yields the
//! one [`Stream`](channel::Stream) type, so `command` and `forward` serve both. Nothing here has flow control of its own
//! or an unbounded queue: a slow end holds up the other through TCP.

mod channel;
mod command;
mod forward;
mod handshake;
mod spdy;
mod stopping;
mod tickets;
mod websocket;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
pub use command::Wanted;
use futures_util::future::Either;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::time::timeout;

use self::channel::{Opened, Outgoing};
use self::handshake::{Refusal, Request, Transport};
pub use self::spdy::fuzz as fuzz_spdy;
use self::stopping::Stopping;
use self::tickets::Tickets;
use crate::pod::{App, Pod};
use crate::rootless::Rootless;
use crate::support::text;

/// For a client to say what it wants, and to open the streams for it.
const SETUP_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a port-forward's last errors get to reach its client, when the daemon stops.
const LAST_ERRORS: Duration = Duration::from_millis(200);

pub enum Purpose {
    Exec(Arc<App>, Vec<String>, Wanted),
    Attach(Arc<App>, Wanted),
    /// The ports matter to plain WebSocket clients alone; the others name one for each connection.
    Forward(Arc<Pod>, Vec<u16>),
}

pub struct Server {
    address: SocketAddr,
    tickets: Tickets<Purpose>,
    stopping: Stopping,
}

impl Server {
    /// Without root, a client may be on the real network or in the pods' own, so both get the same address.
    pub async fn start(address: SocketAddr, rootless: Option<&Rootless>) -> Result<Arc<Self>> {
        let listener = TcpListener::bind(address)
            .await
            .with_context(|| format!("listen for streams on {address}"))?;
        let server = Arc::new(Self {
            address: listener.local_addr()?,
            tickets: Tickets::default(),
            stopping: Stopping::default(),
        });
        if let Some(rootless) = rootless.filter(|_| address.ip().is_loopback()) {
            let inner = rootless
                .in_network(|| Ok(std::net::TcpListener::bind(server.address)?))
                .context("listen for streams among the pods")?;
            inner.set_nonblocking(true)?;
            tokio::spawn(server.clone().accept(TcpListener::from_std(inner)?));
        }
        tokio::spawn(server.clone().accept(listener));
        Ok(server)
    }

    /// The URL, which is the only credential. It works once, within a minute.
    pub fn offer(&self, purpose: Purpose) -> Result<String> {
        let verb = match purpose {
            Purpose::Exec(..) => "exec",
            Purpose::Attach(..) => "attach",
            Purpose::Forward(..) => "portforward",
        };
        Ok(format!(
            "http://{}/{verb}/{}",
            self.address,
            self.tickets.issue(purpose)?
        ))
    }

    /// Ends every session with an error. The commands run on.
    pub async fn stop(&self) {
        self.stopping.stop().await;
    }

    async fn accept(self: Arc<Self>, listener: TcpListener) {
        loop {
            match listener.accept().await {
                Ok((socket, _)) => {
                    let server = self.clone();
                    tokio::spawn(async move {
                        server
                            .serve(socket)
                            .await
                            .unwrap_or_else(|error| report(&error))
                    });
                }
                Err(cause) => {
                    tracing::warn!("accept a stream: {cause}");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }

    async fn serve(&self, mut socket: TcpStream) -> Result<()> {
        socket.set_nodelay(true)?;
        rustix::net::sockopt::set_socket_keepalive(&socket, true)?;
        // Anyone on the node can connect, so those without a ticket are not worth a line in the log.
        let Ok(Some(request)) = timeout(SETUP_TIMEOUT, Request::read(&mut socket)).await else {
            return Ok(());
        };
        let ((purpose, transport, response), request) =
            match request.and_then(|request| Ok((self.admit(&request)?, request))) {
                Ok(admitted) => admitted,
                Err(refusal) => {
                    let _ = socket.write_all(refusal.response().as_bytes()).await;
                    return Ok(());
                }
            };
        let _session = self.stopping.hold_up();
        socket
            .write_all(response.as_bytes())
            .await
            .context("accept a stream")?;
        converse(
            request.into_connection(socket),
            transport,
            purpose,
            &self.stopping,
        )
        .await
    }

    fn admit(&self, request: &Request) -> Result<(Purpose, Transport, String), Refusal> {
        let purpose = request
            .token()
            .and_then(|token| self.tickets.redeem(token))
            .ok_or(Refusal::NotFound)?;
        let (transport, response) = request.negotiate(matches!(purpose, Purpose::Forward(..)))?;
        Ok((purpose, transport, response))
    }
}

async fn converse(
    connection: impl AsyncRead + AsyncWrite + Unpin,
    transport: Transport,
    purpose: Purpose,
    stopping: &Stopping,
) -> Result<()> {
    let (link, wire) = channel::link();
    let (opened, carry) = if let Transport::WebSocket { base64, version } = transport {
        let count = if let Purpose::Forward(_, ports) = &purpose {
            2 * ports.len()
        } else {
            command::CHANNELS
        };
        let (streams, inlets) = link.numbered(count);
        (
            Opened::Numbered(streams),
            Either::Left(websocket::carry(connection, wire, inlets, base64, version)),
        )
    } else {
        let (listener, arrivals) = mpsc::channel(1);
        let carry = async {
            if transport == Transport::Tunnel {
                websocket::tunnel(connection, |inner| spdy::carry(inner, wire, listener)).await
            } else {
                spdy::carry(connection, wire, listener).await
            }
        };
        (Opened::Named(arrivals), Either::Right(carry))
    };
    let work = async {
        let (is_forward, version) = (matches!(purpose, Purpose::Forward(..)), transport.version());
        match (purpose, opened) {
            (Purpose::Forward(pod, ports), Opened::Numbered(streams)) => {
                forward::listed_ports(&pod, &ports, streams, stopping).await
            }
            (Purpose::Forward(pod, _), Opened::Named(arrivals)) => {
                forward::on_demand(&pod, arrivals, stopping).await
            }
            (Purpose::Exec(app, args, wanted), opened) => {
                // In a task of its own, which is still there to kill the command once its client has gone.
                let stopping = stopping.clone();
                tokio::spawn(async move {
                    command::run(&app, Some(args), wanted, opened, version, &stopping).await
                })
                .await?
            }
            (Purpose::Attach(app, wanted), opened) => {
                command::run(&app, None, wanted, opened, version, stopping).await
            }
        }
        link.send(Outgoing::Close).await;
        if is_forward && stopping.has_begun() {
            // An idle client has no stream for an error and never hangs up. It reports the lost connection as one.
            tokio::time::sleep(LAST_ERRORS).await;
            return Ok(());
        }
        std::future::pending().await
    };
    // When the client goes, an attach or a port-forward is dropped, and so ended.
    tokio::select! {
        done = carry => done,
        done = work => done,
    }
}

fn report(error: &anyhow::Error) {
    tracing::warn!("{}", text::printable(&format!("{error:#}")));
}
