//! An app's command line, environment and working directory.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use protocol::bail_with_code;

use crate::image::RunConfig;
use crate::request::{AppConfig, EnvValue};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub struct Environment {
    /// Every variable, for the spec.
    pub text: Vec<String>,
    /// The true form of those that are not UTF-8.
    pub raw: Vec<Vec<u8>>,
    /// The entry for `HOME`, if neither the image nor the request has set that.
    pub home_entry: Option<String>,
}

/// A command replaces the image's entry point and its arguments; arguments alone replace only those.
pub fn command(app: &AppConfig, image: &RunConfig) -> Result<Vec<String>> {
    let entrypoint = if image.entrypoint == [""] {
        &[]
    } else {
        image.entrypoint.as_slice()
    };
    let command = match (app.command.as_slice(), app.args.as_slice()) {
        ([], []) => [entrypoint, &image.cmd].concat(),
        ([], args) => [entrypoint, args].concat(),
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

pub fn working_directory(app: &AppConfig, image: &RunConfig) -> PathBuf {
    Path::new("/").join(if app.working_directory.is_empty() {
        &image.working_dir
    } else {
        &app.working_directory
    })
}

/// Ours, then the image's, then the request's, and last `HOME` if none of them has a value for it.
pub fn build(
    app: &AppConfig,
    image: &RunConfig,
    hostname: &str,
    home: &str,
) -> Result<Environment> {
    let mut ours = vec![("PATH", Some(DEFAULT_PATH.as_bytes()))];
    if app.terminal {
        ours.push(("TERM", Some(b"xterm")));
    }
    ours.push(("HOSTNAME", Some(hostname.as_bytes())));

    let from_image = image.env.iter().map(|entry| match entry.split_once('=') {
        Some((name, value)) => (name, Some(value.as_bytes())),
        None => (entry.as_str(), None),
    });
    let asked = app.env.iter().map(|(name, value)| match value {
        EnvValue::Text(text) => (name.as_str(), Some(text.as_bytes())),
        EnvValue::Bytes(bytes) => (name.as_str(), Some(bytes.as_slice())),
    });

    // A later value for one of ours takes its place, and an image's bare name unsets it. Any other goes to the end.
    let mut others = Vec::new();
    for (name, value) in from_image.filter(|(name, _)| !name.is_empty()).chain(asked) {
        if name.is_empty()
            || name.contains(['=', '\0'])
            || value.is_some_and(|value| value.contains(&0))
        {
            bail_with_code!(
                InvalidArgument,
                "the environment variable {name:?} has a bad name, or a NUL byte in its value"
            );
        }
        match ours.iter_mut().find(|(own, _)| *own == name) {
            Some(own) => own.1 = value,
            None => others.extend(value.map(|value| (name, value))),
        }
    }
    let last_place: HashMap<_, _> = others
        .iter()
        .enumerate()
        .map(|(place, (name, _))| (*name, place))
        .collect();
    let others = others
        .iter()
        .enumerate()
        .filter(|(place, (name, _))| last_place[name] == *place)
        .map(|(_, pair)| *pair);
    let ours = ours
        .into_iter()
        .filter_map(|(name, value)| Some((name, value?)));
    let mut entries: Vec<_> = ours
        .chain(others)
        .map(|(name, value)| [name.as_bytes(), b"=", value].concat())
        .collect();

    entries.retain(|entry| entry != b"HOME=");
    let mut home_entry = None;
    if !entries.iter().any(|entry| entry.starts_with(b"HOME=")) {
        entries.push(
            home_entry
                .insert(format!("HOME={home}"))
                .clone()
                .into_bytes(),
        );
    }
    let text = entries
        .iter()
        .map(|entry| String::from_utf8_lossy(entry).into())
        .collect();
    entries.retain(|entry| str::from_utf8(entry).is_err());
    Ok(Environment {
        text,
        raw: entries,
        home_entry,
    })
}
