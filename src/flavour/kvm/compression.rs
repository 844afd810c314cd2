//! Unpacks the formats in which a kernel's build compresses the kernel and its modules.

use std::io::{self, Read};

/// The limit on the unpacked size. An x86 kernel cannot be larger.
const MAX_SIZE: u64 = 1 << 30;

/// Unpacks the one stream that `packed` begins with. Returns `None` if its format is not known.
pub fn unpack(packed: &[u8]) -> io::Result<Option<Vec<u8>>> {
    unpack_at_most(MAX_SIZE, packed)
}

fn unpack_at_most(limit: u64, packed: &[u8]) -> io::Result<Option<Vec<u8>>> {
    let stream: Box<dyn Read> = match packed {
        [0x1f, 0x8b, ..] => Box::new(flate2::read::GzDecoder::new(packed)),
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Box::new(lzma_rust2::XzReader::new(packed, false)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => {
            Box::new(zstd::Decoder::with_buffer(packed)?.single_frame())
        }
        // LZ4's old format has no mark at its end, and the build appends the unpacked size.
        [0x02, 0x21, 0x4c, 0x18, _, _, _, _, ..] => Box::new(lz4_flex::frame::FrameDecoder::new(
            &packed[..packed.len() - 4],
        )),
        _ => return Ok(None),
    };

    let mut plain = Vec::new();
    stream.take(limit + 1).read_to_end(&mut plain)?;
    if plain.len() as u64 > limit {
        return Err(io::Error::other(format!(
            "it unpacks to more than {limit} bytes"
        )));
    }
    Ok(Some(plain))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The output of gzip, xz, zstd and lz4, with the options of the kernel's build. All but gzip's
    /// end with the size that the build appends.
    const PAYLOADS: [&str; 4] = [
        "1f8b08000000000002034b54c84e2dca4bcd0100d87dce5a08000000",
        "fd377a585a0000016922de3602010400210116000d86351f01000761206b65726e656c00d87dce5a\
         00011c0844602ac89042990d010000000001595a08000000",
        "28b52ffd048841000061206b65726e656c4d7cd29c08000000",
        "02214c18090000008061206b65726e656c08000000",
    ];

    fn bytes(hex: &str) -> Vec<u8> {
        (0..hex.len())
            .step_by(2)
            .map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap())
            .collect()
    }

    #[test]
    fn each_format_is_unpacked_whole_or_not_at_all() {
        for payload in PAYLOADS.map(bytes) {
            assert_eq!(unpack(&payload).unwrap().unwrap(), b"a kernel");
            assert!(
                unpack(&payload[..payload.len() - 6]).is_err(),
                "{payload:02x?}"
            );
        }
    }

    #[test]
    fn what_unpacks_to_more_than_the_limit_is_refused() {
        for payload in PAYLOADS.map(bytes) {
            assert_eq!(unpack_at_most(8, &payload).unwrap().unwrap(), b"a kernel");
            assert_eq!(
                unpack_at_most(7, &payload).unwrap_err().to_string(),
                "it unpacks to more than 7 bytes"
            );
        }
    }

    #[test]
    fn other_formats_are_left_alone() {
        for file in [&b""[..], b"\x7fELF", b"BZh9", b"\x02\x21\x4c\x18"] {
            assert_eq!(unpack(file).unwrap(), None);
        }
    }
}
