//! An app's rlimits. They do not depend on how the daemon was started.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use oci_spec::runtime::{PosixRlimit, PosixRlimitBuilder, PosixRlimitType as Kind};
use protocol::error::{Code, ContextWithCode};
use serde::{Deserialize, Serialize};

use crate::bundle::Request;
use crate::request;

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

/// Returns an app's limits. Its own replace the `configured` ones, which replace the defaults.
pub fn for_app(configured: &[Ulimit], request: &Request<'_>) -> Result<Vec<PosixRlimit>> {
    let mut limits = Vec::new();
    for limit in DEFAULTS.iter().chain(configured) {
        limit.replace_in(&mut limits)?;
    }

    let mut seen = Vec::new();
    for asked in &request.app.security.ulimits {
        let limit = convert(asked, &seen, request.uses_host_kernel())
            .context_with_code(Code::InvalidArgument, || {
                format!("set the ulimit {:.40}", asked.name)
            })?;
        seen.push(limit.kind);
        limit.replace_in(&mut limits)?;
    }
    Ok(limits)
}

/// Checks a limit of the request. `seen` are the kinds of those before it.
fn convert(asked: &request::Ulimit, seen: &[Kind], uses_host_kernel: bool) -> Result<Ulimit> {
    let value = |number: i64| match number {
        -1 => Ok(UNLIMITED),
        _ => u64::try_from(number)
            .ok()
            .with_context(|| format!("{number} is neither a limit nor -1")),
    };
    let limit = Ulimit::new(&asked.name, value(asked.soft)?, value(asked.hard)?)?;
    ensure!(!seen.contains(&limit.kind), "it is given twice");

    if limit.kind == Kind::RlimitNofile && uses_host_kernel {
        return fit_open_files(limit);
    }
    Ok(limit)
}

/// Turns "unlimited" into the kernel's own limit on open files, and refuses a number above that.
fn fit_open_files(limit: Ulimit) -> Result<Ulimit> {
    const FILE: &str = "/proc/sys/fs/nr_open";
    let text = std::fs::read_to_string(FILE).with_context(|| format!("read {FILE}"))?;
    let most: u64 = text.trim().parse()?;

    let fit = |value: u64| {
        ensure!(
            value == UNLIMITED || value <= most,
            "{value} is above the node's fs.nr_open, which is {most}"
        );
        Ok(value.min(most))
    };
    Ok(Ulimit {
        soft: fit(limit.soft)?,
        hard: fit(limit.hard)?,
        ..limit
    })
}

impl Ulimit {
    /// Checks a limit. Its name is in either case, with or without `RLIMIT_` in front.
    pub(in crate::bundle) fn new(name: &str, soft: u64, hard: u64) -> Result<Self> {
        let name = name.trim().to_ascii_uppercase();
        let kind = format!("RLIMIT_{}", name.trim_start_matches("RLIMIT_"))
            .parse()
            .ok()
            .context("there is no such limit; the names are nofile, memlock, core and so on")?;
        ensure!(soft <= hard, "the soft limit is above the hard one");
        Ok(Self { kind, soft, hard })
    }

    /// Adds the limit to a spec's list, in place of any of its kind.
    pub(in crate::bundle) fn replace_in(self, limits: &mut Vec<PosixRlimit>) -> Result<()> {
        let limit = PosixRlimitBuilder::default()
            .typ(self.kind)
            .soft(self.soft)
            .hard(self.hard)
            .build()?;
        limits.retain(|earlier| earlier.typ() != self.kind);
        limits.push(limit);
        Ok(())
    }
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
    let (soft, hard) = values.split_once(':').unwrap_or((values, values));
    Ulimit::new(name, parse_value(soft)?, parse_value(hard)?)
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
