//! Checks that the Markdown files have no broken link and no unfilled placeholder.

use std::fs;
use std::path::{Path, PathBuf};

use regex::Regex;

use crate::shell::repository;

/// Returns the Markdown files below `dir`, other than those of git and of builds.
fn markdown_files(dir: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in fs::read_dir(dir).unwrap() {
        let entry = entry.unwrap();
        let path = entry.path();
        if entry.file_type().unwrap().is_dir() {
            if !path.ends_with(".git") && !path.ends_with("target") {
                files.extend(markdown_files(&path));
            }
        } else if path.extension().is_some_and(|extension| extension == "md") {
            files.push(path);
        }
    }
    files
}

/// Returns a page without its fenced code blocks.
fn prose(page: &str) -> String {
    let mut prose = String::new();
    let mut is_in_code = false;
    for line in page.split_inclusive('\n') {
        if line.trim_start().starts_with("```") {
            is_in_code = !is_in_code;
        } else if !is_in_code {
            prose += line;
        }
    }
    prose
}

/// Returns the anchor that GitHub gives to each heading of a page.
fn anchors(page: &str) -> Vec<String> {
    let mut anchors = Vec::new();
    for line in prose(page).lines() {
        if !line.starts_with('#') {
            continue;
        }
        let mut plain = line.trim_start_matches('#').trim().to_lowercase();
        plain.retain(|letter| letter.is_alphanumeric() || " -_".contains(letter));
        let plain = plain.replace(' ', "-");

        // A repeated heading gets a number.
        let mut anchor = plain.clone();
        let mut repeats = 0;
        while anchors.contains(&anchor) {
            repeats += 1;
            anchor = format!("{plain}-{repeats}");
        }
        anchors.push(anchor);
    }
    anchors
}

/// Returns the targets of the relative links in a file that lead to no file or to no heading.
fn broken_links(file: &Path) -> Vec<String> {
    let inline_code = Regex::new(r"`[^`]*`").unwrap();
    let link = Regex::new(r"\]\(([^)\s]+)\)").unwrap();
    let text = prose(&fs::read_to_string(file).unwrap());

    let mut broken = Vec::new();
    for captures in link.captures_iter(&inline_code.replace_all(&text, "")) {
        let target = &captures[1];
        let has_scheme = target.contains(':');
        if !has_scheme && !resolves(file, target) {
            broken.push(target.to_owned());
        }
    }
    broken
}

/// Returns whether `target`, as linked from `file`, exists.
fn resolves(file: &Path, target: &str) -> bool {
    let (path, anchor) = target.split_once('#').unwrap_or((target, ""));
    let linked = if path.is_empty() {
        file.to_owned()
    } else {
        file.parent().unwrap().join(path)
    };
    if anchor.is_empty() {
        return linked.exists();
    }
    fs::read_to_string(linked).is_ok_and(|page| anchors(&page).contains(&anchor.to_owned()))
}

#[test]
fn every_relative_link_resolves() {
    let files = markdown_files(&repository());
    assert!(files.contains(&repository().join("docs/cli.md")));
    let mut problems = Vec::new();
    for file in files {
        for target in broken_links(&file) {
            problems.push(format!("{}: {target}", file.display()));
        }
    }
    assert!(problems.is_empty(), "broken:\n{}", problems.join("\n"));
}

#[test]
fn no_placeholder_is_left() {
    let placeholder = Regex::new(r"@@\w+@@").unwrap();
    for file in markdown_files(&repository()) {
        if let Some(found) = placeholder.find(&fs::read_to_string(&file).unwrap()) {
            panic!("{} has {}", file.display(), found.as_str());
        }
    }
}

#[test]
fn a_missing_file_or_heading_is_found() {
    let dir = tempfile::tempdir().unwrap();
    let file = dir.path().join("page.md");
    let page = "# An app's `log`\n## Twice\n## Twice\n\
                [a](#an-apps-log) [b](page.md#twice-1) [c](https://example.com) `[d](code)`\n\
                [e](gone.md) [f](page.md#gone) [g](#comment)\n\
                ```sh\n# comment\n[h](code)\n```\n";
    fs::write(&file, page).unwrap();
    assert_eq!(broken_links(&file), ["gone.md", "page.md#gone", "#comment"]);
}
