//! A WebSocket client for the runtime's streams.

use std::net::TcpStream;

use lab::api::*;
use lab::{Node, call};
use tokio_tungstenite::tungstenite::client::ClientRequestBuilder;
use tokio_tungstenite::tungstenite::{self, Message, WebSocket};

/// The channel that carries a command's input.
pub const STDIN: u8 = 0;
/// The channel that carries a terminal's size.
pub const RESIZE: u8 = 4;
/// The channel on which version 5 closes another channel.
pub const CLOSE: u8 = 255;
/// The index of a command's output in [`Channels`].
pub const STDOUT: usize = 1;
/// The index of a command's final status in [`Channels`].
pub const STATUS: usize = 3;

/// The text that has come on each of a stream's first four channels.
type Channels = [String; 4];

/// Requests an exec of `script` with all of its streams, and returns the URL to connect to.
pub fn exec_url(node: &Node, id: &str, script: &str, tty: bool) -> String {
    let request = ExecRequest {
        container_id: id.into(),
        cmd: ["sh", "-c", script].map(String::from).into(),
        tty,
        stdin: true,
        stdout: true,
        stderr: !tty,
    };
    call!(node.runtime.exec(request)).unwrap().url
}

/// Attaches to an app's output, and to its input if `stdin` is set.
pub fn attach(node: &Node, id: &str, stdin: bool) -> WebSocket<TcpStream> {
    let request = AttachRequest {
        container_id: id.into(),
        stdin,
        stdout: true,
        stderr: true,
        tty: false,
    };
    let url = call!(node.runtime.attach(request)).unwrap().url;
    open(&url, "v5.channel.k8s.io")
}

/// Connects to a stream's URL. If `protocol` is empty, the client names no subprotocol.
pub fn open(url: &str, protocol: &str) -> WebSocket<TcpStream> {
    let address = url.split('/').nth(2).unwrap();
    let socket = TcpStream::connect(address).unwrap();
    socket
        .set_read_timeout(Some(lab::shell::hang_timeout()))
        .unwrap();

    let mut request = ClientRequestBuilder::new(url.replace("http:", "ws:").parse().unwrap());
    if !protocol.is_empty() {
        request = request.with_sub_protocol(protocol);
    }
    tungstenite::client(request, socket).unwrap().0
}

/// Sends one message on a channel.
pub fn send(socket: &mut WebSocket<TcpStream>, channel: u8, bytes: &[u8]) {
    socket
        .send(Message::binary([&[channel], bytes].concat()))
        .unwrap();
}

/// Reads until `is_enough` says so or the stream closes, and returns what each channel has carried.
pub fn read_until(
    socket: &mut WebSocket<TcpStream>,
    is_enough: impl Fn(&Channels) -> bool,
) -> Channels {
    let mut channels = Channels::default();
    while !is_enough(&channels) {
        match socket.read().unwrap() {
            Message::Binary(bytes) => {
                channels[usize::from(bytes[0])] += &String::from_utf8_lossy(&bytes[1..])
            }
            Message::Close(_) => break,
            _ => {}
        }
    }
    channels
}

/// Reads until the stream closes, and returns what each channel has carried.
pub fn read_all(mut socket: WebSocket<TcpStream>) -> Channels {
    read_until(&mut socket, |_| false)
}
