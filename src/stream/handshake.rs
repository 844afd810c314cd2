//! The HTTP request that opens a session, and the choice of protocol in it.

use std::io::Cursor;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::net::TcpStream;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;

const MAX_HEAD: usize = 64 << 10;
const SPDY_VERSIONS: &str = "x-stream-protocol-version";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transport {
    Spdy {
        version: u8,
    },
    WebSocket {
        version: u8,
        base64: bool,
    },
    /// SPDY's bytes, in WebSocket messages.
    Tunnel,
}

impl Transport {
    /// Of Kubernetes' channel protocol. Resizing came with 3, exit codes with 4, and WebSocket's end of input with 5.
    pub fn version(self) -> u8 {
        match self {
            Self::Spdy { version } | Self::WebSocket { version, .. } => version,
            Self::Tunnel => 1,
        }
    }

    /// `name` is empty for a WebSocket client that offers none.
    fn named(name: &str, websocket: bool, forwarding: bool) -> Option<Self> {
        let channels = |version, base64| Self::WebSocket { version, base64 };
        Some(match (websocket, forwarding, name) {
            (false, true, "portforward.k8s.io") | (false, false, "channel.k8s.io") => {
                Self::Spdy { version: 1 }
            }
            (false, false, "v2.channel.k8s.io") => Self::Spdy { version: 2 },
            (false, false, "v3.channel.k8s.io") => Self::Spdy { version: 3 },
            (false, false, "v4.channel.k8s.io") => Self::Spdy { version: 4 },
            (true, true, "SPDY/3.1+portforward.k8s.io") => Self::Tunnel,
            (true, _, "") | (true, false, "channel.k8s.io") => channels(1, false),
            (true, false, "base64.channel.k8s.io") => channels(1, true),
            (true, _, "v4.channel.k8s.io") => channels(4, false),
            (true, _, "v4.base64.channel.k8s.io") => channels(4, true),
            (true, false, "v5.channel.k8s.io") => channels(5, false),
            _ => return None,
        })
    }
}

#[derive(Debug, PartialEq)]
pub enum Refusal {
    TooLong,
    NotFound,
    NoUpgrade,
    NoProtocolInCommon,
}

impl Refusal {
    pub fn response(&self) -> String {
        let (status, why) = match self {
            Self::TooLong => (
                "431 Request Header Fields Too Large",
                "the request's head is longer than 64 KiB",
            ),
            Self::NotFound => ("404 Not Found", "this URL is unknown, used or expired"),
            Self::NoUpgrade => (
                "400 Bad Request",
                "upgrade to WebSocket, or to SPDY/3.1 with X-Stream-Protocol-Version",
            ),
            Self::NoProtocolInCommon => (
                "403 Forbidden",
                "none of the stream protocols on offer is supported",
            ),
        };
        format!(
            "HTTP/1.1 {status}\r\nContent-Type: text/plain\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{why}",
            why.len()
        )
    }
}

pub struct Request {
    path: String,
    /// With lower-case names.
    headers: Vec<(String, String)>,
    /// What came after the head belongs to the session.
    early: Vec<u8>,
}

