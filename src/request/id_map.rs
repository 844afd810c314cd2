//! The user and group IDs of a pod's user namespace.

use anyhow::Result;
use protocol::bail_with_code;
use serde::{Deserialize, Serialize};

/// A user namespace: IDs from 0 inside, and from these on the host.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct IdMap {
    pub uids: IdRange,
    pub gids: IdRange,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct IdRange {
    pub host: u32,
    pub length: u32,
}

impl IdRange {
    /// From mappings as `uid_map` has them: inside, on the host, and length.
    pub fn new(mappings: &[[u32; 3]]) -> Result<Self> {
        let why = match *mappings {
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
            "the ID mapping [{}] {why}",
            shown.join(", ")
        )
    }
}
