//! Keeps a log within the operator's limits on its rate and its size.
//!
//! Records beyond a limit are dropped, so the app never waits. The log itself says where a gap
//! begins, and afterwards how many records it has.

use std::time::{Duration, Instant};

use protocol::Log;

use super::records;
use crate::engine::Stream;

/// The part of the size limit that is kept free, for the records that mark one gap.
const ROOM_FOR_NOTICES: u64 = 512;

/// Decides which records of one log are written.
pub struct Cap {
    max_bytes_per_second: u64,
    max_bytes: u64,
    /// When the current second began, and how many bytes it has had.
    second: (Instant, u64),
    /// The gap that is open, if the last record was dropped.
    gap: Option<Gap>,
    /// For each stream, whether its last written record was only a part of a line.
    is_in_line: [bool; 2],
}

/// A run of dropped records.
struct Gap {
    records: u64,
    /// The file's length when it ran out of room, if it has. Nothing more is written until it is
    /// shorter, although a short record might fit.
    full_at: Option<u64>,
}

impl Cap {
    /// Returns the cap of a log, or `None` if it has no limit.
    pub fn for_log(log: &Log) -> Option<Self> {
        if log.max_bytes_per_second == 0 && log.max_bytes == 0 {
            return None;
        }
        let or_unlimited = |limit| if limit == 0 { u64::MAX } else { limit };
        Some(Self {
            max_bytes_per_second: or_unlimited(log.max_bytes_per_second),
            max_bytes: or_unlimited(log.max_bytes),
            second: (Instant::now(), 0),
            gap: None,
            is_in_line: [false; 2],
        })
    }

    /// Returns what to write for the whole `records`, to a file that has `file_length` bytes.
    pub fn filter(&mut self, records: &[u8], file_length: u64, now: Instant) -> Vec<u8> {
        if now.duration_since(self.second.0) >= Duration::from_secs(1) {
            self.second = (now, 0);
        }

        let mut output = Vec::new();
        for record in records.split_inclusive(|byte| *byte == b'\n') {
            let length = file_length + output.len() as u64;
            if !self.has_room_for(record, length) {
                let limit = format!("{} bytes", self.max_bytes);
                // An empty file is not full, even if this record is too long for it.
                let gap = self.open_gap(&limit, &mut output);
                gap.full_at.get_or_insert(length.max(1));
            } else if self.second.1 >= self.max_bytes_per_second {
                let limit = format!("{} bytes a second", self.max_bytes_per_second);
                self.open_gap(&limit, &mut output);
            } else {
                self.close_gap(&mut output);
                self.admit(record, &mut output);
            }
            if let Some(gap) = &mut self.gap {
                gap.records += 1;
            }
        }
        output
    }

    /// Returns what to write at the log's end.
    pub fn finish(mut self) -> Vec<u8> {
        let mut output = Vec::new();
        self.close_gap(&mut output);
        output
    }

    fn has_room_for(&self, record: &[u8], file_length: u64) -> bool {
        let full_at = self.gap.as_ref().and_then(|gap| gap.full_at);
        let is_still_full = full_at.is_some_and(|full_at| file_length >= full_at);
        !is_still_full && file_length + record.len() as u64 + ROOM_FOR_NOTICES <= self.max_bytes
    }

    fn admit(&mut self, record: &[u8], output: &mut Vec<u8>) {
        let (stream, goes_on) = records::stream_and_continuation(record);
        self.is_in_line[stream as usize] = goes_on;
        self.second.1 += record.len() as u64;
        output.extend_from_slice(record);
    }

