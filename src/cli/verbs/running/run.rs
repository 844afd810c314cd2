//! `nacelle run` runs an image in a new pod. While it is attached, standard output carries only the
//! app's output.

use std::process::ExitCode;

use anyhow::{Context, Result};
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::admin::api::{self, NewPod, Opening};
use crate::cli::support::session::{self, DetachKeys, Ending};
use crate::cli::support::{self, Cli, Client, note};
use crate::cli::verbs::app_options::AppOptions;
use crate::support::id;

const GRACE_SECONDS: u32 = 10;
/// The exit code of an app that SIGKILL has ended, which is how the OOM killer ends one.
const KILLED_CODE: i32 = 137;

/// The arguments of `nacelle run`.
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
    options: AppOptions,
    /// It is pulled if it is not here
    #[arg(required_unless_present = "empty")]
    image: Option<String>,
    /// In place of the image's arguments
    #[arg(trailing_var_arg = true, value_name = "COMMAND")]
    args: Vec<String>,
}

/// The signals that ask for the app to be stopped.
struct StopSignals {
    interrupt: Signal,
    terminate: Signal,
}

impl StopSignals {
    fn listen() -> Result<Self> {
        Ok(Self {
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
        })
    }

    async fn next(&mut self) {
        tokio::select! {
            _ = self.interrupt.recv() => {}
            _ = self.terminate.recv() => {}
        }
    }
}

/// Starts the pod and its app. Returns the app's exit code, or success if it is left running.
pub async fn run(cli: &Cli, arguments: Arguments) -> Result<ExitCode> {
    let Arguments {
        name,
        stage1,
        network,
        publish,
        rm,
        detach,
        keys,
        options,
        image,
        args,
        ..
    } = arguments;

    let mut client = cli.connect().await?;
    let app = match image {
        Some(image) => Some(options.prepare(&mut client, None, image, args).await?),
        None => None,
    };
    let mut signals = StopSignals::listen()?;

    let random = id::random()?;
    let prefix = app.as_ref().map_or("pod", |app| &app.name);
    let new_pod = NewPod {
        name: name.unwrap_or_else(|| format!("{prefix}-{}", &random[..5])),
        flavour: stage1,
        network,
        ports: publish,
        privileged: options.privileged,
        memory_limit: options.memory.unwrap_or(0),
        millicpus: options.cpus.unwrap_or(0),
    };
    let pod = client.run_pod(new_pod).await?.into_inner();
    let Some(app) = app else {
        show_id(cli, &pod)?;
        return Ok(ExitCode::SUCCESS);
    };

    let app = api::NewApp {
        pod_id: pod.id.clone(),
        stdin_once: !detach,
        ..app
    };
    let outcome = match add_app(&mut client, app).await {
        Ok(opening) if detach => start_detached(cli, &mut client, &pod, opening.app_id).await,
        Ok(opening) => {
            let ending = run_attached(&mut client, opening, &keys.keys, &mut signals).await;
            explain(&mut client, &pod.id, ending).await
        }
        Err(error) => Err(error),
    };

    if let Err(status) = clean_up(&mut client, &pod.id, &outcome, rm).await {
        note(status.message());
    }
    outcome.map(ExitCode::from)
}

fn show_id(cli: &Cli, pod: &api::Id) -> Result<()> {
    cli.show(pod, || format!("{}\n", pod.id))
}

/// Adds the app to its pod, and returns the opening of a session that starts it.
async fn add_app(client: &mut Client, app: api::NewApp) -> Result<Opening> {
    let stdin = app.stdin;
    let terminal = session::terminal_if(app.terminal);
    let added = client.add_app(app).await?.into_inner();
    Ok(Opening {
        app_id: added.id,
        start: true,
        stdin,
        terminal,
        ..Opening::default()
    })
}

async fn start_detached(
    cli: &Cli,
    client: &mut Client,
    pod: &api::Id,
    app_id: String,
) -> Result<Ending> {
    client.start_app(api::Id { id: app_id }).await?;
    show_id(cli, pod)?;
    Ok(Ending::Detached)
}

/// Starts the app, and relays its input and output until the session ends.
async fn run_attached(
    client: &mut Client,
    opening: Opening,
    detach_keys: &[u8],
    signals: &mut StopSignals,
) -> Result<Ending> {
    let stopper = stop_on_signal(client.clone(), opening.app_id.clone(), signals);
    tokio::select! {
        ending = session::relay(client, opening, detach_keys) => ending,
        ending = stopper => ending,
    }
}

