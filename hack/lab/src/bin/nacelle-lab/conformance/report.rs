//! Reads Ginkgo's report of a suite, and sums it up.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};
use serde_json::Value;

/// How a spec has ended.
#[derive(Clone, Copy, PartialEq)]
pub enum Outcome {
    Passed,
    Failed,
    /// The spec itself has chosen not to run.
    Skipped,
    /// The suite was stopped while the spec ran.
    Interrupted,
}

/// One test of a suite, or a step of the suite's setup that has failed.
pub struct Spec {
    /// The spec's own name, after the names of the groups that it is in.
    pub name: String,
    pub outcome: Outcome,
    /// Why the spec has not passed.
    pub message: String,
    time: Duration,
}

impl Spec {
    /// Returns whether the spec must have the cluster to itself.
    pub fn is_serial(&self) -> bool {
        self.name.contains("[Serial]")
    }

    /// Returns the pattern with which Ginkgo's `--focus` selects this spec.
    pub fn pattern(&self) -> String {
        format!(" {}$", regex::escape(&self.name))
    }
}

/// Returns the selected specs from `report.json` in `dir`, or `None` if there is no whole report.
pub fn read(dir: &Path) -> Option<Vec<Spec>> {
    let text = std::fs::read(dir.join("report.json")).ok()?;
    let report: Value = serde_json::from_slice(&text).ok()?;
    let specs = report[0]["SpecReports"].as_array()?;
    Some(specs.iter().filter_map(read_spec).collect())
}

fn read_spec(spec: &Value) -> Option<Spec> {
    let message = spec["Failure"]["Message"].as_str();
    let outcome = match spec["State"].as_str().unwrap() {
        // The report also lists the suite's setup steps, which are not tests.
        "passed" if spec["LeafNodeType"] != "It" => return None,
        "passed" => Outcome::Passed,
        // A spec that is skipped without a reason was not selected.
        "skipped" | "pending" if message.is_none() => return None,
        // critest's specs for NRI skip themselves where a runtime gets something wrong.
        "skipped" if message.is_some_and(|why| why.starts_with("spec discrepancy")) => {
            Outcome::Failed
        }
        "skipped" | "pending" => Outcome::Skipped,
        "interrupted" => Outcome::Interrupted,
        _ => Outcome::Failed,
    };
    Some(Spec {
        name: full_name(spec),
        outcome,
        message: message.unwrap_or_default().into(),
        time: Duration::from_nanos(spec["RunTime"].as_u64().unwrap_or_default()),
    })
}

fn full_name(spec: &Value) -> String {
    let mut parts = Vec::new();
    if let Some(groups) = spec["ContainerHierarchyTexts"].as_array() {
        parts.extend(groups.iter().filter_map(Value::as_str));
    }
    parts.extend(spec["LeafNodeText"].as_str());
    parts.retain(|part| !part.is_empty());
    parts.join(" ")
}

/// Prints each failure, each reason for skipping, and the totals.
pub fn summarize(specs: &[Spec]) {
    let mut passed = 0;
    let mut failed = 0;
    let mut skipped = BTreeMap::new();
    for spec in specs {
        let reason = spec.message.lines().next().unwrap_or_default();
        match spec.outcome {
            Outcome::Passed => passed += 1,
            Outcome::Skipped => *skipped.entry(reason).or_insert(0) += 1,
            Outcome::Failed | Outcome::Interrupted => {
                failed += 1;
                println!("FAILED: {}: {reason}", spec.name);
            }
        }
    }

    for (reason, count) in &skipped {
        println!("{count} skipped: {reason}");
    }
    let all_skipped: u32 = skipped.values().sum();
    println!("{passed} passed, {failed} failed, {all_skipped} skipped");
}

/// Returns the specs as JUnit XML.
pub fn junit(suite_name: &str, specs: &[Spec]) -> String {
    let mut suite = TestSuite::new(suite_name);
    for spec in specs {
        let mut status = match spec.outcome {
            Outcome::Passed => TestCaseStatus::success(),
            Outcome::Skipped => TestCaseStatus::skipped(),
            Outcome::Failed => TestCaseStatus::non_success(NonSuccessKind::Failure),
            Outcome::Interrupted => TestCaseStatus::non_success(NonSuccessKind::Error),
        };
        status.set_message(&spec.message);
        let mut case = TestCase::new(&spec.name, status);
        case.set_classname(suite_name).set_time(spec.time);
        suite.add_test_case(case);
    }
    let mut report = Report::new(suite_name);
    report.add_test_suite(suite);
    report.to_string().unwrap()
}
