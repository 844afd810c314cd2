//! Turns the bytes that arrive on a connection into requests.

use anyhow::Result;
use protocol::{Request, frame, request};

/// The first byte of a `Request` that carries input: protobuf's key for field 11, of bytes.
const INPUT_KEY: u8 = 11 << 3 | 2;

/// The bytes that have arrived, and are not yet part of a request that was handed on.
///
/// Input is handed on in whatever pieces it arrives in. The rest of its message can then wait in
/// the socket, where it counts against the sender's memory and not the pod's.
#[derive(Default)]
pub struct Inbox {
    received: Vec<u8>,
    /// How many bytes of the current input message have not been handed on.
    input_left: usize,
}

impl Inbox {
    /// Appends bytes that have been read from the socket.
    pub fn add(&mut self, bytes: &[u8]) {
        self.received.extend_from_slice(bytes);
    }

    /// Returns how many bytes are held.
    pub fn size(&self) -> usize {
        self.received.len()
    }

    /// Returns the next request, or the next piece of input, if it has arrived.
    pub fn next_request(&mut self) -> Result<Option<Request>> {
        if self.input_left == 0 {
            if let Some(request) = frame::decode(&mut self.received)? {
                if self.received.is_empty() {
                    self.received = Vec::new();
                }
                return Ok(Some(request));
            }
            if let Some(head) = InputHead::parse(&self.received) {
                self.received.drain(..head.size);
                self.input_left = head.input_length;
            }
        }

        let length = self.input_left.min(self.received.len());
        if length == 0 {
            return Ok(None);
        }
        self.input_left -= length;
        let rest = self.received.split_off(length);
        let piece = std::mem::replace(&mut self.received, rest);
        Ok(Some(request::Kind::Input(piece).into()))
    }
}

/// What comes before the input in a message that has nothing but input.
struct InputHead {
    size: usize,
    input_length: usize,
}

impl InputHead {
    /// Returns `None` if `received` begins with another kind of message, or with too little to tell.
    fn parse(received: &[u8]) -> Option<Self> {
        let (prefix, message) = received.split_first_chunk()?;
        let message_length = usize::try_from(u32::from_le_bytes(*prefix)).ok()?;
        let mut rest = message.strip_prefix(&[INPUT_KEY])?;
        let input_length = prost::decode_length_delimiter(&mut rest).ok()?;

        let field_head = message.len() - rest.len();
        if message_length.checked_sub(field_head) != Some(input_length) {
            return None;
        }
        Some(Self {
            size: prefix.len() + field_head,
            input_length,
        })
    }
}

#[cfg(test)]
mod tests {
    use protocol::request::Kind;

    use super::*;

    #[test]
    fn input_is_never_held_and_other_requests_stay_whole() {
        let input: Vec<u8> = (0..=255).cycle().take(70_000).collect();
        let mut wire = Vec::new();
        for kind in [
            Kind::Dial(80),
            Kind::Input(input.clone()),
            Kind::Input(Vec::new()),
            Kind::Input(input.clone()),
            Kind::ReopenLog("app".into()),
        ] {
            frame::encode(&Request::from(kind), &mut wire).unwrap();
        }

        for piece_size in [1, 7, 4096, usize::MAX] {
            let mut inbox = Inbox::default();
            let mut all_input = Vec::new();
            let mut others = Vec::new();
            for piece in wire.chunks(piece_size) {
                inbox.add(piece);
                while let Some(request) = inbox.next_request().unwrap() {
                    match request.kind.unwrap() {
                        Kind::Input(bytes) => all_input.extend(bytes),
                        other => others.push(other),
                    }
                }
                assert!(inbox.size() < 16);
            }
            assert!(all_input == input.repeat(2));
            assert_eq!(others, [Kind::Dial(80), Kind::ReopenLog("app".into())]);
        }
    }
}
