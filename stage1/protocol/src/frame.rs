//! The framing of messages. Each is sent as its length in four little-endian bytes, followed by its
//! protobuf encoding.

use anyhow::{Context, Result, ensure};
use prost::Message;

/// The length of the longest message. It is above the kernel's limit on a command line, which is
/// the largest thing sent.
pub const MAX_LENGTH: usize = 8 << 20;

/// Appends a framed message to `out`. Fails if the message is too long.
pub fn encode(message: &impl Message, out: &mut Vec<u8>) -> Result<()> {
    let length = message.encoded_len();
    check_length(length)?;
    out.extend_from_slice(&u32::try_from(length)?.to_le_bytes());
    Ok(message.encode(out)?)
}

/// Takes the first message off `received`. Returns `None` if it has not all arrived yet.
pub fn decode<M: Message + Default>(received: &mut Vec<u8>) -> Result<Option<M>> {
    let Some((prefix, rest)) = received.split_first_chunk() else {
        return Ok(None);
    };
    let length = usize::try_from(u32::from_le_bytes(*prefix))?;
    check_length(length)?;

    let Some(body) = rest.get(..length) else {
        return Ok(None);
    };
    let message = M::decode(body).context("decode a stage1 message")?;
    received.drain(..prefix.len() + length);
    Ok(Some(message))
}

fn check_length(length: usize) -> Result<()> {
    ensure!(
        length <= MAX_LENGTH,
        "a stage1 message of {length} bytes is over the limit of {MAX_LENGTH}"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Request;
    use crate::request::Kind;

    #[test]
    fn messages_survive_arriving_a_byte_at_a_time() {
        let sent = [
            Kind::Dial(80),
            Kind::Input(vec![0; 300]),
            Kind::ReopenLog("app".into()),
        ]
        .map(Request::from);
        let mut wire = Vec::new();
        for message in &sent {
            encode(message, &mut wire).unwrap();
        }

        let mut received = Vec::new();
        let mut messages = Vec::new();
        for byte in wire {
            received.push(byte);
            messages.extend(decode::<Request>(&mut received).unwrap());
        }
        assert_eq!(messages, sent);
        assert!(received.is_empty());
    }

    #[test]
    fn a_huge_length_is_refused_before_its_body_arrives() {
        let error = decode::<Request>(&mut vec![0xff; 4]).unwrap_err();
        assert!(error.to_string().contains("over the limit"), "{error}");
    }
}
