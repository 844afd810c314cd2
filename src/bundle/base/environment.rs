//! Builds an app's command line, environment and working directory.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use protocol::bail_with_code;

use crate::image::RunConfig;
use crate::request::{AppConfig, EnvValue};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// An app's variables, as `NAME=VALUE` entries.
pub struct Environment {
    /// Every entry, for the spec. Bytes that are not UTF-8 have been replaced.
    pub text: Vec<String>,
    /// The exact bytes of the entries that are not UTF-8.
    pub raw: Vec<Vec<u8>>,
    /// The entry for `HOME`, if neither the image nor the request has set it.
    pub default_home_entry: Option<String>,
}

/// A variable's name and value. It has no value if the image gives only its name.
type Variable<'a> = (&'a str, Option<&'a [u8]>);

/// Returns the app's command line. A command in the request replaces both the image's entry point
/// and its arguments. Arguments without a command replace only the image's arguments.
pub fn command(app: &AppConfig, image: &RunConfig) -> Result<Vec<String>> {
    let entrypoint = if image.entrypoint == [""] {
        &[]
    } else {
        image.entrypoint.as_slice()
    };
    let command = match (app.command.as_slice(), app.args.as_slice()) {
        ([], []) => [entrypoint, &image.cmd].concat(),
        ([], args) => [entrypoint, args].concat(),
        // This is `--entrypoint ''`, which leaves the entry point out.
        ([only], []) if app.by_cli && only.is_empty() => image.cmd.clone(),
        ([only], args) if app.by_cli && only.is_empty() => args.to_vec(),
        (command, args) => [command, args].concat(),
    };
    if command.is_empty() {
        bail_with_code!(
            InvalidArgument,
            "no command was given, and the image has none"
        );
    }
    Ok(command)
}

/// Returns the request's working directory, or else the image's, as an absolute path.
pub fn working_directory(app: &AppConfig, image: &RunConfig) -> PathBuf {
    let directory = if app.working_directory.is_empty() {
        &image.working_dir
    } else {
        &app.working_directory
    };
    Path::new("/").join(directory)
}

/// Merges the default variables, the image's and the request's, in that order. `HOME` is added last
/// if none of them has a value for it.
pub fn build(
    app: &AppConfig,
    image: &RunConfig,
    hostname: &str,
    home: &str,
) -> Result<Environment> {
    let mut entries = merge(
        default_variables(app, hostname),
        given_variables(app, image),
    )?;

    entries.retain(|entry| entry != b"HOME=");
    let mut default_home_entry = None;
    if !entries.iter().any(|entry| entry.starts_with(b"HOME=")) {
        let entry = format!("HOME={home}");
        entries.push(entry.clone().into_bytes());
        default_home_entry = Some(entry);
    }

    let text = entries
        .iter()
        .map(|entry| String::from_utf8_lossy(entry).into())
        .collect();
    entries.retain(|entry| str::from_utf8(entry).is_err());
    Ok(Environment {
        text,
        raw: entries,
        default_home_entry,
    })
}

fn default_variables<'a>(app: &AppConfig, hostname: &'a str) -> Vec<Variable<'a>> {
    let mut defaults = vec![("PATH", Some(DEFAULT_PATH.as_bytes()))];
    if app.terminal {
        defaults.push(("TERM", Some(b"xterm")));
    }
    defaults.push(("HOSTNAME", Some(hostname.as_bytes())));
    defaults
}

/// Returns the image's variables and then the request's. Those of the image that have no name are
/// skipped.
fn given_variables<'a>(app: &'a AppConfig, image: &'a RunConfig) -> Vec<Variable<'a>> {
    let mut variables = Vec::new();
    for entry in &image.env {
        let (name, value) = match entry.split_once('=') {
            Some((name, value)) => (name, Some(value.as_bytes())),
            None => (entry.as_str(), None),
        };
        if !name.is_empty() {
            variables.push((name, value));
        }
    }

    for (name, value) in &app.env {
        let value = match value {
            EnvValue::Text(text) => text.as_bytes(),
            EnvValue::Bytes(bytes) => bytes.as_slice(),
        };
        variables.push((name.as_str(), Some(value)));
    }
    variables
}

/// Returns one `NAME=VALUE` entry for each variable that has a value.
///
/// A given variable replaces a default in its place, or unsets it if it has no value. The other
/// variables follow the defaults, each at the place where it was last set.
fn merge<'a>(mut defaults: Vec<Variable<'a>>, given: Vec<Variable<'a>>) -> Result<Vec<Vec<u8>>> {
    let mut others = Vec::new();
    for (name, value) in given {
        check_variable(name, value)?;
        if let Some((_, default)) = defaults.iter_mut().find(|(known, _)| *known == name) {
            *default = value;
        } else if let Some(value) = value {
            others.push((name, value));
        }
    }

    let mut entries = Vec::new();
    for (name, value) in defaults {
        if let Some(value) = value {
            entries.push(to_entry(name, value));
        }
    }

    let last_index: HashMap<_, _> = others
        .iter()
        .enumerate()
        .map(|(index, (name, _))| (*name, index))
        .collect();
    for (index, (name, value)) in others.into_iter().enumerate() {
        if last_index[name] == index {
            entries.push(to_entry(name, value));
        }
    }
    Ok(entries)
}

fn check_variable(name: &str, value: Option<&[u8]>) -> Result<()> {
    let has_bad_name = name.is_empty() || name.contains(['=', '\0']);
    if has_bad_name || value.is_some_and(|value| value.contains(&0)) {
        bail_with_code!(
            InvalidArgument,
            "the environment variable {name:?} has a bad name, or a NUL byte in its value"
        );
    }
    Ok(())
}

fn to_entry(name: &str, value: &[u8]) -> Vec<u8> {
    [name.as_bytes(), b"=", value].concat()
}
