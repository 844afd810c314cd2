//! Reads the terminal sizes that a client sends on its resize stream.

use bytes::Bytes;
use serde::Deserialize;
use tokio::sync::mpsc;

use super::channel::receive;
use crate::pod::TerminalSize;

/// An incomplete object is discarded once it is this long.
const MAX_INCOMPLETE: usize = 1024;

/// A reader of sizes. They are JSON objects, one after another, split into messages at any point.
pub struct Sizes {
    input: Option<mpsc::Receiver<Bytes>>,
    received: Vec<u8>,
}

#[derive(Deserialize)]
struct Size {
    #[serde(alias = "Width")]
    width: u32,
    #[serde(alias = "Height")]
    height: u32,
}

impl Sizes {
    /// Returns a reader of `input`, which is `None` if the session has no resize stream.
    pub fn new(input: Option<mpsc::Receiver<Bytes>>) -> Self {
        Self {
            input,
            received: Vec::new(),
        }
    }

    /// Returns the next size, or waits for ever if there are no more. It is safe to cancel.
    pub async fn next(&mut self) -> TerminalSize {
        loop {
            let mut objects =
                serde_json::Deserializer::from_slice(&self.received).into_iter::<Size>();
            match objects.next() {
                Some(Ok(Size { width, height })) => {
                    self.received.drain(..objects.byte_offset());
                    // A client sends 0 when it does not know the size.
                    if width == 0 || height == 0 {
                        continue;
                    }
                    return TerminalSize {
                        columns: width,
                        rows: height,
                    };
                }
                Some(Err(error)) if error.is_eof() && self.received.len() < MAX_INCOMPLETE => {}
                _ => self.received.clear(),
            }

            if let Some(bytes) = receive(&mut self.input).await {
                self.received.extend(bytes);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn sizes_need_not_be_aligned_with_messages() {
        let (sender, input) = mpsc::channel(8);
        for piece in [
            "nonsense",
            "{\"Width\":80,\"He",
            "ight\":24}\n{\"Width\":0,\"Height\":0}{\"Width\":1,\"Height\":2}",
        ] {
            sender.send(piece.into()).await.unwrap();
        }
        let mut sizes = Sizes::new(Some(input));
        assert_eq!(
            [sizes.next().await, sizes.next().await].map(|size| (size.columns, size.rows)),
            [(80, 24), (1, 2)]
        );
    }
}
