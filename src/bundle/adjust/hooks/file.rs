//! Reads one hook file, and decides whether it applies to an app.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use oci_spec::runtime::{Hook, Hooks};
use regex_lite::Regex;
use serde::Deserialize;

use crate::request::Labels;
use crate::support::go;

/// The only version of the format that is still in use.
const VERSION: &str = "1.0.0";

/// A hook, the stages at which it runs, and the conditions that an app must meet. A condition that
/// is `None` or empty is not checked.
pub struct HookFile {
    pub hook: Hook,
    pub stages: Vec<String>,
    always: Option<bool>,
    has_bind_mounts: Option<bool>,
    /// Patterns for a key and its value. Each pair must match some annotation.
    annotations: Vec<(Regex, Regex)>,
    /// Patterns for the app's program, of which one must match.
    commands: Vec<Regex>,
}

/// What the conditions are checked against.
pub struct AppFacts {
    pub annotations: Labels,
    pub command: String,
    pub has_volumes: bool,
}

#[derive(Deserialize)]
struct Written {
    version: String,
    hook: WrittenHook,
    stages: Vec<String>,
    when: When,
}

#[derive(Deserialize)]
struct WrittenHook {
    path: String,
    args: Vec<String>,
    env: Vec<String>,
    timeout: Option<i64>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct When {
    always: Option<bool>,
    annotations: BTreeMap<String, String>,
    commands: Vec<String>,
    has_bind_mounts: Option<bool>,
}

impl HookFile {
    /// Reads and checks a file. An error names the file and the key.
    pub fn read(path: &Path) -> Result<Self> {
        let action = || format!("read {}", path.display());
        let content = std::fs::read(path).with_context(action)?;
        let written = go::Reader::new(path.display())
            .warn_of_unknown_keys()
            .json(&content)?;
        Self::check(written).with_context(action)
    }

    fn check(written: Written) -> Result<Self> {
        let Written {
            version,
            hook,
            stages,
            when,
        } = written;
        ensure!(version == VERSION, "version must be {VERSION:?}");
        ensure!(!stages.is_empty(), "stages is empty");
        for stage in &stages {
            super::list_for(&mut Hooks::default(), stage).context("stages")?;
        }
        let has_condition = when.always.is_some()
            || when.has_bind_mounts.is_some()
            || !when.annotations.is_empty()
            || !when.commands.is_empty();
        ensure!(has_condition, "when has no condition");

        let mut annotations = Vec::new();
        for (key, value) in &when.annotations {
            let compile = |pattern| compile(pattern, "when.annotations");
            annotations.push((compile(key)?, compile(value)?));
        }
        let mut commands = Vec::new();
        for pattern in &when.commands {
            commands.push(compile(pattern, "when.commands")?);
        }

        Ok(Self {
            hook: super::checked(&hook.path, &hook.args, &hook.env, hook.timeout)
                .context("hook")?,
            stages,
            always: when.always,
            has_bind_mounts: when.has_bind_mounts,
            annotations,
            commands,
        })
    }

    /// Returns whether the app meets all of the file's conditions.
    pub fn applies_to(&self, app: &AppFacts) -> bool {
        // The format lets neither of these two match if it is false.
        if self.always == Some(false) || self.has_bind_mounts == Some(false) {
            return false;
        }
        if self.has_bind_mounts.is_some() && !app.has_volumes {
            return false;
        }

        let is_its_command = |pattern: &Regex| pattern.is_match(&app.command);
        if !self.commands.is_empty() && !self.commands.iter().any(is_its_command) {
            return false;
        }
        self.annotations
            .iter()
            .all(|patterns| !matching(patterns, &app.annotations).is_empty())
    }

    /// Returns those of the app's annotations that the conditions match.
    pub fn selecting_annotations(&self, app: &AppFacts) -> Labels {
        let all_patterns = self.annotations.iter();
        all_patterns
            .flat_map(|patterns| matching(patterns, &app.annotations))
            .collect()
    }
}

fn compile(pattern: &str, key: &str) -> Result<Regex> {
    Regex::new(pattern).with_context(|| format!("{key} has the pattern {pattern:?}"))
}

fn matching((key_pattern, value_pattern): &(Regex, Regex), annotations: &Labels) -> Labels {
    let mut found = Labels::new();
    for (key, value) in annotations {
        if key_pattern.is_match(key) && value_pattern.is_match(value) {
            found.insert(key.clone(), value.clone());
        }
    }
    found
}
