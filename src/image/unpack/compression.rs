//! Decompresses a layer, with a bound on the memory that this takes.

use std::io::{self, BufRead, BufReader, Read};

const BUFFER_SIZE: usize = 128 << 10;
/// The usual limit on a zstd window, 128 MiB. zstd exceeds it only when told to, as by `--long=28`.
const USUAL_WINDOW_LOG: u8 = 27;
/// The limit on a long window, 512 MiB, as in containerd.
const LONG_WINDOW_LOG: u8 = 29;
/// How many of a blob's first bytes tell its format and its window.
pub const MAX_FRAME_HEADER: usize = 18;

/// Returns a reader of the blob's plain content. The format is detected from the first bytes, since
/// registries are full of layers with the wrong media type.
pub fn decompress<'a>(mut blob: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut head = Vec::new();
    blob.by_ref()
        .take(MAX_FRAME_HEADER as u64)
        .read_to_end(&mut head)?;
    let rejoined = io::Cursor::new(head.clone()).chain(blob);
    let whole: Box<dyn BufRead> = Box::new(BufReader::with_capacity(BUFFER_SIZE, rejoined));

    Ok(match head[..] {
        // gzip.
        [0x1f, 0x8b, 0x08, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(whole)),
        // zstd, with a long window.
        _ if has_long_window(&head) => Box::new(zstd_decoder(whole, LONG_WINDOW_LOG)?),
        // zstd, which may start with a skippable frame.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Box::new(zstd_decoder(whole, USUAL_WINDOW_LOG)?)
        }
        _ => Box::new(whole),
    })
}

fn zstd_decoder<R: BufRead>(input: R, max_window_log: u8) -> io::Result<zstd::Decoder<'static, R>> {
    let mut decoder = zstd::Decoder::with_buffer(input)?;
    decoder.window_log_max(max_window_log.into())?;
    Ok(decoder)
}

/// Returns whether `head` starts a zstd frame that needs more than the usual window. See RFC 8878,
/// 3.1.1.1.
pub fn has_long_window(head: &[u8]) -> bool {
    const SINGLE_SEGMENT: u8 = 1 << 5;
    let [0x28, 0xb5, 0x2f, 0xfd, flags, window, ..] = *head else {
        return false;
    };
    if flags & SINGLE_SEGMENT != 0 {
        // The window is as long as the content.
        let size = zstd::zstd_safe::get_frame_content_size(head);
        return matches!(size, Ok(Some(size)) if size > 1 << USUAL_WINDOW_LOG);
    }
    // The upper five bits are the window's logarithm less ten, and the others add eighths.
    window > (USUAL_WINDOW_LOG - 10) << 3
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A frame that holds "a".
    fn frame(window_log: u8) -> Vec<u8> {
        vec![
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
        ]
    }

    #[test]
    fn only_a_first_frame_may_have_a_long_window() {
        for (blob, is_long, content) in [
            (frame(27), false, Some("a")),
            (frame(29), true, Some("a")),
            (frame(30), true, None),
            ([frame(27), frame(28)].concat(), false, None),
        ] {
            assert_eq!(has_long_window(&blob), is_long);
            let reader = decompress(blob.as_slice()).unwrap();
            assert_eq!(io::read_to_string(reader).ok().as_deref(), content);
        }
    }

    #[test]
    fn a_single_segments_window_is_its_size() {
        let head = |size: u32| {
            [
                [0x28, 0xb5, 0x2f, 0xfd, 0xa0].as_slice(),
                &size.to_le_bytes(),
            ]
            .concat()
        };
        assert!(!has_long_window(&head(128 << 20)));
        assert!(has_long_window(&head(129 << 20)));
    }
}
