//! Reads the HTTP request that opens a session, and chooses a protocol from those that it offers.

use std::io::Cursor;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::net::TcpStream;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;

const MAX_HEAD: usize = 64 << 10;
const SPDY_VERSIONS: &str = "x-stream-protocol-version";

/// The protocol that a session runs over.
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
    /// Returns the version of Kubernetes' channel protocol. Version 3 added resizing, 4 added exit
    /// codes, and 5 added the end of input over WebSocket.
    pub fn version(self) -> u8 {
        match self {
            Self::Spdy { version } | Self::WebSocket { version, .. } => version,
            Self::Tunnel => 1,
        }
    }

    /// Looks up a protocol that a SPDY client offers.
    fn for_spdy(name: &str, forwarding: bool) -> Option<Self> {
        let version = match name {
            "portforward.k8s.io" if forwarding => 1,
            _ if forwarding => return None,
            "channel.k8s.io" => 1,
            "v2.channel.k8s.io" => 2,
            "v3.channel.k8s.io" => 3,
            "v4.channel.k8s.io" => 4,
            _ => return None,
        };
        Some(Self::Spdy { version })
    }

    /// Looks up a protocol that a WebSocket client offers. `name` is empty if it offers none.
    fn for_websocket(name: &str, forwarding: bool) -> Option<Self> {
        let (version, base64) = match name {
            "SPDY/3.1+portforward.k8s.io" if forwarding => return Some(Self::Tunnel),
            "" => (1, false),
            "channel.k8s.io" if !forwarding => (1, false),
            "base64.channel.k8s.io" if !forwarding => (1, true),
            "v4.channel.k8s.io" => (4, false),
            "v4.base64.channel.k8s.io" => (4, true),
            "v5.channel.k8s.io" if !forwarding => (5, false),
            _ => return None,
        };
        Some(Self::WebSocket { version, base64 })
    }
}

/// Why a request gets no session.
#[derive(Debug, PartialEq)]
pub enum Refusal {
    TooLong,
    NotFound,
    NoUpgrade,
    NoProtocolInCommon,
}

impl Refusal {
    /// Returns the whole HTTP response to send.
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
            "HTTP/1.1 {status}\r\n\
             Content-Type: text/plain\r\n\
             Content-Length: {}\r\n\
             Connection: close\r\n\
             \r\n\
             {why}",
            why.len()
        )
    }
}

/// The head of a client's HTTP request.
pub struct Request {
    path: String,
    /// The headers, with lower-case names.
    headers: Vec<(String, String)>,
    /// The bytes that were read after the head. They belong to the session.
    early: Vec<u8>,
}

impl Request {
    /// Reads a request's head. Returns `None` if the client does not speak HTTP, or disconnects.
    pub async fn read(socket: &mut (impl AsyncRead + Unpin)) -> Option<Result<Self, Refusal>> {
        let mut received = Vec::with_capacity(1024);
        while received.len() < MAX_HEAD && socket.read_buf(&mut received).await.ok()? > 0 {
            let mut headers = [httparse::EMPTY_HEADER; 128];
            let mut head = httparse::Request::new(&mut headers);
            if let httparse::Status::Complete(length) = head.parse(&received).ok()? {
                return Some(Ok(Self {
                    path: head.path?.into(),
                    headers: head.headers.iter().map(owned_header).collect(),
                    early: received[length..].into(),
                }));
            }
        }
        if received.len() >= MAX_HEAD {
            Some(Err(Refusal::TooLong))
        } else {
            None
        }
    }

    /// Returns the last component of the URL's path.
    pub fn token(&self) -> Option<&str> {
        self.path.split('?').next()?.rsplit('/').next()
    }

    /// Returns the first supported protocol that the client offers, and the HTTP response that
    /// accepts it. `forwarding` says whether the session is a port-forward.
    pub fn negotiate(&self, forwarding: bool) -> Result<(Transport, String), Refusal> {
        let (transport, headers) = match self.values("sec-websocket-key").next() {
            Some(key) if self.upgrades_to("websocket") => {
                self.negotiate_websocket(key, forwarding)?
            }
            _ => self.negotiate_spdy(forwarding)?,
        };
        let response =
            format!("HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\n{headers}\r\n\r\n");
        Ok((transport, response))
    }

    /// Returns the protocol, and the response's headers that name it.
    fn negotiate_websocket(
        &self,
        key: &str,
        forwarding: bool,
    ) -> Result<(Transport, String), Refusal> {
        let mut offers: Vec<_> = self.values("sec-websocket-protocol").collect();
        if offers.is_empty() {
            offers.push("");
        }

        for name in offers {
            if let Some(transport) = Transport::for_websocket(name, forwarding) {
                let accept = derive_accept_key(key.as_bytes());
                let mut headers = format!("Upgrade: websocket\r\nSec-WebSocket-Accept: {accept}");
                if !name.is_empty() {
                    headers += &format!("\r\nSec-WebSocket-Protocol: {name}");
                }
                return Ok((transport, headers));
            }
        }
        Err(Refusal::NoProtocolInCommon)
    }

    /// Returns the protocol, and the response's headers that name it.
    fn negotiate_spdy(&self, forwarding: bool) -> Result<(Transport, String), Refusal> {
        let offers: Vec<_> = self.values(SPDY_VERSIONS).collect();
        if offers.is_empty() || !self.upgrades_to("SPDY/3.1") {
            return Err(Refusal::NoUpgrade);
        }

        for name in offers {
            if let Some(transport) = Transport::for_spdy(name, forwarding) {
                let headers = format!("Upgrade: SPDY/3.1\r\nX-Stream-Protocol-Version: {name}");
                return Ok((transport, headers));
            }
        }
        Err(Refusal::NoProtocolInCommon)
    }

    fn upgrades_to(&self, protocol: &str) -> bool {
        self.values("upgrade")
            .any(|value| value.eq_ignore_ascii_case(protocol))
    }

    /// Returns the session's connection, which first yields the bytes that were read after the
    /// head.
    pub fn into_connection(self, socket: TcpStream) -> impl AsyncRead + AsyncWrite + Unpin {
        let (reading, writing) = socket.into_split();
        tokio::io::join(Cursor::new(self.early).chain(reading), writing)
    }

    /// Returns every value of a header. A header may be repeated, and each may be a list.
    fn values(&self, name: &'static str) -> impl Iterator<Item = &str> {
        let lists = self.headers.iter().filter(move |(key, _)| key == name);
        lists
            .flat_map(|(_, list)| list.split(','))
            .map(str::trim)
            .filter(|value| !value.is_empty())
    }
}

fn owned_header(header: &httparse::Header<'_>) -> (String, String) {
    let name = header.name.to_ascii_lowercase();
    (name, String::from_utf8_lossy(header.value).into())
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
