//! Versions of the CNI specification.

use anyhow::{Context, Result, ensure};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version([u32; 3]);

impl Version {
    /// What a configuration without a version means.
    const FIRST: Self = Self([0, 1, 0]);
    /// From here on a result lists interfaces and addresses, and not one address of each family.
    pub const LISTS: Self = Self([0, 3, 0]);
    /// From here on DEL gets what ADD returned.
    pub const RESULT_FOR_DEL: Self = Self([0, 4, 0]);
    pub const ONE: Self = Self([1, 0, 0]);
    /// From here on plugins answer STATUS.
    pub const STATUS: Self = Self([1, 1, 0]);
    pub const NEWEST: Self = Self([1, 1, 0]);

    /// Up to three numbers with dots between them.
    pub fn parse(text: &str) -> Result<Self> {
        if text.is_empty() {
            return Ok(Self::FIRST);
        }
        let (mut numbers, parts) = ([0; 3], text.split('.').collect::<Vec<_>>());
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
