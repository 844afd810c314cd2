//! Writes what a plan says. Nothing that the operator has written is replaced.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use protocol::error::OrAbsent;
use toml::{Table, Value};

use super::plan::Plan;
use crate::daemon::Settings;
use crate::support::{disk, text};

impl Plan {
    /// Creates the registries' files, and adds the settings to the configuration file. If either
    /// contradicts what is there, nothing is written. Returns the files that have changed.
    pub fn apply(&self) -> Result<Vec<PathBuf>> {
        let mut changes = Vec::new();
        for (file, content) in &self.registry_files {
            match read_if_present(file)? {
                None => changes.push((file.clone(), content.clone())),
                Some(present) if present == *content => {}
                Some(_) => bail!(
                    "{} exists already with other settings, so nothing was changed",
                    file.display()
                ),
            }
        }
        // This comes last, so that it never points to files that a failure has left unwritten.
        if let Some(content) = self.completed_config()? {
            changes.push((self.config_file.clone(), content));
        }

        for (file, content) in &changes {
            write(file, content).with_context(|| format!("update {}", file.display()))?;
        }
        Ok(changes.into_iter().map(|(file, _)| file).collect())
    }

    /// Returns the configuration file's text with the settings that it lacks, if it lacks any.
    fn completed_config(&self) -> Result<Option<String>> {
        let file = &self.config_file;
        let mut content = read_if_present(file)?.unwrap_or_default();
        let present: Table = text::parse_toml(file, &content)?;

        let mut missing = Table::new();
        for (key, value) in &self.settings {
            match present.get(key) {
                None => drop(missing.insert(key.clone(), value.clone())),
                Some(other) if covers(key, other, value) => {}
                Some(other) => bail!(
                    "{} has {key} = {other} in place of {value}, so nothing was changed",
                    file.display()
                ),
            }
        }
        if missing.is_empty() {
            return Ok(None);
        }

        if !content.is_empty() && !content.ends_with('\n') {
            content.push('\n');
        }
        content += &toml::to_string(&missing)?;
        text::parse_toml::<Settings>(file, &content)?;
        Ok(Some(content))
    }
}

fn read_if_present(file: &Path) -> Result<Option<String>> {
    text::read(file)
        .or_absent()
        .with_context(|| format!("read {}", file.display()))
}

/// Returns whether the operator's value for `key` does all that the plan's would.
fn covers(key: &str, own: &Value, planned: &Value) -> bool {
    match (key, own, planned) {
        ("handler-alias", Value::Array(own), Value::Array(planned)) => {
            planned.iter().all(|alias| own.contains(alias))
        }
        // The plan's layout is only a default for those who have not chosen.
        ("cgroup-layout", ..) => true,
        _ => own == planned,
    }
}

/// Replaces a file atomically. One that exists keeps its owner and mode, and a link stays a link.
fn write(file: &Path, content: &str) -> Result<()> {
    let file = fs::canonicalize(file).or_absent()?.unwrap_or(file.into());
    let dir = file.parent().context("it has no directory")?;
    fs::create_dir_all(dir)?;

    let mut new = tempfile::NamedTempFile::new_in(dir)?;
    new.write_all(content.as_bytes())?;
    let mut mode = Permissions::from_mode(0o644);
    if let Some(old) = fs::metadata(&file).or_absent()? {
        fchown(&new, Some(old.uid()), Some(old.gid()))?;
        mode = old.permissions();
    }
    new.as_file().set_permissions(mode)?;
    new.as_file().sync_all()?;
    new.persist(&file)?;
    Ok(disk::sync_parent(&file)?)
}