    /// Returns the open gap. If there is none, this begins one, and says so in `output`.
    fn open_gap(&mut self, limit: &str, output: &mut Vec<u8>) -> &mut Gap {
        if self.gap.is_none() {
            // A reader would join a line that is left unfinished to the next one.
            for stream in [Stream::Stdout, Stream::Stderr] {
                if std::mem::take(&mut self.is_in_line[stream as usize]) {
                    output.extend(records::single_line(stream, "", protocol::now()));
                }
            }
            output.extend(notice(&format!(
                "dropping output, because this log is limited to {limit}"
            )));
        }
        self.gap.get_or_insert(Gap {
            records: 0,
            full_at: None,
        })
    }

    fn close_gap(&mut self, output: &mut Vec<u8>) {
        if let Some(gap) = self.gap.take() {
            output.extend(notice(&format!("dropped {} records", gap.records)));
        }
    }
}

fn notice(text: &str) -> Vec<u8> {
    records::single_line(Stream::Stderr, &format!("nacelle: {text}"), protocol::now())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cap(max_bytes_per_second: u64, max_bytes: u64) -> Cap {
        let log = Log {
            max_bytes_per_second,
            max_bytes,
            ..Log::default()
        };
        Cap::for_log(&log).unwrap()
    }

    /// Returns the records without their times.
    fn lines(output: Vec<u8>) -> Vec<String> {
        let text = String::from_utf8(output).unwrap();
        let without_time = |line: &str| line.split_once(' ').unwrap().1.to_owned();
        text.lines().map(without_time).collect()
    }

    #[test]
    fn each_second_has_its_share_and_a_gap_ends_an_unfinished_line() {
        let mut cap = cap(20, 0);
        let now = Instant::now();
        let records = b"T stdout F a\nT stdout P b\nT stdout F c\nT stdout F d\n";
        assert_eq!(
            lines(cap.filter(records, 0, now)),
            [
                "stdout F a",
                "stdout P b",
                "stdout F ",
                "stderr F nacelle: dropping output, because this log is limited to 20 bytes a second",
            ]
        );
        assert!(cap.filter(b"T stdout F e\n", 0, now).is_empty());

        let later = now + Duration::from_secs(1);
        assert_eq!(
            lines(cap.filter(b"T stdout F f\n", 0, later)),
            ["stderr F nacelle: dropped 3 records", "stdout F f"]
        );
        assert!(cap.finish().is_empty());
    }

    #[test]
    fn a_full_log_takes_nothing_until_it_is_rotated() {
        let mut cap = cap(0, 1000);
        let now = Instant::now();
        let long = format!("T stdout F {}\n", "x".repeat(300));
        let mut file = cap.filter(long.repeat(3).as_bytes(), 0, now);
        let length = file.len() as u64;
        assert!(cap.filter(b"T stdout F short\n", length, now).is_empty());

        assert_eq!(
            lines(cap.filter(b"T stdout F new\n", 0, now)),
            ["stderr F nacelle: dropped 3 records", "stdout F new"]
        );
        file.extend(cap.filter(long.as_bytes(), length, now));
        assert!(lines(file).len() == 3);
    }

    #[test]
    fn a_record_that_fits_in_no_file_does_not_end_the_log() {
        let mut cap = cap(0, 1000);
        let long = format!("T stdout F {}\n", "x".repeat(2000));
        cap.filter(long.as_bytes(), 0, Instant::now());
        let after_rotation = lines(cap.filter(b"T stdout F new\n", 0, Instant::now()));
        assert_eq!(after_rotation[1], "stdout F new");
    }

    #[test]
    fn the_notices_fit_within_the_size() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let mut cap = cap(random.u64(0..600), 4000);
            let mut now = Instant::now();
            let mut file = Vec::new();
            for _ in 0..100 {
                let kind = random.choice(["stdout P", "stderr P", "stdout F"]).unwrap();
                let record = format!("T {kind} {}\n", "x".repeat(random.usize(0..200)));
                now += Duration::from_millis(random.u64(0..400));
                file.extend(cap.filter(record.as_bytes(), file.len() as u64, now));
            }
            file.extend(cap.finish());
            assert!(file.len() <= 4000);
        }
    }
}
