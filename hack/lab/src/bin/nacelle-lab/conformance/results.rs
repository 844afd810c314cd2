//! Keeps the results of a suite that takes long, so that a run can go on after an interruption.
//!
//! The suite runs in batches, each with a directory and a report of its own. A run that finds the
//! reports of an unfinished one, for the same programs, runs only the specs that are left.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use lab::sh;
use lab::shell::{output_of, tool, write};

use super::report::{self, Outcome, Spec};

/// The file that says which programs the results are of.
const BUILD_FILE: &str = "conformance-build";

/// The directory of a run's batches.
pub struct Results {
    dir: PathBuf,
}

impl Results {
    /// Deletes the results in `dir`, unless they are of an unfinished run of the same programs.
    /// `runtime_tools` make up the runtime. With none, it is the checkout's nacelle.
    pub fn open(dir: &Path, suite: &str, runtime_tools: &[&str]) -> Self {
        let build = describe_build(suite, runtime_tools);
        if let Ok(earlier_build) = fs::read_to_string(dir.join(BUILD_FILE)) {
            if dir.join("junit.xml").exists() {
                fs::remove_dir_all(dir).unwrap();
            } else if earlier_build != build {
                println!("==> starting over, since the unfinished run was of other programs");
                fs::remove_dir_all(dir).unwrap();
            }
        }
        write(dir.join(BUILD_FILE), build);
        Self { dir: dir.into() }
    }

    /// Returns those of the specs that no batch has run to their end.
    pub fn left_of<'a>(&self, selected: &'a [Spec]) -> Vec<&'a Spec> {
        let finished = self.read();
        let left: Vec<_> = selected
            .iter()
            .filter(|spec| !finished.contains_key(&spec.name))
            .collect();
        println!("==> {} of {} specs are left", left.len(), selected.len());
        left
    }

    /// Creates the directory for another batch.
    pub fn new_batch(&self) -> PathBuf {
        let mut number = 1;
        loop {
            let dir = self.dir.join(format!("batch-{number}"));
            match fs::create_dir(&dir) {
                Ok(()) => return dir,
                Err(error) if error.kind() == ErrorKind::AlreadyExists => number += 1,
                Err(error) => panic!("create {}: {error}", dir.display()),
            }
        }
    }

    /// Writes `junit.xml`, and prints a summary. Returns whether no spec has failed.
    pub fn finish(&self, suite_name: &str, selected: &[Spec]) -> ExitCode {
        let mut finished = self.read();
        let specs: Vec<_> = selected
            .iter()
            .filter_map(|spec| finished.remove(&spec.name))
            .collect();
        report::summarize(&specs);
        assert!(
            specs.len() == selected.len(),
            "{} specs did not run to their end; the same command tries them again",
            selected.len() - specs.len()
        );
        write(
            self.dir.join("junit.xml"),
            report::junit(suite_name, &specs),
        );
        if specs.iter().any(|spec| spec.outcome == Outcome::Failed) {
            ExitCode::FAILURE
        } else {
            ExitCode::SUCCESS
        }
    }

    /// Returns each spec that a batch has run to its end, by its name.
    fn read(&self) -> BTreeMap<String, Spec> {
        let mut finished = BTreeMap::new();
        for entry in fs::read_dir(&self.dir).unwrap() {
            for spec in report::read(&entry.unwrap().path()).unwrap_or_default() {
                // A step of the suite's setup has no name. If it fails, the specs are still left.
                if spec.outcome != Outcome::Interrupted && !spec.name.is_empty() {
                    finished.insert(spec.name.clone(), spec);
                }
            }
        }
        finished
    }
}

/// Returns a text that changes with any program that takes part in the run. This one is among them,
/// since it makes the images.
fn describe_build(suite: &str, runtime_tools: &[&str]) -> String {
    let programs = if runtime_tools.is_empty() {
        "nacelle{,-stage1,-lab}"
    } else {
        "nacelle-lab"
    };
    let dir = lab::node::nacelle().with_file_name("");
    let mut build = sh(&format!("cd '{}'; sha256sum {programs}", dir.display()));
    for name in [suite, "kubelet"].iter().chain(runtime_tools) {
        // A tool's real path has its version.
        build += &format!("\n{}", tool(name).canonicalize().unwrap().display());
    }
    build
}

/// Returns the specs that have these labels and match `focus`, which it learns from a dry run.
pub fn list_specs(suite: &str, labels: &str, focus: &str) -> Vec<Spec> {
    let dir = tempfile::tempdir().unwrap();
    output_of(
        Command::new(tool(suite))
            .arg("--ginkgo.dry-run")
            .args(["--ginkgo.label-filter", labels])
            .args(["--ginkgo.focus", focus])
            .arg("--ginkgo.json-report")
            .arg(dir.path().join("report.json")),
    )
    .unwrap();
    let specs = report::read(dir.path()).unwrap();
    assert!(!specs.is_empty(), "no spec matches {focus:?}");
    specs
}
