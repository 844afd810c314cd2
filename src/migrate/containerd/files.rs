//! Reads containerd's `config.toml` and the files that it imports.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use toml::{Table, Value};

use crate::migrate::source::{Setting, Source, read_table};

const NEWEST_VERSION: i64 = 4;
/// The table that has all of CRI's settings in version 2. Later versions move most of them.
const OLD_CRI_PLUGIN: &str = "io.containerd.grpc.v1.cri";

/// Reads `main_file`, then the files that it imports, then theirs. Later settings win.
pub fn read(main_file: &Path) -> Result<Source> {
    let mut source = Source::default();
    let mut pending = VecDeque::from([std::path::absolute(main_file)?]);
    let mut seen = Vec::new();
    while let Some(file) = pending.pop_front() {
        let mut table = read_table(&file)?;
        let real_path = file.canonicalize()?;
        if seen.contains(&real_path) {
            continue;
        }
        seen.push(real_path);

        put_old_settings_first(&mut table);
        source.add(&file, table, rename);
        let version = take_version(&mut source)?;
        source.version.get_or_insert(version);
        if let Some(imports) = source.take("imports") {
            pending.extend(resolve(&imports)?);
        }
    }
    Ok(source)
}

fn take_version(source: &mut Source) -> Result<i64> {
    let Some(setting) = source.take("version") else {
        return Ok(1);
    };
    let version = setting.parse()?;
    if version > NEWEST_VERSION {
        return Err(setting.error(&format!("versions up to {NEWEST_VERSION} are known")));
    }
    Ok(version)
}

/// Within one file, a setting under its new name wins over the same under its old one.
fn put_old_settings_first(table: &mut Table) {
    if let Some(Value::Table(plugins)) = table.get_mut("plugins") {
        let mut entries = Vec::from_iter(std::mem::take(plugins));
        entries.sort_by_key(|(name, _)| name != OLD_CRI_PLUGIN);
        *plugins = Table::from_iter(entries);
    }
}

/// Shortens a plugin's key. All of CRI's begin with `cri`, and any other with its type and its name,
/// such as `snapshotter.overlayfs`.
fn rename(key: &[String]) -> Vec<String> {
    let [first, plugin, rest @ ..] = key else {
        return key.into();
    };
    if !first.eq_ignore_ascii_case("plugins") {
        return key.into();
    }
    let start = match Vec::from_iter(plugin.splitn(5, '.'))[..] {
        ["cri"] | ["io", "containerd", "cri", ..] | ["io", "containerd", "grpc", _, "cri"] => {
            vec!["cri"]
        }
        ["io", "containerd", kind, _, name] => vec![kind, name],
        _ => return key.into(),
    };
    let start = start.into_iter().map(String::from);
    start.chain(rest.iter().cloned()).collect()
}

/// Returns the files that `imports` names. A pattern may match none, but a plain name must exist.
fn resolve(imports: &Setting) -> Result<Vec<PathBuf>> {
    let dir = imports.file.parent().context("a file has no directory")?;
    let mut files = Vec::new();
    for name in imports.parse::<Vec<String>>()? {
        if !name.contains('*') {
            files.push(dir.join(name));
            continue;
        }
        let pattern = Path::new(&glob::Pattern::escape(&dir.to_string_lossy())).join(name);
        let matches = glob::glob(&pattern.to_string_lossy())
            .map_err(|error| imports.error(&error.to_string()))?;
        for file in matches {
            files.push(file?);
        }
    }
    Ok(files)
}
