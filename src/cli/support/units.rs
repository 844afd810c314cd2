//! Quantities, as people read and write them.

use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result};

pub fn bytes(count: u64) -> String {
    let steps = [("B", 0), ("KiB", 10), ("MiB", 20), ("GiB", 30), ("TiB", 40)];
    let (unit, shift) = steps
        .into_iter()
        .rfind(|(_, shift)| count >> shift != 0)
        .unwrap_or(steps[0]);
    let value = count as f64 / (1_u64 << shift) as f64;
    format!("{value:.*} {unit}", usize::from(shift != 0 && value < 10.0))
}

/// `used`, and the limit if there is one.
pub fn bytes_of(used: u64, limit: u64) -> String {
    if limit == 0 {
        bytes(used)
    } else {
        format!("{} of {}", bytes(used), bytes(limit))
    }
}

/// The time since then, in its one largest unit that shows two or more.
pub fn age(then: i64) -> String {
    let seconds = (protocol::now() - then).max(0) / 1_000_000_000;
    let (unit, length) = [("d", 86_400), ("h", 3600), ("m", 60)]
        .into_iter()
        .find(|(_, length)| seconds >= 2 * length)
        .unwrap_or(("s", 1));
    format!("{}{unit}", seconds / length)
}

pub fn time(nanos: i64) -> String {
    humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_nanos(nanos.unsigned_abs()))
        .to_string()
}

/// `512m`, `1.5G` or `64MiB`, in powers of 1024.
pub fn parse_bytes(text: &str) -> Result<u64> {
    let lower = text.to_ascii_lowercase();
    scaled(lower.trim_end_matches('b').trim_end_matches('i'), 1024)
        .context("write it like 512m or 2g")
}

/// `10mbit` or `500k`, in powers of 1000.
pub fn parse_rate(text: &str) -> Result<u64> {
    scaled(text.to_ascii_lowercase().trim_end_matches("bit"), 1000)
        .context("write it like 500kbit or 10mbit")
}

pub fn parse_millicpus(text: &str) -> Result<u64> {
    times(text, 1000)
        .filter(|millicpus| *millicpus >= 10)
        .context("write it like 0.5 or 2; the least is 0.01")
}

fn scaled(text: &str, base: u128) -> Option<u64> {
    let suffixed = ['k', 'm', 'g', 't']
        .into_iter()
        .zip(1..)
        .find_map(|(suffix, power)| Some((text.strip_suffix(suffix)?, power)));
    let (number, power) = suffixed.unwrap_or((text, 0));
    times(number, base.pow(power)).filter(|value| *value != 0)
}

fn times(decimal: &str, scale: u128) -> Option<u64> {
    crate::support::number::scale_decimal(decimal.trim(), scale)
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
            ["64m", "64MiB", "1.5G", "-1", "m", "0"].map(|text| parse_bytes(text).ok()),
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
