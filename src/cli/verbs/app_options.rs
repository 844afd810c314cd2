//! The flags that describe an app, which `nacelle run` and `nacelle app add` share.

mod values;

use std::path::PathBuf;

use anyhow::{Result, ensure};

pub use self::values::{host_path, parse_label};
use super::image;
use crate::admin::api::{self, NewApp};
use crate::cli::support::{Client, units};
use crate::support::number::parse_bytes;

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
    /// Mount a path of the host or a named volume, with ro, z, Z or nocopy; may be repeated
    #[arg(short, long, value_name = "SOURCE:WHERE[:OPTIONS]", value_parser = values::parse_volume)]
    volume: Vec<api::Volume>,
    /// Mount a filesystem in memory, such as /tmp:size=64m,exec; may be repeated
    #[arg(long, value_name = "WHERE[:OPTIONS]", value_parser = values::parse_tmpfs)]
    tmpfs: Vec<api::Tmpfs>,
    /// Give it a /dev/shm of its own, of this size
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes)]
    shm_size: Option<u64>,
    /// Give it a device of the host; may be repeated
    #[arg(long, value_name = "PATH[:WHERE][:rwm]", value_parser = values::parse_device)]
    device: Vec<api::Device>,
    /// Set a variable, or pass one on; may be repeated
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<String>,
    /// Read variables from a file with one on each line; may be repeated
    #[arg(long, value_name = "FILE")]
    env_file: Vec<PathBuf>,
    /// When to pull its image
    #[arg(long, value_name = "WHEN", default_value = "missing")]
    pull: Pull,
    /// In place of the image's; '' leaves that out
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
    #[arg(short, long, value_name = "SIZE", value_parser = parse_bytes)]
    pub memory: Option<u64>,
    /// Limit its processes and threads; 0 or -1 is no limit
    #[arg(long, value_name = "COUNT", allow_negative_numbers = true)]
    pids_limit: Option<i64>,
    /// Limit each of its processes, such as nofile=1024:4096; may be repeated
    #[arg(long, value_name = "NAME=SOFT[:HARD]", value_parser = values::parse_ulimit)]
    ulimit: Vec<api::Ulimit>,
    /// Take a capability away, or ALL; may be repeated
    #[arg(long, value_name = "NAME", conflicts_with = "privileged")]
    cap_drop: Vec<String>,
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
    /// Give it all capabilities, no seccomp filter, and all devices: the host's, or in a virtual machine the guest's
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
        let env = self.environment()?;
        self.pull.apply(client, &image).await?;

        Ok(NewApp {
            name: name.unwrap_or_else(|| default_name(&image)),
            command: self.entrypoint.iter().cloned().collect(),
            env,
            tmpfs: self.all_tmpfs(),
            devices: self.device.clone(),
            pids_limit: self.pids_limit.unwrap_or(0).try_into().unwrap_or(0),
            ulimits: self.ulimit.clone(),
            drop_capabilities: self.cap_drop.clone(),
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

    /// Returns the variables as `NAME=VALUE`, those of the files first. A bare name gets this
    /// process's value, and is left out if there is none.
    fn environment(&self) -> Result<Vec<String>> {
        let mut entries = Vec::new();
        for file in &self.env_file {
            entries.extend(values::read_env_file(file)?);
        }
        entries.extend(self.env.clone());

        let mut variables = Vec::new();
        for entry in entries {
            if entry.contains('=') {
                variables.push(entry);
            } else if let Ok(value) = std::env::var(&entry) {
                variables.push(format!("{entry}={value}"));
            }
        }
        Ok(variables)
    }

    fn all_tmpfs(&self) -> Vec<api::Tmpfs> {
        let mut all = self.tmpfs.clone();
        if let Some(size) = self.shm_size {
            all.push(api::Tmpfs {
                destination: "/dev/shm".into(),
                options: vec![format!("size={size}"), "mode=1777".into()],
            });
        }
        all
    }
}

/// When an image is pulled.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Pull {
    Missing,
    Always,
    Never,
}

impl Pull {
    /// Makes sure that the node has the image.
    pub async fn apply(self, client: &mut Client, image: &str) -> Result<()> {
        let name = api::ImageName { name: image.into() };
        if self != Self::Always && client.list_images(name).await.is_ok() {
            return Ok(());
        }
        ensure!(
            self != Self::Never,
            "the image {image} is not here, and is never to be pulled"
        );
        image::pull::with_progress(client, image).await?;
        Ok(())
    }
}

/// Returns up to 50 characters of the last part of an image's name, without its tag or digest.
fn default_name(image: &str) -> String {
    let without_digest = image.split('@').next().unwrap_or_default();
    let last_part = without_digest.rsplit('/').next().unwrap_or_default();
    let without_tag = last_part.split(':').next().unwrap_or_default();
    without_tag.chars().take(50).collect()
}
