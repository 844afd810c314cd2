//! Formats and parses quantities as people write them.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};

use crate::support::number;

/// Formats a size, such as `1.5 KiB` or `64 MiB`.
pub fn bytes(count: u64) -> String {
    let units = [("B", 0), ("KiB", 10), ("MiB", 20), ("GiB", 30), ("TiB", 40)];
    let (unit, shift) = units
        .into_iter()
        .rfind(|(_, shift)| count >> shift != 0)
        .unwrap_or(units[0]);

    let value = count as f64 / (1_u64 << shift) as f64;
    if shift != 0 && value < 10.0 {
        format!("{value:.1} {unit}")
    } else {
        format!("{value:.0} {unit}")
    }
}

/// Formats a size and its limit, such as `3.0 MiB of 64 MiB`. A limit of zero is left out.
pub fn bytes_of(used: u64, limit: u64) -> String {
    if limit == 0 {
        bytes(used)
    } else {
        format!("{} of {}", bytes(used), bytes(limit))
    }
}

/// Formats the time since `then`, which is in nanoseconds since the epoch. It uses the largest unit
/// of which two or more have passed.
pub fn age(then: i64) -> String {
    let seconds = (protocol::now() - then).max(0) / 1_000_000_000;
    for (unit, length) in [("d", 86_400), ("h", 3600), ("m", 60)] {
        if seconds >= 2 * length {
            return format!("{}{unit}", seconds / length);
        }
    }
    format!("{seconds}s")
}

/// Formats nanoseconds since the epoch as RFC 3339, to the millisecond.
pub fn time(nanos: i64) -> String {
    let time = UNIX_EPOCH + Duration::from_nanos(nanos.unsigned_abs());
    humantime::format_rfc3339_millis(time).to_string()
}

/// Parses a time, or a duration that stands for the time so long ago.
pub fn parse_time(text: &str) -> Result<SystemTime> {
    if let Ok(duration) = humantime::parse_duration(text) {
        let time = SystemTime::now().checked_sub(duration);
        return Ok(time.unwrap_or(UNIX_EPOCH).max(UNIX_EPOCH));
    }
    humantime::parse_rfc3339_weak(text)
        .ok()
        .context("write it like 10m or 2026-01-31T12:00:00Z")
}

/// Parses bits per second such as `10mbit` or `500k`, in powers of 1000.
pub fn parse_rate(text: &str) -> Result<u64> {
    let lower = text.to_ascii_lowercase();
    let quantity = lower.trim_end_matches("bit");
    number::parse_suffixed(quantity, 1000).context("write it like 500kbit or 10mbit")
}

/// Parses a number of CPUs such as `0.5`, and returns it in thousandths.
pub fn parse_millicpus(text: &str) -> Result<u64> {
    number::scale_decimal(text.trim(), 1000)
        .filter(|millicpus| *millicpus >= 10)
        .context("write it like 0.5 or 2; the least is 0.01")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_both_ways() {
        assert_eq!(
            [0, 1023, 1536, 64 << 20].map(bytes),
            ["0 B", "1023 B", "1.5 KiB", "64 MiB"]
        );
        assert_eq!(
            ["64m", "64MiB", "1.5G", "-1", "m", "0"].map(|text| number::parse_bytes(text).ok()),
            [
                Some(64 << 20),
                Some(64 << 20),
                Some(3 << 29),
                None,
                None,
                None
            ]
        );
        assert_eq!(
            (
                parse_rate("2.5Mbit").unwrap(),
                parse_millicpus(".5").unwrap()
            ),
            (2_500_000, 500)
        );
    }
}
