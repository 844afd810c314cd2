//! Checks that dependencies between the folders point one way, in the order in which
//! `docs/architecture.md` lists them.
//!
//! Cargo does the same for the crates, since it allows no cycle between them.

use std::fs;
use std::path::{Path, PathBuf};

use crate::shell::repository;

/// Returns the modules of `source_dir` that the architecture's tables list, from the top down.
fn listed_modules(source_dir: &str) -> Vec<String> {
    let page = fs::read_to_string(repository().join("docs/architecture.md")).unwrap();
    let row_start = format!("| `{source_dir}/");
    let mut modules = Vec::new();
    for line in page.lines() {
        if let Some(rest) = line.strip_prefix(&row_start) {
            modules.push(leading_name(rest).to_owned());
        }
    }
    modules
}

/// Returns the Rust identifier at the start of `text`, which is empty if there is none.
fn leading_name(text: &str) -> &str {
    let end = text.find(|letter: char| !letter.is_alphanumeric() && letter != '_');
    &text[..end.unwrap_or(text.len())]
}

fn rust_files(path: &Path) -> Vec<PathBuf> {
    if path.is_dir() {
        let entries = fs::read_dir(path).unwrap();
        entries
            .flat_map(|entry| rust_files(&entry.unwrap().path()))
            .collect()
    } else if path.extension().is_some_and(|extension| extension == "rs") {
        vec![path.to_owned()]
    } else {
        Vec::new()
    }
}

/// Returns the modules that `source` names after `crate::`, and that are not in `allowed`.
fn forbidden_imports<'a>(source: &'a str, allowed: &[String]) -> Vec<&'a str> {
    let mut names = Vec::new();
    for path in source.split("crate::").skip(1) {
        if let Some(group) = path.strip_prefix('{') {
            let (members, _) = group.split_once('}').unwrap();
            names.extend(members.split(',').map(|member| leading_name(member.trim())));
        } else {
            names.push(leading_name(path));
        }
    }
    names.retain(|name| !allowed.iter().any(|module| module == name));
    names
}

fn assert_dependencies_point_down(source_dir: &str) {
    let modules = listed_modules(source_dir);
    for entry in fs::read_dir(repository().join(source_dir)).unwrap() {
        let path = entry.unwrap().path();
        let module = path.file_stem().unwrap().to_str().unwrap();
        // These are entry points, which may use anything.
        if ["bin", "fuzzing", "lib", "main"].contains(&module) {
            continue;
        }

        let Some(position) = modules.iter().position(|listed| listed == module) else {
            panic!("docs/architecture.md does not list {}", path.display());
        };
        for file in rust_files(&path) {
            let source = fs::read_to_string(&file).unwrap();
            let forbidden = forbidden_imports(&source, &modules[position..]);
            assert!(
                forbidden.is_empty(),
                "{} uses {forbidden:?}, which is not listed below it",
                file.display()
            );
        }
    }
}

#[test]
fn the_daemons_dependencies_point_one_way() {
    assert_dependencies_point_down("src");
}

#[test]
fn the_supervisors_dependencies_point_one_way() {
    assert_dependencies_point_down("stage1/src");
}

#[test]
fn an_import_from_above_is_found() {
    let source =
        "use crate::support::id;\nuse crate::{cri, support};\nfn run() { crate::pod::start() }";
    assert_eq!(
        forbidden_imports(source, &["support".to_owned()]),
        ["cri", "pod"]
    );
}
