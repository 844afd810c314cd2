//! Lists the verbs, and passes each to the module that implements it.

mod app;
mod app_options;
mod attach;
pub mod completion;
mod config;
mod copy;
pub mod daemon;
mod debug;
mod disk_use;
mod doctor;
mod enter;
mod events;
mod gc;
mod image;
mod inspect;
mod list;
mod logs;
mod migrate;
mod net;
pub mod purge;
mod remove;
mod report;
mod running;
mod stage1;
mod status;
mod stop;
mod top;

use std::process::ExitCode;

use anyhow::Result;

use super::support::Cli;

/// The verbs of `nacelle`.
#[derive(clap::Subcommand)]
pub enum Verb {
    /// Show the pods
    #[command(visible_aliases = ["ls", "ps"])]
    List(list::Arguments),
    /// Show how a pod and its apps are doing, and why not
    Status { pod: String },
    /// Print the record of a pod or an app, and an app's OCI spec
    Inspect { name: String },
    /// Print the output of an app, or of all of a pod's
    Logs(logs::Arguments),
    /// Run a command in an app, confined as the app is
    #[command(visible_alias = "exec")]
    Enter(enter::Arguments),
    /// Run a shell from another image, which sees an app's processes, network and files
    Debug(debug::Arguments),
    /// Copy files out of an app or into it, whether it runs or has exited
    Cp(copy::Arguments),
    /// Join an app's own input and output
    Attach(attach::Arguments),
    /// Print what happens to pods and apps, as it happens
    Events(events::Arguments),
    /// Watch what pods and apps use
    Top(top::Arguments),
    /// Show the disk space that pods and images take
    Df,
    #[command(flatten)]
    Running(running::Verb),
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
    /// Short for `image pull`
    Pull(image::pull::Arguments),
    /// Short for `image list`
    Images,
    /// Change a pod's network
    #[command(subcommand)]
    Net(net::Verb),
    /// Make, list and remove flavours
    #[command(subcommand)]
    Stage1(stage1::Verb),
    /// Check this machine, and say how to mend what is wrong
    Doctor,
    /// Write an archive for a bug report, with no secrets in it
    Report(report::Arguments),
    /// Print nacelle's version
    Version,
    /// Stop the daemon, and remove all pods, images and whatever else nacelle has made on this node
    Purge(purge::Arguments),
    /// Print the settings in effect
    Config,
    /// Carry over the settings of containerd or CRI-O, and containerd's images
    Migrate(migrate::Arguments),
    /// Print a shell's completion script
    Completion { shell: clap_complete::Shell },
    /// Write the manual pages to a directory
    #[command(hide = true)]
    Man { dir: std::path::PathBuf },
    /// Serve CRI to kubelet
    Daemon(Box<crate::daemon::Settings>),
}

impl Verb {
    /// Runs any verb other than `daemon` and `purge`, and returns the process's exit code.
    pub async fn run(self, cli: &Cli) -> Result<ExitCode> {
        match self {
            // These verbs choose their own exit codes.
            Self::Enter(arguments) => return enter::run(cli, arguments).await,
            Self::Debug(arguments) => return debug::run(cli, arguments).await,
            Self::Attach(arguments) => return attach::run(cli, arguments).await,
            Self::Running(verb) => return running::run(cli, verb).await,
            Self::Doctor => return doctor::run(cli).await,

            Self::List(arguments) => list::run(cli, arguments).await?,
            Self::Status { pod } => status::run(cli, &pod).await?,
            Self::Inspect { name } => inspect::run(cli, &name).await?,
            Self::Logs(arguments) => logs::run(cli, arguments).await?,
            Self::Events(arguments) => events::run(cli, arguments).await?,
            Self::Cp(arguments) => copy::run(cli, arguments).await?,
            Self::Df => disk_use::run(cli).await?,
            Self::Report(arguments) => report::run(cli, arguments).await?,
            Self::Version => show_version(cli)?,
            Self::Pull(arguments) => image::run(cli, image::Verb::Pull(arguments)).await?,
            Self::Images => image::run(cli, image::Verb::List).await?,
            Self::Top(arguments) => top::run(cli, arguments).await?,
            Self::App(verb) => app::run(cli, verb).await?,
            Self::Stop(arguments) => stop::run(cli, arguments).await?,
            Self::Rm(arguments) => remove::run(cli, arguments).await?,
            Self::Gc(arguments) => gc::run(cli, arguments).await?,
            Self::Image(verb) => image::run(cli, verb).await?,
            Self::Net(verb) => net::run(cli, verb).await?,
            Self::Stage1(verb) => stage1::run(cli, verb).await?,
            Self::Config => config::run(cli)?,
            Self::Migrate(arguments) => migrate::run(cli, arguments).await?,
            Self::Completion { shell } => completion::print_script(shell)?,
            Self::Man { dir } => completion::write_manual(&dir)?,
            Self::Daemon(_) | Self::Purge(_) => anyhow::bail!("this verb makes its own runtime"),
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn show_version(cli: &Cli) -> Result<()> {
    let version = env!("CARGO_PKG_VERSION");
    cli.show(&serde_json::json!({"version": version}), || {
        format!("nacelle {version}\n")
    })
}