/// Stops the app with a grace period at the first signal, and with none at the second. It never
/// returns.
async fn stop_on_signal(
    client: Client,
    app_id: String,
    signals: &mut StopSignals,
) -> Result<Ending> {
    for grace_seconds in [GRACE_SECONDS, 0] {
        signals.next().await;
        let mut client = client.clone();
        let stop = api::Stop {
            id: app_id.clone(),
            grace_seconds,
        };
        tokio::spawn(async move { client.stop_app(stop).await });
    }
    std::future::pending().await
}

/// Stops or removes the pod after its session. A pod whose app never started is always removed.
async fn clean_up(
    client: &mut Client,
    pod_id: &str,
    outcome: &Result<Ending>,
    rm: bool,
) -> tonic::Result<()> {
    match outcome {
        Ok(Ending::Detached) => Ok(()),
        Ok(Ending::Exited(_)) if rm => remove_pod(client, pod_id).await,
        Ok(Ending::Exited(_)) => stop_pod(client, pod_id).await,
        Err(_) => {
            if rm || !has_started(client, pod_id).await {
                remove_pod(client, pod_id).await?;
            }
            Ok(())
        }
    }
}

async fn stop_pod(client: &mut Client, pod_id: &str) -> tonic::Result<()> {
    let stop = api::Stop {
        id: pod_id.into(),
        grace_seconds: 0,
    };
    client.stop_pod(stop).await?;
    Ok(())
}

async fn remove_pod(client: &mut Client, pod_id: &str) -> tonic::Result<()> {
    let removal = api::Removal {
        id: pod_id.into(),
        abandon_network: false,
    };
    client.remove_pod(removal).await?;
    Ok(())
}

async fn has_started(client: &mut Client, pod_id: &str) -> bool {
    let pods = support::list_pods(client, false).await.unwrap_or_default();
    pods.iter()
        .filter(|pod| pod.id == pod_id)
        .flat_map(|pod| &pod.apps)
        .any(|app| app.started_at != 0)
}

/// Tells the user what the exit code cannot: that memory ran out, or that a guest panicked. Returns
/// the ending to report.
async fn explain(client: &mut Client, pod_id: &str, ending: Result<Ending>) -> Result<Ending> {
    let supervisor_is_gone = ending.as_ref().is_err_and(says_supervisor_is_gone);
    let was_killed = matches!(ending, Ok(Ending::Exited(KILLED_CODE)));
    if !supervisor_is_gone && !was_killed {
        return ending;
    }

    if supervisor_is_gone {
        // Stopping the pod waits until the daemon has cleaned up after the supervisor.
        stop_pod(client, pod_id).await?;
    }
    let pods = support::list_pods(client, false).await?;
    let Some(pod) = pods.iter().find(|pod| pod.id == pod_id) else {
        return ending;
    };

    for app in &pod.apps {
        if !app.out_of_memory.is_empty() {
            note(&format!(
                "the app ran out of the {}'s memory",
                app.out_of_memory
            ));
        }
    }
    if supervisor_is_gone && !pod.failure.is_empty() {
        note(&pod.failure);
        return Ok(Ending::Exited(255));
    }
    ending
}

fn says_supervisor_is_gone(error: &anyhow::Error) -> bool {
    error
        .downcast_ref::<tonic::Status>()
        .is_some_and(|status| status.message().contains("supervisor is gone"))
}

fn parse_port(text: &str) -> Result<api::Port> {
    try_parse_port(text).context("write it like 8080:80 or 127.0.0.1:53:53/udp")
}

fn try_parse_port(text: &str) -> Option<api::Port> {
    let (ports, protocol) = text.split_once('/').unwrap_or((text, "tcp"));
    if !matches!(protocol, "tcp" | "udp" | "sctp") {
        return None;
    }

    let (host, pod_port) = ports.rsplit_once(':')?;
    let (address, host_port) = host.rsplit_once(':').unwrap_or(("", host));
    Some(api::Port {
        host_address: address.trim_matches(['[', ']']).into(),
        host_port: host_port.parse().ok()?,
        pod_port: pod_port.parse().ok()?,
        protocol: protocol.into(),
    })
}
