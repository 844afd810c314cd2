//! Compares which values of HTTP/2's `:authority` header the runtimes accept. A gRPC client that
//! dials the socket by its bare path sends that path as the authority.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use lab::runtime::SOCKET;
use lab::shell::{try_sh, write};
use lab::twin::twin;

const VERSION_CALL: &str = "/runtime.v1.RuntimeService/Version";
/// A gRPC message with no fields.
const EMPTY_MESSAGE: [u8; 5] = [0; 5];

// These are HTTP/2's frame types.
const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RESET: u8 = 3;
const SETTINGS: u8 = 4;

// These are the flags of a frame.
const END_STREAM: u8 = 1;
const END_HEADERS: u8 = 4;

/// A minimal HTTP/2 client, which can make many calls on one connection.
struct Connection {
    socket: UnixStream,
    next_stream: u32,
}

impl Connection {
    /// Connects to the runtime, and sends HTTP/2's preface.
    fn open() -> Self {
        let mut connection = Self {
            socket: UnixStream::connect(SOCKET).unwrap(),
            next_stream: 1,
        };
        connection
            .socket
            .write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
            .unwrap();
        connection.send(SETTINGS, 0, 0, &[]);
        connection
    }

    /// Sends one frame.
    fn send(&mut self, kind: u8, flags: u8, stream: u32, payload: &[u8]) {
        let frame = [
            &payload.len().to_be_bytes()[5..],
            &[kind, flags],
            &stream.to_be_bytes(),
            payload,
        ]
        .concat();
        self.socket.write_all(&frame).unwrap();
    }

    /// Makes a call whose `:authority` is this HPACK field, and returns whether a message comes
    /// back.
    fn is_answered(&mut self, authority: &[u8]) -> bool {
        let stream = self.next_stream;
        self.next_stream += 2;

        // The numbers are indexes in HPACK's static table: 4 and 31 name the path and the content
        // type, and 0x83 and 0x86 stand for the method POST and the scheme http.
        let path = [&[4][..], &hpack_string(VERSION_CALL)].concat();
        let content_type = [&[15, 31 - 15][..], &hpack_string("application/grpc")].concat();
        self.send(
            HEADERS,
            END_HEADERS,
            stream,
            &[b"\x83\x86", &path[..], authority, &content_type].concat(),
        );
        self.send(DATA, END_STREAM, stream, &EMPTY_MESSAGE);

        let mut has_message = false;
        loop {
            let mut header = [0; 9];
            self.socket.read_exact(&mut header).unwrap();
            let mut payload = vec![0; usize::from(u16::from_be_bytes([header[1], header[2]]))];
            self.socket.read_exact(&mut payload).unwrap();
            let kind = header[3];
            let flags = header[4];
            if header[5..] == stream.to_be_bytes() {
                has_message |= kind == DATA;
                if kind == RESET || (kind == HEADERS && flags & END_STREAM != 0) {
                    return has_message;
                }
            }
        }
    }
}

/// Encodes a short text as an HPACK string.
fn hpack_string(text: &str) -> Vec<u8> {
    [&[u8::try_from(text.len()).unwrap()], text.as_bytes()].concat()
}

#[test]
fn any_authority_is_answered() {
    twin(|side| {
        let authorities = [
            "%2Frun%2Fcri.sock",
            "/run/cri.sock",
            "unix:///run/cri.sock",
            "localhost",
            "a b",
        ];
        write("/run/empty-message", EMPTY_MESSAGE);
        for authority in authorities {
            let answer = try_sh(&format!(
                "curl --silent --http2-prior-knowledge --unix-socket {SOCKET} \
                 --header 'Host: {authority}' --header 'content-type: application/grpc' \
                 --data-binary @/run/empty-message http://localhost{VERSION_CALL}"
            ));
            side.expect(
                format!("curl as {authority}"),
                answer.is_ok_and(|answer| answer.contains("0.1.0")),
                true,
            );
        }

        // The calls add enough entries to fill HPACK's dynamic table several times. Each round also
        // refers to an old entry, up to 50 places into that table, which begins at index 62.
        let mut connection = Connection::open();
        let mut unanswered = 0;
        for round in 0..200 {
            let new_entry = [
                &[0x41][..],
                &hpack_string(authorities[round % authorities.len()]),
            ]
            .concat();
            let old_entry = [0x80 + 62 + u8::try_from(round.min(50)).unwrap()];
            for field in [&new_entry[..], &old_entry] {
                if !connection.is_answered(field) {
                    unanswered += 1;
                }
            }
        }

        side.expect("unanswered on one connection", unanswered, 0);
        side.expect(
            "empty, from the fixed table",
            connection.is_answered(&[0x81]),
            true,
        );
        side.expect("empty, spelt out", connection.is_answered(&[0x41, 0]), true);
    });
}
