//! Reads requests and writes responses, in as much of HTTP/1.1 as the registry needs.

use std::collections::HashMap;
use std::io::{self, BufRead, Read, Write};
use std::time::{Duration, Instant};

use bytes::Bytes;

/// A request that the registry has received.
#[derive(Clone, Debug)]
pub struct Request {
    /// The method, such as `GET`.
    pub method: String,
    /// The path, including the query.
    pub path: String,
    /// The headers' values, by their names in lower case.
    pub headers: HashMap<String, String>,
    /// The body, which is empty if there is none.
    pub body: String,
    /// Whether it is the first request on its connection.
    pub is_first: bool,
}

/// A response that the registry is about to send.
#[derive(Clone, Default)]
pub struct Response {
    /// The status code. If it is 0, the connection is closed without an answer.
    pub status: u16,
    /// The headers other than `Content-Length`, which is always sent.
    pub headers: Vec<(&'static str, String)>,
    /// The body, which is left out in the answer to a HEAD request.
    pub body: Bytes,
    /// If this is set, the connection is closed after that many bytes of the body.
    pub cut_at: Option<usize>,
    /// If this is set, the body is sent a byte at a time, with that pause after each.
    pub pause_per_byte: Option<Duration>,
    /// If this is set, the body is sent no faster than that.
    pub bytes_per_second: Option<u32>,
}

impl Response {
    /// Returns a response with no headers.
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self {
            status,
            body: body.into().into(),
            ..Self::default()
        }
    }

    /// Adds a header.
    pub fn header(mut self, name: &'static str, value: impl Into<String>) -> Self {
        self.headers.push((name, value.into()));
        self
    }

    /// Writes the status line and the headers.
    pub(super) fn write_head(&self, socket: &mut impl Write) -> io::Result<()> {
        let mut head = format!("HTTP/1.1 {} -\r\n", self.status);
        head += &format!("Content-Length: {}\r\n", self.body.len());
        for (name, value) in &self.headers {
            head += &format!("{name}: {value}\r\n");
        }
        head += "\r\n";
        socket.write_all(head.as_bytes())
    }

    /// Writes the body, as far as `cut_at` and as slowly as the other fields say.
    pub(super) fn write_body(&self, socket: &mut impl Write) -> io::Result<()> {
        let body = &self.body[..self.cut_at.unwrap_or(self.body.len())];
        if let Some(speed) = self.bytes_per_second {
            return write_at_speed(socket, body, speed);
        }
        let Some(pause) = self.pause_per_byte else {
            return socket.write_all(body);
        };
        for byte in body {
            socket.write_all(&[*byte])?;
            std::thread::sleep(pause);
        }
        Ok(())
    }
}

/// Writes `body` in pieces. Time in which the reader has held it up is not made up for.
fn write_at_speed(socket: &mut impl Write, body: &[u8], bytes_per_second: u32) -> io::Result<()> {
    let mut due = Instant::now();
    for piece in body.chunks(128 << 10) {
        let time = Duration::from_secs(piece.len() as u64) / bytes_per_second;
        due = Instant::now().max(due + time);
        std::thread::sleep(due.saturating_duration_since(Instant::now()));
        socket.write_all(piece)?;
    }
    Ok(())
}

/// Reads one request. Returns `None` if the connection has ended or the request is malformed.
pub(super) fn read_request(reader: &mut impl BufRead, is_first: bool) -> Option<Request> {
    let lines: Vec<_> = reader
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty())
        .collect();
    let mut words = lines.first()?.split(' ').map(String::from);
    let mut headers = HashMap::new();
    for line in &lines[1..] {
        if let Some((name, value)) = line.split_once(": ") {
            headers.insert(name.to_lowercase(), value.to_owned());
        }
    }

    let length = match headers.get("content-length") {
        Some(length) => length.parse().ok()?,
        None => 0,
    };
    let mut body = String::new();
    reader.take(length).read_to_string(&mut body).ok()?;
    Some(Request {
        method: words.next()?,
        path: words.next()?,
        headers,
        body,
        is_first,
    })
}
