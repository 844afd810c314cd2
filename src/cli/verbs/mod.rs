//! One file for each verb.

mod app;
mod attach;
mod completion;
pub mod daemon;
mod doctor;
mod enter;
mod events;
mod gc;
mod image;
mod list;
mod logs;
mod net;
mod remove;
mod run;
mod stage1;
mod status;
mod stop;
mod top;

use std::process::ExitCode;

use anyhow::Result;

use super::support::{self, Shell, names};
use crate::admin::api;

#[derive(clap::Subcommand)]
pub enum Verb {
    /// Show the pods
    #[command(visible_alias = "ls")]
    List,
    /// Show how a pod and its apps are doing, and why not
    Status { pod: String },
    /// Print the record of a pod or an app, and an app's OCI spec
    Inspect { name: String },
    /// Print the output of an app, or of all of a pod's
    Logs(logs::Arguments),
    /// Run a command in an app, confined as the app is
    Enter(enter::Arguments),
    /// Join an app's own input and output
    Attach(attach::Arguments),
    /// Print what happens to pods and apps, as it happens
    Events,
    /// Watch what pods and apps use
    Top(top::Arguments),
    /// Run an image in a new pod, and exit as it does
    Run(Box<run::Arguments>),
    /// Change the apps of a running pod
    #[command(subcommand)]
    App(app::Verb),
    /// Stop pods
    Stop(stop::Arguments),
    /// Remove pods, stopping them at once if need be
    Rm(remove::Arguments),
    /// Remove the CLI's pods that have finished
    Gc(gc::Arguments),
    /// Manage images
    #[command(subcommand)]
    Image(image::Verb),
    /// Change a pod's network
    #[command(subcommand)]
    Net(net::Verb),
    /// Make and list flavours
    #[command(subcommand)]
    Stage1(stage1::Verb),
    /// Check this machine, and say how to mend what is wrong
    Doctor,
    /// Print the settings in effect
    Config,
    /// Print a shell's completion script
    Completion { shell: clap_complete::Shell },
    /// Write the manual pages to a directory
    #[command(hide = true)]
    Man { dir: std::path::PathBuf },
    /// Serve CRI to kubelet
    Daemon(Box<crate::daemon::Settings>),
}

impl Verb {
    pub async fn run(self, shell: &Shell) -> Result<ExitCode> {
        let done = match self {
            Self::Enter(arguments) => return enter::run(shell, arguments).await,
            Self::Attach(arguments) => return attach::run(shell, arguments).await,
            Self::Run(arguments) => return run::run(shell, *arguments).await,
            Self::Doctor => return doctor::run(shell).await,
            Self::List => list::run(shell).await,
            Self::Status { pod } => status::run(shell, &pod).await,
            Self::Inspect { name } => inspect(shell, &name).await,
            Self::Logs(arguments) => logs::run(shell, arguments).await,
            Self::Events => events::run(shell).await,
            Self::Top(arguments) => top::run(shell, arguments).await,
            Self::App(verb) => app::run(shell, verb).await,
            Self::Stop(arguments) => stop::run(shell, arguments).await,
            Self::Rm(arguments) => remove::run(shell, arguments).await,
            Self::Gc(arguments) => gc::run(shell, arguments).await,
            Self::Image(verb) => image::run(shell, verb).await,
            Self::Net(verb) => net::run(shell, verb).await,
            Self::Stage1(verb) => stage1::run(shell, verb),
            Self::Config => shell.config().and_then(|config| {
                shell.show(&config, || toml::to_string(&config).unwrap_or_default())
            }),
            Self::Completion { shell } => completion::script(shell),
            Self::Man { dir } => completion::manual(&dir),
            Self::Daemon(_) => anyhow::bail!("the daemon makes its own runtime"),
        };
        done.map(|()| ExitCode::SUCCESS)
    }
}

async fn inspect(shell: &Shell, name: &str) -> Result<()> {
    let mut client = shell.connect().await?;
    let pods = support::list(&mut client, false).await?;
    let (pod, app) = names::pod_or_app(&pods, name)?;
    let json = client
        .inspect(api::Id {
            id: app.map_or(&pod.id, |app| &app.id).clone(),
        })
        .await?
        .into_inner();
    support::print_json(&json.text.parse::<serde_json::Value>()?)
}
