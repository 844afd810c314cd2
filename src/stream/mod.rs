//! The server for exec, attach and port-forward.
//!
//! A CRI call only hands out a URL. Whoever opens it gets a session over SPDY or WebSocket. Both
//! transports yield the same [`Stream`](channel::Stream) type, so `command` and `forward` serve
//! both. Nothing here has flow control of its own or an unbounded queue: a slow end holds up the
//! other through TCP.

mod channel;
mod command;
mod forward;
mod handshake;
mod sizes;
mod spdy;
mod stopping;
mod tokens;
mod websocket;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
pub use command::WantedStreams;
use futures_util::future::Either;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::time::timeout;

use self::channel::{Link, NewStream, Opened, Outgoing, TransportEnd};
use self::handshake::{Refusal, Request, Transport};
pub use self::spdy::fuzz as fuzz_spdy;
use self::stopping::Stopping;
use self::tokens::StreamTokens;
use crate::pod::{App, Pod};
use crate::rootless::Rootless;
use crate::support::text;

/// How long a client gets to send its request, and then again to open its streams.
const SETUP_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a port-forward's last errors get to reach its client, when the daemon stops.
const FINAL_ERRORS_DELAY: Duration = Duration::from_millis(200);

/// The session that a streaming URL stands for.
pub enum StreamRequest {
    /// Runs this command line in the app.
    Exec(Arc<App>, Vec<String>, WantedStreams),
    Attach(Arc<App>, WantedStreams),
    /// Forwards connections into the pod. Only plain WebSocket clients use the list of ports. The
    /// others name a port for each connection.
    Forward(Arc<Pod>, Vec<u16>),
}

/// Hands out streaming URLs, and serves the clients that open them.
pub struct Server {
    address: SocketAddr,
    tokens: StreamTokens<StreamRequest>,
    stopping: Stopping,
}

impl Server {
    /// Starts to listen on `address`. Without root, a client may be on the real network or on the
    /// pods', so the server listens on a loopback address in both.
    pub async fn start(address: SocketAddr, rootless: Option<&Rootless>) -> Result<Arc<Self>> {
        let listener = TcpListener::bind(address)
            .await
            .with_context(|| format!("listen for streams on {address}"))?;
        let server = Arc::new(Self {
            address: listener.local_addr()?,
            tokens: StreamTokens::default(),
            stopping: Stopping::default(),
        });

        if let Some(rootless) = rootless
            && address.ip().is_loopback()
        {
            let inner = rootless
                .in_network(|| Ok(std::net::TcpListener::bind(server.address)?))
                .context("listen for streams among the pods")?;
            inner.set_nonblocking(true)?;
            tokio::spawn(server.clone().accept(TcpListener::from_std(inner)?));
        }
        tokio::spawn(server.clone().accept(listener));
        Ok(server)
    }

    /// Returns a URL for a session. The URL is the only credential. It works once, within a minute.
    pub fn url_for(&self, asked: StreamRequest) -> Result<String> {
        let verb = match asked {
            StreamRequest::Exec(..) => "exec",
            StreamRequest::Attach(..) => "attach",
            StreamRequest::Forward(..) => "portforward",
        };
        let token = self.tokens.issue(asked)?;
        Ok(format!("http://{}/{verb}/{token}", self.address))
    }

    /// Ends every session with an error. The sessions' commands keep running.
    pub async fn stop(&self) {
        self.stopping.stop().await;
    }

