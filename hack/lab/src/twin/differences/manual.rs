//! Shows the list of differences in the manual.

use std::path::PathBuf;

use super::{Difference, List};
use crate::shell::repository;

/// The list takes up the rest of the page after this line.
const MARK_IN_MANUAL: &str = "<!-- The rest of this page is written by `hack/twin docs`, \
                              from hack/lab/differences.toml. -->\n";

impl List {
    /// Returns the path of the manual's page that shows the list, and the text that the page should
    /// have.
    pub fn in_manual(&self) -> (PathBuf, String) {
        let path = repository().join("docs/from-containerd.md");
        let page = std::fs::read_to_string(&path).unwrap();
        let (before, _) = page
            .split_once(MARK_IN_MANUAL)
            .expect("the page has no mark for the list");
        (
            path,
            format!("{before}{MARK_IN_MANUAL}{}", self.to_markdown()),
        )
    }

    /// Returns a table for each area, in the order in which the list first names the areas.
    fn to_markdown(&self) -> String {
        let mut areas: Vec<&str> = Vec::new();
        for difference in &self.differences {
            if !areas.contains(&difference.area.as_str()) {
                areas.push(&difference.area);
            }
        }
        let mut text = String::new();
        for area in areas {
            text += &format!(
                "\n### {area}\n\n| subject | containerd | nacelle | why |\n|---|---|---|---|\n"
            );
            for difference in &self.differences {
                if difference.area == area {
                    text += &table_row(difference);
                }
            }
        }
        text
    }
}

fn table_row(difference: &Difference) -> String {
    let cells = [
        &difference.subject,
        &difference.containerd,
        &difference.nacelle,
        &difference.why,
    ];
    let escaped = cells.map(|cell| cell.replace('\n', " ").replace('|', "\\|"));
    format!("| {} |\n", escaped.join(" | "))
}
