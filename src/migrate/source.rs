//! Holds another runtime's settings as a flat list, from which a translation takes them one by one.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde::de::DeserializeOwned;
use toml::{Table, Value};

use crate::support::text;

/// One value, other than a table, and where it was written.
#[derive(Clone)]
pub struct Setting {
    /// The key by which translations know it, whatever the version of its file.
    pub key: Vec<String>,
    written_key: Vec<String>,
    pub file: PathBuf,
    pub value: Value,
}

/// The settings that no translation has taken yet.
#[derive(Default)]
pub struct Source {
    /// The files that were read, in order.
    pub files: Vec<PathBuf>,
    /// The version of the first file's format, if that has versions.
    pub version: Option<i64>,
    pub settings: Vec<Setting>,
    /// The tables that have no settings. A name alone can define a handler.
    empty_tables: Vec<Setting>,
}

impl Setting {
    /// Returns whether the key begins with `pattern`, in which `*` stands for any one name. As in
    /// Go, the case of letters does not matter.
    pub fn is_under(&self, pattern: &[&str]) -> bool {
        let mut pairs = pattern.iter().zip(&self.key);
        pattern.len() <= self.key.len()
            && pairs.all(|(wanted, name)| *wanted == "*" || wanted.eq_ignore_ascii_case(name))
    }

    /// Returns the key as its file spells it.
    pub fn name(&self) -> String {
        self.name_at_depth(self.key.len())
    }

    /// Returns how the file spells the first `depth` parts of the key.
    pub fn name_at_depth(&self, depth: usize) -> String {
        let length = self
            .written_key
            .len()
            .saturating_sub(self.key.len() - depth);
        let mut parts = Vec::new();
        for part in &self.written_key[..length] {
            // A registry's table may be named by a URL that has a password.
            let part = part.rsplit('@').next().unwrap_or_default();
            if part.contains(['.', ':', '*', ' ']) {
                parts.push(format!("{part:?}"));
            } else {
                parts.push(part.into());
            }
        }
        parts.join(".")
    }

    /// Returns the value. The error does not quote it, since it may be a secret.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        let kind = self.value.type_str();
        let outcome = self.value.clone().try_into();
        outcome.map_err(|_| self.error(&format!("this {kind} is of the wrong type")))
    }

    /// Returns a duration that is text as Go writes it, or a number of nanoseconds.
    pub fn parse_duration(&self) -> Result<Duration> {
        if self.value.is_integer() {
            return Ok(Duration::from_nanos(self.parse()?));
        }
        humantime::parse_duration(&self.parse::<String>()?)
            .map_err(|_| self.error("it is not a duration, such as 5m"))
    }

    /// Returns an error that names the file and the key.
    pub fn error(&self, problem: &str) -> anyhow::Error {
        anyhow!("{}: {}: {problem}", self.file.display(), self.name())
    }

    /// Returns whether the value is false, zero or empty, which most settings are by default.
    pub fn is_empty(&self) -> bool {
        match &self.value {
            Value::Boolean(value) => !value,
            Value::Integer(value) => *value == 0,
            Value::String(value) => value.is_empty(),
            Value::Array(value) => value.is_empty(),
            _ => false,
        }
    }
}

impl Source {
    /// Adds a file's settings, which replace earlier ones. `rename` turns a key as it is written into
    /// the one that translations know.
    pub fn add(&mut self, file: &Path, table: Table, rename: fn(&[String]) -> Vec<String>) {
        self.files.push(file.into());
        let mut values = Vec::new();
        flatten(&[], table, &mut values);
        for (written_key, value) in values {
            let key = rename(&written_key);
            let setting = Setting {
                key,
                written_key,
                file: file.into(),
                value,
            };
            if setting.value.is_table() {
                self.empty_tables.push(setting);
            } else {
                self.settings.retain(|earlier| earlier.key != setting.key);
                self.settings.push(setting);
            }
        }
    }

    /// Removes and returns all settings whose keys begin with `pattern`.
    pub fn take_under(&mut self, pattern: &[&str]) -> Vec<Setting> {
        let is_wanted = |setting: &mut Setting| setting.is_under(pattern);
        self.settings.extract_if(.., is_wanted).collect()
    }

    /// Removes the setting whose key has these parts. Returns it unless it is empty.
    pub fn take_at(&mut self, key: &[&str]) -> Option<Setting> {
        self.take_even_if_empty(key).filter(|it| !it.is_empty())
    }

    /// Removes and returns the setting whose key has these parts.
    pub fn take_even_if_empty(&mut self, key: &[&str]) -> Option<Setting> {
        let is_wanted = |it: &mut Setting| it.key.len() == key.len() && it.is_under(key);
        self.settings.extract_if(.., is_wanted).last()
    }

    /// Does as [`Self::take_at`], for a key whose parts are joined by dots.
    pub fn take(&mut self, key: &str) -> Option<Setting> {
        self.take_at(&Vec::from_iter(key.split('.')))
    }

    /// Takes a setting, and returns its value.
    pub fn take_value<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        self.take(key).map(|setting| setting.parse()).transpose()
    }

    /// Returns the names of the tables directly below `parent`, in the order of the files. Empty ones
    /// come last.
    pub fn names_under(&self, parent: &[&str]) -> Vec<String> {
        let mut names = Vec::new();
        for setting in self.settings.iter().chain(&self.empty_tables) {
            if let Some(name) = setting.key.get(parent.len())
                && setting.is_under(parent)
                && !names.contains(name)
            {
                names.push(name.clone());
            }
        }
        names
    }
}

/// Reads a TOML file.
pub fn read_table(file: &Path) -> Result<Table> {
    let content = text::read(file).with_context(|| format!("read {}", file.display()))?;
    text::parse_toml(file, &content)
}

fn flatten(parent: &[String], table: Table, values: &mut Vec<(Vec<String>, Value)>) {
    for (name, value) in table {
        let key = [parent, &[name]].concat();
        match value {
            Value::Table(table) if !table.is_empty() => flatten(&key, table, values),
            value => values.push((key, value)),
        }
    }
}
