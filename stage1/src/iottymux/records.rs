//! Formats output as CRI log records: `TIME STREAM TAG PAYLOAD`. The tag is `F` for the end of a
//! line, and `P` for a part of one.

use std::fmt::Display;
use std::time::{Duration, UNIX_EPOCH};

use crate::engine::Stream;

const MAX_PAYLOAD: usize = 16 << 10;
/// A batch is written once it is this long, since short lines grow forty-fold as records.
const BATCH_SIZE: usize = 64 << 10;

/// Splits one app's output into records.
#[derive(Default)]
pub struct Records {
    /// For each stream, the start of a line whose end has not come.
    unfinished: [Vec<u8>; 2],
}

impl Records {
    /// Turns `output` into records, and passes them to `write` in batches of whole records.
    pub fn add(&mut self, stream: Stream, mut output: &[u8], time: i64, write: impl FnMut(&[u8])) {
        let mut batch = Batch::new(stream, time, write);
        let unfinished = &mut self.unfinished[stream as usize];
        while let Some(end) = memchr::memchr(b'\n', output) {
            if unfinished.is_empty() {
                batch.add_line(&output[..end]);
            } else {
                unfinished.extend_from_slice(&output[..end]);
                batch.add_line(&std::mem::take(unfinished));
            }
            output = &output[end + 1..];
        }

        unfinished.extend_from_slice(output);
        // A carriage return at the end may be the first half of a line end, so it does not count
        // yet.
        let text = unfinished.strip_suffix(b"\r").unwrap_or(unfinished);
        let written = text.len() - batch.add_leading_parts(text).len();
        unfinished.drain(..written);
        batch.flush();
    }

    /// Writes each stream's unfinished line as partial records.
    pub fn finish(self, time: i64, mut write: impl FnMut(&[u8])) {
        for (stream, unfinished) in [Stream::Stdout, Stream::Stderr]
            .into_iter()
            .zip(self.unfinished)
        {
            if !unfinished.is_empty() {
                let mut batch = Batch::new(stream, time, &mut write);
                let last = batch.add_leading_parts(&unfinished);
                batch.add_record(b"P ", last);
                batch.flush();
            }
        }
    }
}

/// Returns the record for one short line.
pub fn single_line(stream: Stream, line: &str, time: i64) -> Vec<u8> {
    let mut batch = Batch::new(stream, time, |_: &[u8]| {});
    batch.add_record(b"F ", line.as_bytes());
    batch.bytes
}

/// Returns a record's stream, and whether its line goes on in a later record.
pub fn stream_and_continuation(record: &[u8]) -> (Stream, bool) {
    let mut fields = record.split(|byte| *byte == b' ').skip(1);
    let stream = if fields.next() == Some(b"stdout") {
        Stream::Stdout
    } else {
        Stream::Stderr
    };
    (stream, fields.next() == Some(b"P"))
}

/// Records of one stream and time that have yet to be written.
struct Batch<W> {
    prefix: String,
    bytes: Vec<u8>,
    write: W,
}

impl<W: FnMut(&[u8])> Batch<W> {
    fn new(stream: Stream, time: i64, write: W) -> Self {
        let name = if stream == Stream::Stdout {
            "stdout"
        } else {
            "stderr"
        };
        Self {
            prefix: format!("{} {name} ", rfc3339(time)),
            bytes: Vec::new(),
            write,
        }
    }

    fn add_line(&mut self, line: &[u8]) {
        let last = self.add_leading_parts(line.strip_suffix(b"\r").unwrap_or(line));
        self.add_record(b"F ", last);
    }

    /// Adds partial records until the rest of `line` fits in one record, and returns that rest.
    fn add_leading_parts<'a>(&mut self, mut line: &'a [u8]) -> &'a [u8] {
        while line.len() > MAX_PAYLOAD {
            self.add_record(b"P ", &line[..MAX_PAYLOAD]);
            line = &line[MAX_PAYLOAD..];
        }
        line
    }

    fn add_record(&mut self, tag: &[u8], payload: &[u8]) {
        for part in [self.prefix.as_bytes(), tag, payload, b"\n"] {
            self.bytes.extend_from_slice(part);
        }
        if self.bytes.len() >= BATCH_SIZE {
            self.flush();
        }
    }

    fn flush(&mut self) {
        if !self.bytes.is_empty() {
            (self.write)(&self.bytes);
            self.bytes.clear();
        }
    }
}

/// Formats a time with all nine digits of its fraction. A time before 1970 becomes that year's
/// start.
fn rfc3339(unix_nanos: i64) -> impl Display {
    let since_epoch = Duration::from_nanos(u64::try_from(unix_nanos).unwrap_or(0));
    humantime::format_rfc3339_nanos(UNIX_EPOCH + since_epoch)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The records, without their times.
    fn log(writes: &[(Stream, &str)]) -> Vec<String> {
        let mut records = Records::default();
        let mut file = Vec::new();
        for (stream, text) in writes {
            records.add(*stream, text.as_bytes(), 0, |batch| {
                file.extend_from_slice(batch)
            });
        }
        records.finish(0, |batch| file.extend_from_slice(batch));
        let text = String::from_utf8(file).unwrap();
        text.split_terminator('\n')
            .map(|line| {
                line.strip_prefix("1970-01-01T00:00:00.000000000Z ")
                    .unwrap()
                    .into()
            })
            .collect()
    }

    #[test]
    fn lines_are_put_together_per_stream() {
        let writes = [
            (Stream::Stdout, "a"),
            (Stream::Stderr, "x\n\ny"),
            (Stream::Stdout, "b\r"),
            (Stream::Stdout, "\n"),
        ];
        assert_eq!(
            log(&writes),
            ["stderr F x", "stderr F ", "stdout F ab", "stderr P y"]
        );
    }

    #[test]
    fn only_a_line_over_the_limit_is_split() {
        let full = "x".repeat(MAX_PAYLOAD);
        assert_eq!(
            log(&[(Stream::Stdout, &full), (Stream::Stdout, "\n")]),
            [format!("stdout F {full}")]
        );
        let crlf = [
            (Stream::Stdout, full.as_str()),
            (Stream::Stdout, "\r"),
            (Stream::Stdout, "\n"),
        ];
        assert_eq!(log(&crlf), [format!("stdout F {full}")]);
        let expected = [
            format!("stdout P {full}"),
            format!("stdout P {full}"),
            "stdout F y".into(),
        ];
        assert_eq!(
            log(&[(Stream::Stdout, &format!("{full}{full}y\n"))]),
            expected
        );
        assert_eq!(
            log(&[
                (Stream::Stdout, &full),
                (Stream::Stdout, &full),
                (Stream::Stdout, "y\n")
            ]),
            expected
        );
    }

    #[test]
    fn times_cross_leap_days_and_years() {
        assert_eq!(
            rfc3339(1_709_251_199_000_000_001).to_string(),
            "2024-02-29T23:59:59.000000001Z"
        );
        assert_eq!(
            rfc3339(1_735_689_599_999_999_999).to_string(),
            "2024-12-31T23:59:59.999999999Z"
        );
        assert_eq!(
            rfc3339(4_107_542_400_000_000_000).to_string(),
            "2100-03-01T00:00:00.000000000Z"
        );
    }
}