    async fn accept(self: Arc<Self>, listener: TcpListener) {
        loop {
            match listener.accept().await {
                Ok((socket, _)) => {
                    let server = self.clone();
                    tokio::spawn(async move {
                        if let Err(error) = server.serve(socket).await {
                            log_error(&error);
                        }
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

        // A client without a valid token is not logged, because anyone on the node can connect.
        let Ok(Some(request)) = timeout(SETUP_TIMEOUT, Request::read(&mut socket)).await else {
            return Ok(());
        };
        let admitted = match request.and_then(|request| self.admit(request)) {
            Ok(admitted) => admitted,
            Err(refusal) => {
                let _ = socket.write_all(refusal.response().as_bytes()).await;
                return Ok(());
            }
        };
        let Admitted {
            asked,
            transport,
            response,
            request,
        } = admitted;

        let _session = self.stopping.track_session();
        socket
            .write_all(response.as_bytes())
            .await
            .context("accept a stream")?;
        let connection = request.into_connection(socket);
        relay(connection, transport, asked, &self.stopping).await
    }

    /// Uses up the request's token, and chooses a protocol.
    fn admit(&self, request: Request) -> Result<Admitted, Refusal> {
        let token = request.token().ok_or(Refusal::NotFound)?;
        let asked = self.tokens.redeem(token).ok_or(Refusal::NotFound)?;
        let (transport, response) =
            request.negotiate(matches!(asked, StreamRequest::Forward(..)))?;
        Ok(Admitted {
            asked,
            transport,
            response,
            request,
        })
    }
}

/// A request that has a valid token and a protocol in common with the server.
struct Admitted {
    asked: StreamRequest,
    transport: Transport,
    /// The HTTP response that accepts the request.
    response: String,
    request: Request,
}

/// Runs a transport and its session side by side, until either ends.
async fn relay(
    connection: impl AsyncRead + AsyncWrite + Unpin,
    transport: Transport,
    asked: StreamRequest,
    stopping: &Stopping,
) -> Result<()> {
    let (link, end) = channel::link();
    let (opened, serving) = if let Transport::WebSocket { base64, version } = transport {
        let count = match &asked {
            StreamRequest::Forward(_, ports) => 2 * ports.len(),
            StreamRequest::Exec(..) | StreamRequest::Attach(..) => command::CHANNELS,
        };
        let (streams, feeders) = link.numbered(count);
        let serving = websocket::serve(connection, end, feeders, base64, version);
        (Opened::Numbered(streams), Either::Left(serving))
    } else {
        let (listener, new_streams) = mpsc::channel(1);
        let serving = serve_spdy(connection, transport, end, listener);
        (Opened::Named(new_streams), Either::Right(serving))
    };

    // When the client disconnects, the session is dropped. That ends an attach or a port-forward.
    tokio::select! {
        done = serving => done,
        done = run_session(asked, opened, transport.version(), &link, stopping) => done,
    }
}

/// Speaks SPDY, either on the connection itself or inside WebSocket messages.
async fn serve_spdy(
    connection: impl AsyncRead + AsyncWrite + Unpin,
    transport: Transport,
    end: TransportEnd,
    listener: mpsc::Sender<NewStream>,
) -> Result<()> {
    if transport == Transport::Tunnel {
        websocket::tunnel(connection, |inner| spdy::serve(inner, end, listener)).await
    } else {
        spdy::serve(connection, end, listener).await
    }
}

/// Does the session's work, and asks the transport to close. After that it usually never returns,
/// so that the transport can wait for the client to hang up.
async fn run_session(
    asked: StreamRequest,
    opened: Opened,
    version: u8,
    link: &Link,
    stopping: &Stopping,
) -> Result<()> {
    let is_forward = matches!(asked, StreamRequest::Forward(..));
    match (asked, opened) {
        (StreamRequest::Forward(pod, ports), Opened::Numbered(streams)) => {
            forward::listed_ports(&pod, &ports, streams, stopping).await
        }
        (StreamRequest::Forward(pod, _), Opened::Named(new_streams)) => {
            forward::on_demand(&pod, new_streams, stopping).await
        }
        (StreamRequest::Exec(app, args, wanted), opened) => {
            // An exec has a task of its own, which survives to kill the command once its client
            // has gone.
            let stopping = stopping.clone();
            tokio::spawn(async move {
                command::run(&app, Some(args), wanted, opened, version, &stopping).await
            })
            .await?
        }
        (StreamRequest::Attach(app, wanted), opened) => {
            command::run(&app, None, wanted, opened, version, stopping).await
        }
    }

    link.send(Outgoing::Close).await;
    if is_forward && stopping.has_begun() {
        // Drop the connection, which the client reports as an error. An idle client has no stream
        // on which to receive one, and never hangs up.
        tokio::time::sleep(FINAL_ERRORS_DELAY).await;
        return Ok(());
    }
    std::future::pending().await
}

fn log_error(error: &anyhow::Error) {
    tracing::warn!("{}", text::printable(&format!("{error:#}")));
}
