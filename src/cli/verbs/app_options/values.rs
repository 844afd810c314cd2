//! Parses the values of an app's flags, in Docker's forms.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use crate::admin::api;
use crate::cli::support::note;
use crate::request::real_path;
use crate::support::text;

/// Returns a path of the host in the absolute form that the daemon needs. It must exist.
pub fn host_path(path: &str) -> Result<String> {
    // clap shows only the outermost part of an error.
    let real = real_path(Path::new(path)).map_err(|error| anyhow::anyhow!("{error:#}"))?;
    Ok(real.to_str().context("the path is not UTF-8")?.into())
}

/// Parses `SOURCE:WHERE[:OPTIONS]`. A path that does not exist is an error, and not a directory to
/// make.
pub fn parse_volume(text: &str) -> Result<api::Volume> {
    const HINT: &str = "write it like ./data:/data, /etc/ssl:/etc/ssl:ro or NAME:/data";

    let parts: Vec<_> = text.split(':').collect();
    let (source, destination, options) = match parts[..] {
        [source, destination] => (source, destination, "rw"),
        [source, destination, options] => (source, destination, options),
        _ => bail!(HINT),
    };
    ensure!(destination.starts_with('/') && !source.is_empty(), HINT);

    let mut volume = api::Volume {
        destination: destination.into(),
        ..api::Volume::default()
    };
    if source.contains('/') || source.starts_with('.') {
        volume.host_path = host_path(source)?;
    } else if Path::new(source).exists() {
        // For compatibility, a bare name that exists in this directory is a path.
        note(&format!(
            "{source} is in this directory, so it is mounted as ./{source} and not as a named volume"
        ));
        volume.host_path = host_path(source)?;
    } else {
        volume.name = source.into();
        volume.seed = true;
        volume.relabel = "shared".into();
    }

    for option in options.split(',') {
        match option {
            "ro" | "rw" => volume.read_only = option == "ro",
            "z" => volume.relabel = "shared".into(),
            "Z" => volume.relabel = "private".into(),
            "nocopy" => volume.seed = false,
            _ => bail!("the option {option:?} is not one of ro, rw, z, Z and nocopy"),
        }
    }
    Ok(volume)
}

/// Parses `WHERE[:OPTIONS]`.
pub fn parse_tmpfs(text: &str) -> Result<api::Tmpfs> {
    let (destination, options) = text.split_once(':').unwrap_or((text, ""));
    ensure!(
        destination.starts_with('/'),
        "write it like /tmp or /tmp:size=64m,exec"
    );
    Ok(api::Tmpfs {
        destination: destination.into(),
        options: options.split_terminator(',').map(String::from).collect(),
    })
}

/// Parses `PATH[:WHERE][:rwm]`.
pub fn parse_device(text: &str) -> Result<api::Device> {
    const HINT: &str = "write it like /dev/fuse or /dev/sdb:/dev/disk:r";

    let parts: Vec<_> = text.split(':').collect();
    let (path, destination, permissions) = match parts[..] {
        [path] => (path, path, "rwm"),
        [path, destination] if destination.starts_with('/') => (path, destination, "rwm"),
        [path, permissions] => (path, path, permissions),
        [path, destination, permissions] => (path, destination, permissions),
        _ => bail!(HINT),
    };
    let are_letters = permissions.chars().all(|letter| "rwm".contains(letter));
    ensure!(
        destination.starts_with('/') && are_letters && !permissions.is_empty(),
        HINT
    );
    Ok(api::Device {
        host_path: host_path(path)?,
        destination: destination.into(),
        permissions: permissions.into(),
    })
}

/// Parses `NAME=SOFT[:HARD]`.
pub fn parse_ulimit(text: &str) -> Result<api::Ulimit> {
    const HINT: &str = "write it like nofile=1024:4096 or memlock=unlimited";

    let number = |text: &str| match text {
        "unlimited" => Ok(-1),
        _ => text.parse().ok().context(HINT),
    };
    let (name, values) = text.split_once('=').context(HINT)?;
    let (soft, hard) = values.split_once(':').unwrap_or((values, values));
    Ok(api::Ulimit {
        name: name.into(),
        soft: number(soft)?,
        hard: number(hard)?,
    })
}

/// Parses `KEY[=VALUE]`.
pub fn parse_label(text: &str) -> Result<(String, String)> {
    let (key, value) = text.split_once('=').unwrap_or((text, ""));
    ensure!(!key.is_empty(), "write it like tier=db");
    Ok((key.into(), value.into()))
}

/// Returns the entries in a file of variables. As for Docker, quotes are a part of the value.
pub fn read_env_file(path: &Path) -> Result<Vec<String>> {
    let content = text::read(path).with_context(|| format!("read {}", path.display()))?;
    let mut entries = Vec::new();
    for (index, line) in content.lines().enumerate() {
        let entry = line.trim_start();
        if entry.is_empty() || entry.starts_with('#') {
            continue;
        }
        // The line is not shown, since it may be a secret.
        let name = entry.split('=').next().unwrap_or_default();
        ensure!(
            !name.is_empty() && !name.contains(char::is_whitespace),
            "read {}: line {} is not NAME=VALUE",
            path.display(),
            index + 1
        );
        entries.push(entry.into());
    }
    Ok(entries)
}
