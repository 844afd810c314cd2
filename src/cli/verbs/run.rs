//! `nacelle run`. Standard output carries the app's alone.

use std::process::ExitCode;

use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};

use super::app::Recipe;
use crate::admin::api::{self, NewPod, Opening};
use crate::cli::support::session::{self, DetachKeys, Ending};
use crate::cli::support::{self, Client, Shell, note};
use crate::support::id;

const GRACE_SECONDS: u32 = 10;

#[derive(clap::Args)]
pub struct Arguments {
    /// The pod's name [default: the image's, with a random ending]
    #[arg(long)]
    name: Option<String>,
    /// The flavour
    #[arg(long, value_name = "NAME", default_value = "ns")]
    stage1: String,
    /// The CLI's own bridge, the node's CNI configuration, or the host's
    #[arg(long, default_value = "own", value_parser = ["own", "cluster", "host"])]
    network: String,
    /// Forward a port of the host to the pod; may be repeated
    #[arg(short, long, value_name = "[ADDRESS:]HOST:POD[/udp]", value_parser = parse_port)]
    publish: Vec<api::Port>,
    /// Remove the pod when the app has exited
    #[arg(long, conflicts_with_all = ["detach", "empty"])]
    rm: bool,
    /// Print the pod's ID, and leave it running
    #[arg(short, long)]
    detach: bool,
    /// Start a pod with no apps, for `nacelle app add`
    #[arg(long, conflicts_with = "image")]
    empty: bool,
    #[command(flatten)]
    keys: DetachKeys,
    #[command(flatten)]
    recipe: Recipe,
    /// It is pulled if it is not here
    #[arg(required_unless_present = "empty")]
    image: Option<String>,
    /// In place of the image's arguments
    #[arg(trailing_var_arg = true, value_name = "COMMAND")]
    args: Vec<String>,
}

pub async fn run(shell: &Shell, arguments: Arguments) -> Result<ExitCode> {
    let Arguments {
        name,
        stage1,
        network,
        publish,
        rm,
        detach,
        keys,
        recipe,
        image,
        args,
        ..
    } = arguments;
    let mut client = shell.connect().await?;
    let app = match image {
        Some(image) => Some(recipe.prepare(&mut client, None, image, args).await?),
        None => None,
    };
    let (mut interrupt, mut terminate) = (
        signal(SignalKind::interrupt())?,
        signal(SignalKind::terminate())?,
    );
    let (ending, privileged) = (id::random()?, recipe.privileged);
    let name = name.unwrap_or_else(|| {
        format!(
            "{}-{}",
            app.as_ref().map_or("pod", |app| &app.name),
            &ending[..5]
        )
    });
    let (memory_limit, millicpus) = (recipe.memory.unwrap_or(0), recipe.cpus.unwrap_or(0));
    let pod = client
        .run_pod(NewPod {
            name,
            flavour: stage1,
            network,
            ports: publish,
            privileged,
            memory_limit,
            millicpus,
        })
        .await?
        .into_inner();
    let Some(app) = app else {
        return shell
            .show(&pod, || format!("{}\n", pod.id))
            .map(|()| ExitCode::SUCCESS);
    };

    let removal = api::Removal {
        id: pod.id.clone(),
        abandon_network: false,
    };
    let mut opening = Opening {
        start: true,
        stdin: app.stdin,
        terminal: app.terminal.then(session::terminal_size),
        ..Opening::default()
    };
    let added = client
        .add_app(api::NewApp {
            pod_id: pod.id.clone(),
            stdin_once: !detach,
            ..app
        })
        .await;
    let outcome = async {
        opening.app_id = added?.into_inner().id;
        if detach {
            client.start_app(api::Id { id: opening.app_id }).await?;
            return shell
                .show(&pod, || format!("{}\n", pod.id))
                .map(|()| Ending::Detached);
        }
        let (mut stopper, id) = (client.clone(), opening.app_id.clone());
        let stop_on_signal = async {
            // The second is not patient.
            for grace_seconds in [GRACE_SECONDS, 0] {
                tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
                let (mut client, id) = (stopper.clone(), id.clone());
                tokio::spawn(async move { client.stop_app(api::Stop { id, grace_seconds }).await });
            }
            std::future::pending().await
        };
        let ending = tokio::select! { ending = session::converse(&mut client, opening, &keys.keys) => ending, ending = stop_on_signal => ending };
        explain(&mut stopper, &pod.id, ending).await
    };
    let outcome = outcome.await;
    let cleared = match outcome {
        Ok(Ending::Detached) => Ok(()),
        Ok(Ending::Exited(_)) if !rm => client
            .stop_pod(api::Stop {
                id: pod.id,
                grace_seconds: 0,
            })
            .await
            .map(drop),
        _ if rm || !has_started(&mut client, &pod.id).await => {
            client.remove_pod(removal).await.map(drop)
        }
        _ => Ok(()),
    };
    cleared.unwrap_or_else(|status| note(status.message()));
    outcome.map(ExitCode::from)
}

async fn has_started(client: &mut Client, pod_id: &str) -> bool {
    let pods = support::list(client, false).await.unwrap_or_default();
    pods.iter()
        .filter(|pod| pod.id == pod_id)
        .flat_map(|pod| &pod.apps)
        .any(|app| app.started_at != 0)
}

/// Says what the exit code cannot: that memory ran out, or that a guest panicked.
async fn explain(client: &mut Client, pod_id: &str, ending: Result<Ending>) -> Result<Ending> {
    let is_lost = ending.as_ref().is_err_and(|error| {
        error
            .downcast_ref::<tonic::Status>()
            .is_some_and(|status| status.message().contains("supervisor is gone"))
    });
    if is_lost {
        // This waits until the daemon has cleared up after it.
        client
            .stop_pod(api::Stop {
                id: pod_id.into(),
                grace_seconds: 0,
            })
            .await?;
    } else if !matches!(ending, Ok(Ending::Exited(137))) {
        return ending;
    }
    let pod = support::list(client, false)
        .await?
        .into_iter()
        .find(|pod| pod.id == pod_id)
        .unwrap_or_default();
    pod.apps
        .iter()
        .filter(|app| !app.out_of_memory.is_empty())
        .for_each(|app| {
            note(&format!(
                "the app ran out of the {}'s memory",
                app.out_of_memory
            ))
        });
    if is_lost && !pod.failure.is_empty() {
        note(&pod.failure);
        return Ok(Ending::Exited(255));
    }
    ending
}

fn parse_port(text: &str) -> Result<api::Port> {
    let (ports, protocol) = text.split_once('/').unwrap_or((text, "tcp"));
    let parse = || {
        let (rest, pod_port) = ports.rsplit_once(':')?;
        let (address, host_port) = rest.rsplit_once(':').unwrap_or(("", rest));
        let (host_address, protocol) = (
            address.trim_matches(['[', ']']).into(),
            ["tcp", "udp", "sctp"]
                .into_iter()
                .find(|it| *it == protocol)?
                .into(),
        );
        Some(api::Port {
            host_address,
            host_port: host_port.parse().ok()?,
            pod_port: pod_port.parse().ok()?,
            protocol,
        })
    };
    parse().context("write it like 8080:80 or 127.0.0.1:53:53/udp")
}
