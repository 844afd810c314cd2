//! Numbers that people and kernels write with dots.

/// The first two numbers of a kernel's release.
pub fn version(release: &str) -> Vec<u32> {
    release
        .split(['.', '-'])
        .take(2)
        .map(|part| part.parse().unwrap_or(0))
        .collect()
}

/// A number such as `1.5`, times `scale`, rounded down.
pub fn scale_decimal(number: &str, scale: u128) -> Option<u64> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    (digits.checked_mul(scale)? / 10_u128.checked_pow(fraction.len().try_into().ok()?)?)
        .try_into()
        .ok()
}
