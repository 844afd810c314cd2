//! Sends steady HTTP requests to a Service. A request that fails is not tried again.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

const PAUSE: Duration = Duration::from_millis(20);
const TIMEOUT: Duration = Duration::from_secs(10);

/// Sends requests until the process is killed, each on a new connection. For each, it prints `ok`
/// and the page, or `failed` and the reason.
pub fn send(address: SocketAddr) -> ! {
    loop {
        match fetch(address) {
            Ok(page) => println!("ok {page}"),
            Err(error) => println!("failed {error}"),
        }
        std::thread::sleep(PAUSE);
    }
}

fn fetch(address: SocketAddr) -> io::Result<String> {
    let mut socket = TcpStream::connect_timeout(&address, TIMEOUT)?;
    socket.set_read_timeout(Some(TIMEOUT))?;
    socket.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
    let mut response = String::new();
    socket.read_to_string(&mut response)?;
    match response.split_once("\r\n\r\n") {
        Some((head, page)) if head.contains(" 200 ") => Ok(page.trim().into()),
        _ => Err(io::Error::other(format!("the answer was {response:?}"))),
    }
}
