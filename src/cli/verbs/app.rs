//! `nacelle app` adds, starts, stops, removes and lists the apps of running pods.

use anyhow::Result;

use super::app_options::AppOptions;
use super::{status, stop};
use crate::admin::api::{App, Id, NewApp, Pod, Stop};
use crate::cli::support::table::Table;
use crate::cli::support::{self, Cli, Client, Force, names};

/// The verbs of `nacelle app`.
#[derive(clap::Subcommand)]
pub enum Verb {
    /// Add an app to a running pod, start it, and print its ID
    Add {
        pod: String,
        /// [default: the image's]
        #[arg(long)]
        name: Option<String>,
        /// Only create the app; `nacelle app start` starts it
        #[arg(long)]
        no_start: bool,
        #[command(flatten)]
        options: Box<AppOptions>,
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

/// Runs one of the `app` verbs. Only `list` works while the daemon is down.
pub async fn run(cli: &Cli, verb: Verb) -> Result<()> {
    if let Verb::List { pod } = &verb {
        return list(cli, pod.as_deref()).await;
    }

    let mut client = cli.connect().await?;
    let pods = support::list_pods(&mut client, false).await?;
    match verb {
        Verb::Add {
            pod,
            name,
            no_start,
            options,
            image,
            args,
        } => {
            let pod_id = names::find_pod(&pods, &pod)?.id.clone();
            let app = options.prepare(&mut client, name, image, args).await?;
            let id = client.add_app(NewApp { pod_id, ..app }).await?.into_inner();
            if !no_start {
                start_or_remove(&mut client, &id).await?;
            }
            cli.show(&id, || format!("{}\n", id.id))?;
        }
        Verb::Start { app: name } => {
            let (_, app) = names::find_app(&pods, &name)?;
            client.start_app(Id { id: app.id.clone() }).await?;
        }
        Verb::Stop { app, grace, force } => {
            let id = id_to_change(&pods, &app, &force)?;
            let grace_seconds = grace.seconds;
            client.stop_app(Stop { id, grace_seconds }).await?;
        }
        Verb::Rm { app: name, force } => {
            let id = id_to_change(&pods, &name, &force)?;
            let (pod, app) = names::find_app(&pods, &name)?;
            // An earlier attempt would take over the app's name.
            for other in &pod.apps {
                let is_earlier = other.name == app.name && other.attempt < app.attempt;
                if is_earlier && other.owner == "cli" {
                    client
                        .remove_app(Id {
                            id: other.id.clone(),
                        })
                        .await?;
                }
            }
            client.remove_app(Id { id }).await?;
        }
        Verb::List { .. } => {}
    }
    Ok(())
}

/// Starts a new app. If that fails, it removes the app, so that the name is free for the next try.
async fn start_or_remove(client: &mut Client, id: &Id) -> Result<()> {
    if let Err(status) = client.start_app(id.clone()).await {
        client.remove_app(id.clone()).await?;
        return Err(status.into());
    }
    Ok(())
}

/// Returns the ID of the named app, if the user may stop or remove it.
fn id_to_change(pods: &[Pod], name: &str, force: &Force) -> Result<String> {
    let (pod, app) = names::find_app(pods, name)?;
    force.check(&app.owner, &names::of_app(pod, app))?;
    Ok(app.id.clone())
}

async fn list(cli: &Cli, pod_name: Option<&str>) -> Result<()> {
    let all_pods = cli.pods(false).await?;
    let pods = match pod_name {
        Some(name) => std::slice::from_ref(names::find_pod(&all_pods, name)?),
        None => &all_pods,
    };

    let mut data = Vec::new();
    for pod in pods {
        data.extend(pod.apps.iter().map(|app| to_json(pod, app)));
    }
    cli.show(&data, || render(pods))
}

/// Returns an app's fields, with its pod's name and ID added.
fn to_json(pod: &Pod, app: &App) -> serde_json::Value {
    let mut data = serde_json::json!(app);
    data["pod"] = names::of_pod(pod).into();
    data["pod_id"] = pod.id.clone().into();
    data
}

fn render(pods: &[Pod]) -> String {
    let mut table = Table::titled("POD,APP,STATE,IMAGE,ID");
    for pod in pods {
        for app in &pod.apps {
            table.row([
                &names::of_pod(pod),
                &app.name,
                &status::state_of(app),
                &app.image,
                names::short_id(&app.id),
            ]);
        }
    }
    table.render()
}
