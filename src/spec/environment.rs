//! An app's command line, environment and working directory.

use std::path::{Path, PathBuf};

use anyhow::Result;
use stage1::refuse;

use super::{AppConfig, EnvValue};
use crate::image::RunConfig;

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub struct Environment {
    /// Every variable, for the spec.
    pub text: Vec<String>,
    /// The true form of those that are not UTF-8.
    pub raw: Vec<Vec<u8>>,
}

/// A command replaces the image's entry point and its arguments; arguments alone replace only those.
pub fn command(app: &AppConfig, image: &RunConfig) -> Result<Vec<String>> {
    let entrypoint = if image.entrypoint == [""] { &[] } else { image.entrypoint.as_slice() };
    let command = match (app.command.as_slice(), app.args.as_slice()) {
        ([], []) => [entrypoint, &image.cmd].concat(),
        ([], args) => [entrypoint, args].concat(),
        (command, args) => [command, args].concat(),
    };
    if command.is_empty() {
        refuse!(InvalidArgument, "no command was given, and the image has none");
    }
    Ok(command)
}

pub fn working_directory(app: &AppConfig, image: &RunConfig) -> PathBuf {
    Path::new("/").join(if app.working_directory.is_empty() { &image.working_dir } else { &app.working_directory })
}

/// Ours, then the image's, then the request's. A later value takes an earlier one's place.
pub fn build(app: &AppConfig, image: &RunConfig, hostname: &str, home: &str) -> Result<Environment> {
    let ours = [("PATH", DEFAULT_PATH), ("HOSTNAME", hostname), ("HOME", home)];
    let from_image = image.env.iter().filter_map(|entry| entry.split_once('=')).filter(|(name, _)| !name.is_empty());
    let asked = app.env.iter().map(|(name, value)| match value {
        EnvValue::Text(text) => (name.as_str(), text.as_bytes()),
        EnvValue::Bytes(bytes) => (name.as_str(), bytes.as_slice()),
    });

    let (mut entries, mut places) = (Vec::new(), std::collections::HashMap::new());
    for (name, value) in ours.into_iter().chain(from_image).map(|(name, value)| (name, value.as_bytes())).chain(asked) {
        if name.is_empty() || name.contains(['=', '\0']) || value.contains(&0) {
            refuse!(InvalidArgument, "the environment variable {name:?} has a bad name, or a NUL byte in its value");
        }
        let entry = [name.as_bytes(), b"=", value].concat();
        match *places.entry(name).or_insert(entries.len()) {
            place if place == entries.len() => entries.push(entry),
            place => entries[place] = entry,
        }
    }
    let text = entries.iter().map(|entry| String::from_utf8_lossy(entry).into()).collect();
    entries.retain(|entry| str::from_utf8(entry).is_err());
    Ok(Environment { text, raw: entries })
}
