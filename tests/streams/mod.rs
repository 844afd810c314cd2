//! Tests exec, attach and port-forward. crictl is the client for SPDY and for version 5 of the
//! WebSocket protocol. The tests also have a WebSocket client of their own, which speaks the older
//! versions too.

mod attach;
mod client;
mod exec;
mod port_forward;
mod shutdown;

/// The flags that make crictl use each of its transports.
const TRANSPORTS: [&str; 2] = ["--transport spdy", "--transport websocket"];
