//! Versions of the CNI specification.

use anyhow::{Context, Result, ensure};

/// A major, a minor and a patch number, which compare in that order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version([u32; 3]);

impl Version {
    /// The version of a configuration that names none.
    const FIRST: Self = Self([0, 1, 0]);
    /// From this version on, a result lists interfaces and addresses, instead of having one address
    /// of each family.
    pub const LISTS: Self = Self([0, 3, 0]);
    /// From this version on, DEL gets what ADD returned.
    pub const RESULT_FOR_DEL: Self = Self([0, 4, 0]);
    /// From this version on, a result says more about interfaces, and its addresses have no
    /// `version` key.
    pub const ONE: Self = Self([1, 0, 0]);
    /// From this version on, plugins answer STATUS.
    pub const STATUS: Self = Self([1, 1, 0]);
    /// The newest version that the daemon knows.
    pub const NEWEST: Self = Self([1, 1, 0]);

    /// Parses up to three numbers with dots between them. An empty text means the first version.
    pub fn parse(text: &str) -> Result<Self> {
        if text.is_empty() {
            return Ok(Self::FIRST);
        }

        let mut numbers = [0; 3];
        let parts: Vec<_> = text.split('.').collect();
        ensure!(
            parts.len() <= numbers.len(),
            "the version {text:?} has too many parts"
        );
        for (number, part) in numbers.iter_mut().zip(parts) {
            *number = part
                .parse()
                .with_context(|| format!("read the version {text:?}"))?;
        }
        Ok(Self(numbers))
    }
}
