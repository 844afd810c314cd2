//! An app's rlimits. They are the same for every app, however the daemon was started.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use oci_spec::runtime::{PosixRlimit, PosixRlimitBuilder, PosixRlimitType as Kind};
use serde::{Deserialize, Serialize};

const UNLIMITED: u64 = u64::MAX;

const DEFAULTS: [Ulimit; 9] = [
    Ulimit {
        kind: Kind::RlimitNofile,
        soft: 1 << 20,
        hard: 1 << 20,
    },
    Ulimit {
        kind: Kind::RlimitStack,
        soft: 8 << 20,
        hard: UNLIMITED,
    },
    Ulimit {
        kind: Kind::RlimitMemlock,
        soft: 8 << 20,
        hard: 8 << 20,
    },
    Ulimit {
        kind: Kind::RlimitCore,
        soft: 0,
        hard: UNLIMITED,
    },
    Ulimit {
        kind: Kind::RlimitNproc,
        soft: UNLIMITED,
        hard: UNLIMITED,
    },
    Ulimit {
        kind: Kind::RlimitAs,
        soft: UNLIMITED,
        hard: UNLIMITED,
    },
    Ulimit {
        kind: Kind::RlimitCpu,
        soft: UNLIMITED,
        hard: UNLIMITED,
    },
    Ulimit {
        kind: Kind::RlimitData,
        soft: UNLIMITED,
        hard: UNLIMITED,
    },
    Ulimit {
        kind: Kind::RlimitFsize,
        soft: UNLIMITED,
        hard: UNLIMITED,
    },
];

/// One limit, written as `NAME=SOFT:HARD` or `NAME=BOTH`, such as `memlock=unlimited`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Ulimit {
    kind: Kind,
    soft: u64,
    hard: u64,
}

/// Returns the default limits, where each of the `configured` ones replaces that of its kind.
pub fn for_app(configured: &[Ulimit]) -> Result<Vec<PosixRlimit>> {
    let mut limits = Vec::<PosixRlimit>::new();
    for &Ulimit { kind, soft, hard } in DEFAULTS.iter().chain(configured) {
        let limit = PosixRlimitBuilder::default()
            .typ(kind)
            .soft(soft)
            .hard(hard)
            .build()?;
        limits.retain(|earlier| earlier.typ() != kind);
        limits.push(limit);
    }
    Ok(limits)
}

impl FromStr for Ulimit {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        parse(text).map_err(|error| format!("read the ulimit {text:?}: {error}"))
    }
}

fn parse(text: &str) -> Result<Ulimit> {
    let (name, values) = text
        .split_once('=')
        .context("it must be NAME=SOFT:HARD, or NAME=BOTH")?;
    let name = name.trim().to_ascii_uppercase();
    let kind = format!("RLIMIT_{}", name.trim_start_matches("RLIMIT_"))
        .parse()
        .ok()
        .context("there is no such limit; the names are nofile, memlock, core and so on")?;

    let (soft, hard) = values.split_once(':').unwrap_or((values, values));
    let soft = parse_value(soft)?;
    let hard = parse_value(hard)?;
    ensure!(soft <= hard, "the soft limit is above the hard one");
    Ok(Ulimit { kind, soft, hard })
}

/// Parses a number, or the word that the shell, systemd or Docker has for no limit.
fn parse_value(text: &str) -> Result<u64> {
    match text.trim() {
        "unlimited" | "infinity" | "-1" => Ok(UNLIMITED),
        number => number
            .parse()
            .ok()
            .with_context(|| format!("{number:?} is neither a plain number nor \"unlimited\"")),
    }
}

impl fmt::Display for Ulimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self
            .kind
            .to_string()
            .trim_start_matches("RLIMIT_")
            .to_ascii_lowercase();
        let soft = format_value(self.soft);
        let hard = format_value(self.hard);
        write!(f, "{name}={soft}:{hard}")
    }
}

fn format_value(value: u64) -> String {
    if value == UNLIMITED {
        "unlimited".into()
    } else {
        value.to_string()
    }
}

impl TryFrom<String> for Ulimit {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Ulimit> for String {
    fn from(limit: Ulimit) -> Self {
        limit.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_usual_spellings_are_taken() {
        for text in [
            "memlock=unlimited",
            "MEMLOCK = -1:-1",
            "RLIMIT_MEMLOCK=infinity",
        ] {
            assert_eq!(
                text.parse::<Ulimit>().unwrap().to_string(),
                "memlock=unlimited:unlimited"
            );
        }
        assert_eq!(
            "nofile=1024:4096".parse::<Ulimit>().unwrap().to_string(),
            "nofile=1024:4096"
        );
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, cause) in [
            ("files=1", "no such limit"),
            ("core=2:1", "above the hard"),
            ("stack=8M", "\"8M\" is"),
        ] {
            assert!(
                text.parse::<Ulimit>().unwrap_err().contains(cause),
                "{text}"
            );
        }
    }
}
