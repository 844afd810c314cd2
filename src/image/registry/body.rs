//! Reads a response's body and undoes its `Content-Encoding`. We ask for no encoding, but some
//! proxies compress regardless.

use std::io::{self, Write};
use std::mem::take;

use anyhow::Result;
use bytes::{Buf, Bytes};
use flate2::write::{DeflateDecoder, MultiGzDecoder};
use protocol::bail_with_code;
use protocol::error::{Code, ContextWithCode};
use reqwest::Response;
use reqwest::header::CONTENT_ENCODING;

use super::transport;

const MAX_ENCODINGS: usize = 4;
/// 8 MiB, the most that RFC 9659 allows in HTTP.
const MAX_ZSTD_WINDOW_LOG: u32 = 23;

/// A response's body, which is read in chunks.
pub struct Body {
    response: Response,
    /// One stage for each encoding, in the order in which bytes pass through them.
    stages: Vec<Stage>,
}

struct Stage {
    decoder: Decoder,
    /// The bytes that the decoder has not consumed yet.
    input: Bytes,
}

enum Decoder {
    Gzip(Box<MultiGzDecoder<Vec<u8>>>),
    Deflate(DeflateDecoder<Vec<u8>>),
    Zstd(zstd::stream::write::Decoder<'static, Vec<u8>>),
}

impl Body {
    /// Reads the bytes as they were sent, whatever `Content-Encoding` says.
    pub fn raw(response: Response) -> Self {
        Self {
            response,
            stages: Vec::new(),
        }
    }

    /// Reads the bytes with each known encoding undone.
    pub fn decoded(response: Response) -> Result<Self> {
        let encodings = response
            .headers()
            .get(CONTENT_ENCODING)
            .and_then(|value| value.to_str().ok())
            .unwrap_or_default()
            .to_ascii_lowercase();

        let mut stages = Vec::new();
        for name in encodings.rsplit([',', ' ', '\t']) {
            let Some(decoder) = Decoder::for_encoding(name)? else {
                // Storage services put labels such as `utf-8` here. If an unknown encoding did
                // change the bytes, their digest shows it.
                continue;
            };
            if stages.len() == MAX_ENCODINGS {
                bail_with_code!(
                    FailedPrecondition,
                    "the answer has more than {MAX_ENCODINGS} content encodings"
                );
            }
            stages.push(Stage {
                decoder,
                input: Bytes::new(),
            });
        }
        Ok(Self { response, stages })
    }

    /// Returns the next chunk, which may be empty, or `None` at the end.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>> {
        loop {
            // The stage nearest to the output goes first, so that little is held at a time.
            let pending = self
                .stages
                .iter()
                .rposition(|stage| !stage.input.is_empty());
            let (bytes, next_stage) = match pending {
                Some(index) => {
                    let decoded = self.stages[index]
                        .step()
                        .context_with_code(Code::DataLoss, || "decode the answer".into())?;
                    // Yield, so that a timeout or a cancellation can end a body that decodes to
                    // nothing for ever.
                    tokio::task::yield_now().await;
                    (decoded, index + 1)
                }
                None => match self.response.chunk().await {
                    Ok(Some(bytes)) => (bytes, 0),
                    Ok(None) => return Ok(None),
                    Err(cause) => return Err(transport::network_error(cause.into())),
                },
            };

            match self.stages.get_mut(next_stage) {
                Some(stage) => stage.input = bytes,
                None => return Ok(Some(bytes)),
            }
        }
    }
}

impl Decoder {
    /// Returns `None` if `name` is not a known encoding.
    fn for_encoding(name: &str) -> io::Result<Option<Self>> {
        let decoder = match name {
            "gzip" => Self::Gzip(Box::new(MultiGzDecoder::new(Vec::new()))),
            "deflate" => Self::Deflate(DeflateDecoder::new(Vec::new())),
            "zstd" => {
                let mut decoder = zstd::stream::write::Decoder::new(Vec::new())?;
                decoder.window_log_max(MAX_ZSTD_WINDOW_LOG)?;
                Self::Zstd(decoder)
            }
            _ => return Ok(None),
        };
        Ok(Some(decoder))
    }
}

impl Stage {
    /// Decodes part of the input. The output is bounded however well the input was compressed,
    /// because one write consumes only as much as fills the decoder's buffer.
    fn step(&mut self) -> io::Result<Bytes> {
        let writer: &mut dyn Write = match &mut self.decoder {
            Decoder::Gzip(decoder) => decoder,
            Decoder::Deflate(decoder) => decoder,
            Decoder::Zstd(decoder) => decoder,
        };
        match writer.write(&self.input)? {
            0 => return Err(io::Error::other("there are bytes after its end")),
            taken => self.input.advance(taken),
        }
        writer.flush()?;

        let output = match &mut self.decoder {
            Decoder::Gzip(decoder) => take(decoder.get_mut()),
            Decoder::Deflate(decoder) => take(decoder.get_mut()),
            Decoder::Zstd(decoder) => take(decoder.get_mut()),
        };
        Ok(output.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_zstd_encoding_has_a_short_window() {
        for (window_log, is_read) in [(23, true), (24, false)] {
            let frame: Vec<u8> = vec![
                0x28,
                0xb5,
                0x2f,
                0xfd,
                0,
                (window_log - 10) << 3,
                9,
                0,
                0,
                b'a',
            ];
            let response = tonic::codegen::http::Response::builder()
                .header(CONTENT_ENCODING, "zstd")
                .body(frame);
            let mut body = Body::decoded(response.unwrap().into()).unwrap();
            assert_eq!(body.chunk().await.is_ok(), is_read);
        }
    }
}
