//! `nacelle app`, and the flags that describe an app for `nacelle run` too.

use anyhow::{Context, Result, bail};

use super::{image, status, stop};
use crate::admin::api::{self, Id, NewApp};
use crate::cli::support::table::Table;
use crate::cli::support::{self, Client, Force, Shell, names, units};
use crate::support::disk;

#[derive(clap::Subcommand)]
pub enum Verb {
    /// Add an app to a running pod, start it, and print its ID
    Add {
        pod: String,
        /// [default: the image's]
        #[arg(long)]
        name: Option<String>,
        /// Leave that to `nacelle app start`
        #[arg(long)]
        no_start: bool,
        #[command(flatten)]
        recipe: Box<Recipe>,
        /// It is pulled if it is not here
        image: String,
        /// In place of the image's arguments
        #[arg(trailing_var_arg = true, value_name = "COMMAND")]
        args: Vec<String>,
    },
    /// Start an app that has not run yet
    Start { app: String },
    /// Stop an app, and leave its pod running
    Stop {
        app: String,
        #[command(flatten)]
        grace: stop::Grace,
        #[command(flatten)]
        force: Force,
    },
    /// Remove an app, killing it if need be
    Rm {
        app: String,
        #[command(flatten)]
        force: Force,
    },
    /// Show the apps of a pod, or of all
    #[command(visible_alias = "ls")]
    List { pod: Option<String> },
}

#[derive(clap::Args)]
#[command(next_help_heading = "The app")]
pub struct Recipe {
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
    #[arg(short, long, value_name = "SIZE", value_parser = units::parse_bytes)]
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

impl Recipe {
    /// Pulls the image if need be. The caller fills in the pod.
    pub async fn prepare(
        &self,
        client: &mut Client,
        name: Option<String>,
        image: String,
        args: Vec<String>,
    ) -> Result<NewApp> {
        if client
            .list_images(api::ImageName {
                name: image.clone(),
            })
            .await
            .is_err()
        {
            image::pull::with_progress(client, &image).await?;
        }
        let variable = |entry: &String| {
            if entry.contains('=') {
                Some(entry.clone())
            } else {
                Some(format!("{entry}={}", std::env::var(entry).ok()?))
            }
        };
        let last_part = image
            .split('@')
            .next()
            .and_then(|it| it.rsplit('/').next()?.split(':').next())
            .unwrap_or_default();
        Ok(NewApp {
            name: name.unwrap_or_else(|| last_part.chars().take(50).collect()),
            command: self.entrypoint.iter().cloned().collect(),
            env: self.env.iter().filter_map(variable).collect(),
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
}

pub async fn run(shell: &Shell, verb: Verb) -> Result<()> {
    if let Verb::List { pod } = &verb {
        return list(shell, pod.as_deref()).await;
    }
    let mut client = shell.connect().await?;
    let pods = support::list(&mut client, false).await?;
    let forced = |name: &str, force: Force| {
        let (pod, app) = names::app(&pods, name)?;
        force
            .allows(&app.owner, &names::of_app(pod, app))
            .map(|()| app.id.clone())
    };
    match verb {
        Verb::Add {
            pod,
            name,
            no_start,
            recipe,
            image,
            args,
        } => {
            let pod_id = names::pod(&pods, &pod)?.id.clone();
            let app = NewApp {
                pod_id,
                ..recipe.prepare(&mut client, name, image, args).await?
            };
            let id = client.add_app(app).await?.into_inner();
            if !no_start && let Err(status) = client.start_app(id.clone()).await {
                // So that the name is free for the next try.
                client.remove_app(id).await?;
                return Err(status.into());
            }
            shell.show(&id, || format!("{}\n", id.id))?;
        }
        Verb::Start { app } => drop(
            client
                .start_app(Id {
                    id: names::app(&pods, &app)?.1.id.clone(),
                })
                .await?,
        ),
        Verb::Stop { app, grace, force } => drop(
            client
                .stop_app(api::Stop {
                    id: forced(&app, force)?,
                    grace_seconds: grace.seconds,
                })
                .await?,
        ),
        Verb::Rm { app, force } => drop(
            client
                .remove_app(Id {
                    id: forced(&app, force)?,
                })
                .await?,
        ),
        Verb::List { .. } => {}
    }
    Ok(())
}

async fn list(shell: &Shell, name: Option<&str>) -> Result<()> {
    let all = shell.pods(false).await?;
    let pods = name.map_or(Ok(&all[..]), |name| {
        names::pod(&all, name).map(std::slice::from_ref)
    })?;
    let apps: Vec<_> = pods
        .iter()
        .flat_map(|pod| pod.apps.iter().map(move |app| (pod, app)))
        .collect();
    let with_pod = |(pod, app): &(&api::Pod, &api::App)| {
        let mut data = serde_json::json!(app);
        (data["pod"], data["pod_id"]) = (names::of_pod(pod).into(), pod.id.clone().into());
        data
    };
    shell.show(&apps.iter().map(with_pod).collect::<Vec<_>>(), || {
        let mut table = Table::titled("POD,APP,STATE,IMAGE,ID");
        apps.iter().for_each(|(pod, app)| {
            table.row([
                &names::of_pod(pod),
                &app.name,
                &status::state_of(app),
                &app.image,
                names::short(&app.id),
            ])
        });
        table.render()
    })
}

/// A path that does not exist is a mistake here, not a directory to make.
fn parse_volume(text: &str) -> Result<api::Volume> {
    let (path, destination, read_only) = match text.split(':').collect::<Vec<_>>()[..] {
        [path, destination] | [path, destination, "rw"] if destination.starts_with('/') => {
            (path, destination, false)
        }
        [path, destination, "ro"] if destination.starts_with('/') => (path, destination, true),
        _ => bail!("write it like ./data:/data or /etc/ssl:/etc/ssl:ro"),
    };
    let path = std::fs::canonicalize(path).map_err(|cause| anyhow::anyhow!("{path}: {cause}"))?;
    path.to_str().context("the path is not UTF-8")?;
    Ok(api::Volume {
        host_path: disk::to_text(&path),
        destination: destination.into(),
        read_only,
    })
}
