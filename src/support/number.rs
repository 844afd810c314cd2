//! Parses numbers as people write them: kernel versions, decimal fractions and sizes.

use anyhow::{Context, Result};

/// Returns the first two numbers of a kernel's release. A part that is not a number counts as 0.
pub fn version(release: &str) -> Vec<u32> {
    release
        .split(['.', '-'])
        .take(2)
        .map(|part| part.parse().unwrap_or(0))
        .collect()
}

/// Multiplies a number such as `1.5` by `scale`, and rounds down. Returns `None` if the number is
/// malformed or the result is too large.
pub fn scale_decimal(number: &str, scale: u128) -> Option<u64> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let decimal_places = u32::try_from(fraction.len()).ok()?;
    let divisor = 10_u128.checked_pow(decimal_places)?;
    let scaled = digits.checked_mul(scale)? / divisor;
    u64::try_from(scaled).ok()
}

/// Parses a size such as `512m`, `1.5G` or `64MiB`, in powers of 1024.
pub fn parse_bytes(text: &str) -> Result<u64> {
    let lower = text.to_ascii_lowercase();
    let quantity = lower.trim_end_matches('b').trim_end_matches('i');
    parse_suffixed(quantity, 1024).context("write it like 512m or 2g")
}

/// Parses a number that may end in `k`, `m`, `g` or `t`, which are powers of `base`. Zero is not
/// accepted.
pub fn parse_suffixed(text: &str, base: u128) -> Option<u64> {
    let (decimal, power) = split_suffix(text);
    scale_decimal(decimal.trim(), base.pow(power)).filter(|value| *value != 0)
}

/// Returns the text without its suffix, and the power that the suffix stands for.
fn split_suffix(text: &str) -> (&str, u32) {
    for (suffix, power) in [('k', 1), ('m', 2), ('g', 3), ('t', 4)] {
        if let Some(decimal) = text.strip_suffix(suffix) {
            return (decimal, power);
        }
    }
    (text, 0)
}
