//! The user and group IDs of a pod's user namespace.

use anyhow::Result;
use protocol::bail_with_code;

/// The host's IDs that a user namespace's IDs stand for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct IdMap {
    pub uids: IdRange,
    pub gids: IdRange,
}

/// A range of IDs that starts at 0 inside the namespace, and at `host` on the host.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct IdRange {
    pub host: u32,
    pub length: u32,
}

impl IdRange {
    /// Checks and converts mappings in the form of `uid_map`: the first ID inside, the first ID on
    /// the host, and the length. There must be exactly one, which starts at 0 inside and leaves out
    /// the host's root.
    pub fn new(mappings: &[[u32; 3]]) -> Result<Self> {
        let problem = match *mappings {
            [[_, 0, _]] => "includes the host's root",
            [[0, host, length]] if length > 0 && host.checked_add(length).is_some() => {
                return Ok(Self { host, length });
            }
            [[0, ..]] => "is empty, or runs past the highest ID",
            [_] => "leaves out the pod's root",
            _ => "must be exactly one range",
        };

        let shown: Vec<_> = mappings
            .iter()
            .map(|[inside, host, length]| format!("{inside}:{host}:{length}"))
            .collect();
        bail_with_code!(
            InvalidArgument,
            "the ID mapping [{}] {problem}",
            shown.join(", ")
        )
    }
}
