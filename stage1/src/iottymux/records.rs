//! The CRI log format: `TIME STREAM TAG PAYLOAD`, where the tag is `F` for the end of a line and `P` for a part.

use crate::engine::Stream;

const MAX_PAYLOAD: usize = 16 << 10;
/// A batch is handed on once it is this long. Short lines grow forty-fold as records.
const BATCH: usize = 64 << 10;

#[derive(Default)]
pub struct Records {
    /// For each stream, the start of a line whose end has not come.
    unfinished: [Vec<u8>; 2],
}

impl Records {
    /// `write` gets whole records only.
    pub fn add(&mut self, stream: Stream, mut output: &[u8], time: i64, write: impl FnMut(&[u8])) {
        let mut batch = Batch::new(stream, time, write);
        let unfinished = &mut self.unfinished[stream as usize];
        while let Some(end) = memchr::memchr(b'\n', output) {
            if unfinished.is_empty() {
                batch.line(&output[..end]);
            } else {
                unfinished.extend_from_slice(&output[..end]);
                batch.line(&std::mem::take(unfinished));
            }
            output = &output[end + 1..];
        }
        unfinished.extend_from_slice(output);
        // A carriage return at the end may be the first half of a line end, so it does not count yet.
        let text = unfinished.strip_suffix(b"\r").unwrap_or(unfinished);
        let written = text.len() - batch.all_but_last_part(text).len();
        unfinished.drain(..written);
        batch.flush();
    }

    pub fn finish(self, time: i64, mut write: impl FnMut(&[u8])) {
        for (stream, unfinished) in [Stream::Stdout, Stream::Stderr]
            .into_iter()
            .zip(self.unfinished)
        {
            if !unfinished.is_empty() {
                let mut batch = Batch::new(stream, time, &mut write);
                let last = batch.all_but_last_part(&unfinished);
                batch.record(b"P ", last);
                batch.flush();
            }
        }
    }
}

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

    fn line(&mut self, line: &[u8]) {
        let last = self.all_but_last_part(line.strip_suffix(b"\r").unwrap_or(line));
        self.record(b"F ", last);
    }

    fn all_but_last_part<'a>(&mut self, mut line: &'a [u8]) -> &'a [u8] {
        while line.len() > MAX_PAYLOAD {
            self.record(b"P ", &line[..MAX_PAYLOAD]);
            line = &line[MAX_PAYLOAD..];
        }
        line
    }

    fn record(&mut self, tag: &[u8], payload: &[u8]) {
        for part in [self.prefix.as_bytes(), tag, payload, b"\n"] {
            self.bytes.extend_from_slice(part);
        }
        if self.bytes.len() >= BATCH {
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

fn rfc3339(unix_nanos: i64) -> String {
    let (seconds, nanos) = (
        unix_nanos.div_euclid(1_000_000_000),
        unix_nanos.rem_euclid(1_000_000_000),
    );
    let (mut days, of_day) = (seconds.div_euclid(86_400), seconds.rem_euclid(86_400));
    let leap_day = |year: i64| i64::from(year % 4 == 0 && (year % 100 != 0 || year % 400 == 0));

    let mut year = 1970;
    while days >= 365 + leap_day(year) {
        days -= 365 + leap_day(year);
        year += 1;
    }
    let mut month = 1;
    for length in [31, 28 + leap_day(year), 31, 30, 31, 30, 31, 31, 30, 31, 30] {
        if days < length {
            break;
        }
        days -= length;
        month += 1;
    }
    let (hour, minute, second) = (of_day / 3600, of_day / 60 % 60, of_day % 60);
    format!(
        "{year}-{month:02}-{:02}T{hour:02}:{minute:02}:{second:02}.{nanos:09}Z",
        days + 1
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The records, without their times.
    fn log(writes: &[(Stream, &str)]) -> Vec<String> {
        let (mut records, mut file) = (Records::default(), Vec::new());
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
            rfc3339(1_709_251_199_000_000_001),
            "2024-02-29T23:59:59.000000001Z"
        );
        assert_eq!(
            rfc3339(1_735_689_599_999_999_999),
            "2024-12-31T23:59:59.999999999Z"
        );
        assert_eq!(
            rfc3339(4_107_542_400_000_000_000),
            "2100-03-01T00:00:00.000000000Z"
        );
    }
}