impl Request {
    /// `None` for what is no HTTP.
    pub async fn read(socket: &mut (impl AsyncRead + Unpin)) -> Option<Result<Self, Refusal>> {
        let mut received = Vec::with_capacity(1024);
        while received.len() < MAX_HEAD && socket.read_buf(&mut received).await.ok()? > 0 {
            let mut headers = [httparse::EMPTY_HEADER; 128];
            let mut head = httparse::Request::new(&mut headers);
            if let httparse::Status::Complete(length) = head.parse(&received).ok()? {
                let header = |it: &httparse::Header<'_>| {
                    (
                        it.name.to_ascii_lowercase(),
                        String::from_utf8_lossy(it.value).into(),
                    )
                };
                return Some(Ok(Self {
                    path: head.path?.into(),
                    headers: head.headers.iter().map(header).collect(),
                    early: received[length..].into(),
                }));
            }
        }
        (received.len() >= MAX_HEAD).then_some(Err(Refusal::TooLong))
    }

    pub fn token(&self) -> Option<&str> {
        self.path.split('?').next()?.rsplit('/').next()
    }

    /// The client's first choice that we know, and the response that says so.
    pub fn negotiate(&self, forwarding: bool) -> Result<(Transport, String), Refusal> {
        let upgrades_to = |protocol: &str| {
            self.values("upgrade")
                .any(|it| it.eq_ignore_ascii_case(protocol))
        };
        let key = self
            .values("sec-websocket-key")
            .next()
            .filter(|_| upgrades_to("websocket"));
        let mut offers: Vec<_> = self
            .values(if key.is_some() {
                "sec-websocket-protocol"
            } else {
                SPDY_VERSIONS
            })
            .collect();
        match key {
            Some(_) if offers.is_empty() => offers.push(""),
            None if offers.is_empty() || !upgrades_to("SPDY/3.1") => {
                return Err(Refusal::NoUpgrade);
            }
            _ => {}
        }
        let known = offers
            .into_iter()
            .find_map(|name| Some((name, Transport::named(name, key.is_some(), forwarding)?)));
        let (name, transport) = known.ok_or(Refusal::NoProtocolInCommon)?;
        let headers = match key.map(|key| derive_accept_key(key.as_bytes())) {
            None => format!("Upgrade: SPDY/3.1\r\nX-Stream-Protocol-Version: {name}"),
            Some(accept) if name.is_empty() => {
                format!("Upgrade: websocket\r\nSec-WebSocket-Accept: {accept}")
            }
            Some(accept) => {
                format!(
                    "Upgrade: websocket\r\nSec-WebSocket-Accept: {accept}\r\nSec-WebSocket-Protocol: {name}"
                )
            }
        };
        Ok((
            transport,
            format!("HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\n{headers}\r\n\r\n"),
        ))
    }

    pub fn into_connection(self, socket: TcpStream) -> impl AsyncRead + AsyncWrite + Unpin {
        let (reading, writing) = socket.into_split();
        tokio::io::join(Cursor::new(self.early).chain(reading), writing)
    }

    /// A header may be repeated, and each may be a list.
    fn values(&self, name: &'static str) -> impl Iterator<Item = &str> {
        let lists = self.headers.iter().filter(move |(it, _)| it == name);
        lists
            .flat_map(|(_, list)| list.split(','))
            .map(str::trim)
            .filter(|value| !value.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn choice(headers: &str) -> Result<Transport, Refusal> {
        let text = format!("POST /exec/token?x=1 HTTP/1.1\r\n{headers}\r\n\r\nearly");
        let request = Request::read(&mut text.as_bytes()).await.unwrap()?;
        assert_eq!(
            (request.token(), &request.early[..]),
            (Some("token"), &b"early"[..])
        );
        request.negotiate(false).map(|(transport, _)| transport)
    }

    #[tokio::test]
    async fn the_clients_first_known_offer_wins() {
        let spdy = "Upgrade: SPDY/3.1\r\nX-Stream-Protocol-Version: v5.channel.k8s.io";
        let more = "\r\nx-stream-protocol-version: v9, v4.channel.k8s.io,channel.k8s.io";
        assert_eq!(
            choice(&format!("{spdy}{more}")).await,
            Ok(Transport::Spdy { version: 4 })
        );
        assert_eq!(choice(spdy).await, Err(Refusal::NoProtocolInCommon));
        assert_eq!(choice("Upgrade: SPDY/3.1").await, Err(Refusal::NoUpgrade));
        assert_eq!(
            choice("Upgrade: WebSocket\r\nSec-WebSocket-Key: a").await,
            Ok(Transport::WebSocket {
                version: 1,
                base64: false
            })
        );
    }
}
