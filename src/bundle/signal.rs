//! Signals by name, as images and Kubernetes write them.

use nix::libc::{SIGRTMAX, SIGRTMIN};
use nix::sys::signal::Signal;

/// `15`, `TERM`, `SIGTERM` or `SIGRTMIN+3`.
pub fn parse(text: &str) -> Option<i32> {
    let upper = text.to_ascii_uppercase();
    let name = upper.strip_prefix("SIG").unwrap_or(&upper);
    let offset = |rest: &str| {
        if rest.is_empty() {
            Some(0)
        } else {
            rest.parse::<i8>().ok().map(i32::from)
        }
    };
    let number = match (name, name.split_at_checked(5)) {
        (_, Some(("RTMIN", rest))) => SIGRTMIN() + offset(rest)?,
        (_, Some(("RTMAX", rest))) => SIGRTMAX() + offset(rest)?,
        ("CLD", _) => Signal::SIGCHLD as i32,
        ("IOT", _) => Signal::SIGABRT as i32,
        ("POLL", _) => Signal::SIGIO as i32,
        _ => name
            .parse()
            .ok()
            .or_else(|| Some(format!("SIG{name}").parse::<Signal>().ok()? as i32))?,
    };
    (1..=SIGRTMAX()).contains(&number).then_some(number)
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
