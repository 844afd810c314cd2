//! Reads lists of the machine's memory nodes, as the kernel writes them.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};

use crate::sys::scheduling::MAX_MEMORY_NODES;

/// Parses a list of memory nodes, such as `0-3,7`.
pub fn parse(list: &str) -> Result<Vec<usize>> {
    parse_ranges(list).with_context(|| format!("read the memory nodes \"{list:.64}\""))
}

fn parse_ranges(list: &str) -> Result<Vec<usize>> {
    let mut nodes = BTreeSet::new();
    for range in list.split(',').filter(|range| !range.is_empty()) {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let first: usize = first.trim().parse()?;
        let last: usize = last.trim().parse()?;
        ensure!(
            first <= last && last < MAX_MEMORY_NODES,
            "{range} is no range of nodes"
        );
        nodes.extend(first..=last);
    }
    Ok(Vec::from_iter(nodes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_of_nodes_has_numbers_and_ranges() {
        assert_eq!(parse("0-2, 7").unwrap(), [0, 1, 2, 7]);
        assert!(parse("").unwrap().is_empty());
        for bad in ["2-1", "0-99999999999", "all", "-1"] {
            assert!(parse(bad).is_err(), "{bad}");
        }
    }
}
