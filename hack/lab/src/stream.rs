//! A WebSocket client for exec, attach and port-forward.

use std::net::TcpStream;

use tokio_tungstenite::tungstenite::client::ClientRequestBuilder;
use tokio_tungstenite::tungstenite::{self, Message, WebSocket};

use crate::api::AttachRequest;
use crate::shell::hang_timeout;
use crate::{Cri, call};

/// Connects to a streaming URL that the runtime has returned, and asks for `protocol`.
pub fn open(url: &str, protocol: &str) -> WebSocket<TcpStream> {
    let address = url.split('/').nth(2).unwrap();
    let socket = TcpStream::connect(address).unwrap();
    socket.set_read_timeout(Some(hang_timeout())).unwrap();
    let request = ClientRequestBuilder::new(url.replace("http:", "ws:").parse().unwrap());
    let (socket, _) = tungstenite::client(request.with_sub_protocol(protocol), socket).unwrap();
    socket
}

/// Attaches to an app's standard input and output.
pub fn attach(cri: &Cri, id: &str) -> WebSocket<TcpStream> {
    let request = AttachRequest {
        container_id: id.into(),
        stdin: true,
        stdout: true,
        ..Default::default()
    };
    let url = call!(cri.runtime.attach(request)).unwrap().url;
    open(&url, "v5.channel.k8s.io")
}

/// Sends `input` on channel 0, which is the standard input or the forwarded port.
pub fn send(socket: &mut WebSocket<TcpStream>, input: &str) {
    socket.send(Message::binary(format!("\0{input}"))).unwrap();
}

/// Returns what `channel` carries, until that ends with `end`.
#[track_caller]
pub fn read_until(socket: &mut WebSocket<TcpStream>, channel: u8, end: &str) -> String {
    let mut text = String::new();
    let mut others = String::new();
    while !text.ends_with(end) {
        let Ok(Message::Binary(bytes)) = socket.read() else {
            panic!("it ended after {} bytes: {others}", text.len());
        };
        let kept = if bytes[0] == channel {
            &mut text
        } else {
            &mut others
        };
        *kept += &String::from_utf8_lossy(&bytes[1..]);
    }
    text
}
