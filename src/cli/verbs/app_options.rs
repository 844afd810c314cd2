//! The flags that describe an app, which `nacelle run` and `nacelle app add` share.

use anyhow::{Context, Result, anyhow, bail};

use super::image;
use crate::admin::api::{self, NewApp};
use crate::cli::support::{Client, units};
use crate::support::disk;

/// The flags that describe one app.
#[derive(clap::Args)]
#[command(next_help_heading = "The app")]
pub struct AppOptions {
    /// Give it standard input
    #[arg(short, long)]
    interactive: bool,
    /// Give it a terminal
    #[arg(short, long)]
    tty: bool,
    /// Mount a path of the host; may be repeated
    #[arg(short, long, value_name = "PATH:WHERE[:ro]", value_parser = parse_volume)]
    volume: Vec<api::Volume>,
    /// Set a variable, or pass one on; may be repeated
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<String>,
    /// In place of the image's
    #[arg(long, value_name = "PROGRAM")]
    entrypoint: Option<String>,
    /// In place of the image's
    #[arg(short, long, value_name = "USER[:GROUP]")]
    user: Option<String>,
    /// In place of the image's
    #[arg(short, long, value_name = "DIR")]
    workdir: Option<String>,
    /// Limit its CPU, such as to 0.5
    #[arg(long, value_parser = units::parse_millicpus)]
    pub cpus: Option<u64>,
    /// Limit its memory, such as to 512m
    #[arg(short, long, value_name = "SIZE", value_parser = crate::support::number::parse_bytes)]
    pub memory: Option<u64>,
    /// Make its root filesystem read-only
    #[arg(long)]
    read_only: bool,
    /// Give it a capability, or ALL; may be repeated
    #[arg(long, value_name = "NAME")]
    cap_add: Vec<String>,
    /// Filter none of its system calls
    #[arg(long)]
    no_seccomp: bool,
    /// Let set-ID programs and file capabilities work
    #[arg(long)]
    allow_new_privileges: bool,
    /// All of the above, and all devices: the host's, or in a virtual machine the guest's
    #[arg(long)]
    pub privileged: bool,
}

impl AppOptions {
    /// Pulls the image if need be, and returns the request for the app. The caller fills in the
    /// pod's ID.
    pub async fn prepare(
        &self,
        client: &mut Client,
        name: Option<String>,
        image: String,
        args: Vec<String>,
    ) -> Result<NewApp> {
        let image_name = api::ImageName {
            name: image.clone(),
        };
        if client.list_images(image_name).await.is_err() {
            image::pull::with_progress(client, &image).await?;
        }

        Ok(NewApp {
            name: name.unwrap_or_else(|| default_name(&image)),
            command: self.entrypoint.iter().cloned().collect(),
            env: self.environment(),
            volumes: self.volume.clone(),
            user: self.user.clone().unwrap_or_default(),
            working_directory: self.workdir.clone().unwrap_or_default(),
            stdin: self.interactive,
            terminal: self.tty,
            memory_limit: self.memory.unwrap_or(0),
            millicpus: self.cpus.unwrap_or(0),
            read_only: self.read_only,
            privileged: self.privileged,
            add_capabilities: self.cap_add.clone(),
            no_seccomp: self.no_seccomp,
            allow_new_privileges: self.allow_new_privileges,
            image,
            args,
            ..NewApp::default()
        })
    }

    /// Returns the variables as `NAME=VALUE`. A bare name gets this process's value, and is left
    /// out if there is none.
    fn environment(&self) -> Vec<String> {
        let mut variables = Vec::new();
        for entry in &self.env {
            if entry.contains('=') {
                variables.push(entry.clone());
            } else if let Ok(value) = std::env::var(entry) {
                variables.push(format!("{entry}={value}"));
            }
        }
        variables
    }
}

/// Returns up to 50 characters of the last part of an image's name, without its tag or digest.
fn default_name(image: &str) -> String {
    let without_digest = image.split('@').next().unwrap_or_default();
    let last_part = without_digest.rsplit('/').next().unwrap_or_default();
    let without_tag = last_part.split(':').next().unwrap_or_default();
    without_tag.chars().take(50).collect()
}

/// Parses `PATH:WHERE[:ro]`. A path that does not exist is an error, and not a directory to make.
fn parse_volume(text: &str) -> Result<api::Volume> {
    const HINT: &str = "write it like ./data:/data or /etc/ssl:/etc/ssl:ro";

    let parts: Vec<_> = text.split(':').collect();
    let (path, destination, read_only) = match parts[..] {
        [path, destination] | [path, destination, "rw"] => (path, destination, false),
        [path, destination, "ro"] => (path, destination, true),
        _ => bail!(HINT),
    };
    if !destination.starts_with('/') {
        bail!(HINT);
    }

    let path = std::fs::canonicalize(path).map_err(|cause| anyhow!("{path}: {cause}"))?;
    path.to_str().context("the path is not UTF-8")?;
    Ok(api::Volume {
        host_path: disk::to_text(&path),
        destination: destination.into(),
        read_only,
    })
}
