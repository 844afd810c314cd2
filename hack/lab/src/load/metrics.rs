//! Clients of the daemon's own metrics page.

use std::io::{Read, Write};
use std::net::TcpStream;

use crate::sh;
use crate::shell::hang_timeout;

/// The address that the daemon must be given as its `--metrics-address`.
pub const ADDRESS: &str = "127.0.0.1:9100";

/// Opens a connection to the page, and sends nothing.
pub fn connect() -> TcpStream {
    let connection = TcpStream::connect(ADDRESS).unwrap();
    connection.set_read_timeout(Some(hang_timeout())).unwrap();
    connection
}

/// Opens this many connections that send nothing.
pub fn idle_connections(count: usize) -> Vec<TcpStream> {
    (0..count).map(|_| connect()).collect()
}

/// Asks for the page, and asserts that all of it arrives.
pub fn scrape(mut connection: TcpStream) {
    connection
        .write_all(b"GET /metrics HTTP/1.1\r\nHost: node\r\n\r\n")
        .unwrap();
    let mut answer = String::new();
    connection.read_to_string(&mut answer).unwrap();
    assert!(
        answer.starts_with("HTTP/1.1 200") && answer.ends_with("# EOF\n"),
        "{answer:?}"
    );
}

/// Counts the connections to the page that the daemon keeps open.
pub fn open_connections() -> usize {
    sh(&format!(
        "ss --no-header --tcp state established src {ADDRESS}"
    ))
    .lines()
    .count()
}
