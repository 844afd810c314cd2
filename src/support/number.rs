//! Parses numbers that are written with dots: kernel versions and decimal fractions.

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
