//! Parses the names of signals, as images and Kubernetes write them.

use nix::libc::{SIGRTMAX, SIGRTMIN};
use nix::sys::signal::Signal;

/// Returns the number of a signal that is written like `15`, `TERM`, `SIGTERM` or `SIGRTMIN+3`.
pub fn parse(text: &str) -> Option<i32> {
    let upper = text.to_ascii_uppercase();
    let name = upper.strip_prefix("SIG").unwrap_or(&upper);
    let number = if let Some(offset) = name.strip_prefix("RTMIN") {
        SIGRTMIN() + parse_offset(offset)?
    } else if let Some(offset) = name.strip_prefix("RTMAX") {
        SIGRTMAX() + parse_offset(offset)?
    } else if let Ok(number) = name.parse() {
        number
    } else {
        parse_name(name)? as i32
    };

    if (1..=SIGRTMAX()).contains(&number) {
        Some(number)
    } else {
        None
    }
}

/// Parses what follows `RTMIN` or `RTMAX`, such as `+3`.
fn parse_offset(text: &str) -> Option<i32> {
    if text.is_empty() {
        return Some(0);
    }
    text.parse::<i8>().ok().map(i32::from)
}

/// Parses a name in upper case that has no `SIG` in front.
fn parse_name(name: &str) -> Option<Signal> {
    match name {
        "CLD" => Some(Signal::SIGCHLD),
        "IOT" => Some(Signal::SIGABRT),
        "POLL" => Some(Signal::SIGIO),
        _ => format!("SIG{name}").parse().ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling() {
        let parsed = [
            "9",
            "quit",
            "SIGTERM",
            "SIGRTMIN+3",
            "RTMAX-1",
            "0",
            "SIGRTMAX+1",
            "SIGNONE",
        ]
        .map(parse);
        assert_eq!(
            parsed,
            [
                Some(9),
                Some(3),
                Some(15),
                Some(SIGRTMIN() + 3),
                Some(SIGRTMAX() - 1),
                None,
                None,
                None
            ]
        );
    }
}
