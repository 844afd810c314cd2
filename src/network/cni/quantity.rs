//! Parses Kubernetes' quantities, such as `1.5M`, `10Mi` and `1e6`.

/// Returns the value, rounded up as Kubernetes does. Returns `None` if it is malformed, negative or
/// too large.
pub fn parse(text: &str) -> Option<u64> {
    let text = text.strip_prefix('+').unwrap_or(text);
    let number_end = text
        .find(|c: char| !c.is_ascii_digit() && c != '.')
        .unwrap_or(text.len());
    let (number, suffix) = text.split_at(number_end);
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;

    let (power_of_1024, power_of_ten) = powers(suffix)?;
    let power_of_ten = power_of_ten.checked_sub(fraction.len().try_into().ok()?)?;
    let value = digits.checked_mul(1024_u128.pow(power_of_1024))?;
    let scale = 10_u128.checked_pow(power_of_ten.unsigned_abs())?;
    let value = if power_of_ten < 0 {
        value.div_ceil(scale)
    } else {
        value.checked_mul(scale)?
    };
    value.try_into().ok()
}

/// Returns the powers of 1024 and of 10 that a suffix stands for.
fn powers(suffix: &str) -> Option<(u32, i32)> {
    let powers = match suffix {
        "Ki" => (1, 0),
        "Mi" => (2, 0),
        "Gi" => (3, 0),
        "Ti" => (4, 0),
        "Pi" => (5, 0),
        "Ei" => (6, 0),
        "n" => (0, -9),
        "u" => (0, -6),
        "m" => (0, -3),
        "" => (0, 0),
        "k" => (0, 3),
        "M" => (0, 6),
        "G" => (0, 9),
        "T" => (0, 12),
        "P" => (0, 15),
        "E" => (0, 18),
        _ => (0, suffix.strip_prefix(['e', 'E'])?.parse().ok()?),
    };
    Some(powers)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities() {
        for (text, value) in [
            ("1500", 1500),
            ("1.5M", 1_500_000),
            ("10Mi", 10 << 20),
            ("2e6", 2_000_000),
            ("+2E+3", 2000),
            ("25e-1", 3),
            (".5k", 500),
            ("1m", 1),
            ("1.001Ki", 1026),
        ] {
            assert_eq!(parse(text), Some(value), "{text}");
        }
        assert_eq!(
            ["-1k", "M", "1e99", "1K", "1.2.3", ""].map(parse),
            [None; 6]
        );
    }
}
