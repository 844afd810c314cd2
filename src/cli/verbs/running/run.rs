//! `nacelle run` runs an image or a manifest in a new pod. While it is attached, standard output
//! carries only the apps' output.

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Result, bail, ensure};

use super::attached::Attached;
use super::keeper::{self, Home, Keeper, Plan, PlannedApp, Restart, Role};
use super::manifest::{self, Facts};
use super::pod_options::PodOptions;
use super::signals::StopSignals;
use super::{deploy, detached, pods};
use crate::admin::api::{Id, NewApp, NewPod, Opening};
use crate::cli::support::session::{self, DetachKeys, Ending};
use crate::cli::support::{Cli, Client, note};
use crate::cli::verbs::app_options::AppOptions;
use crate::support::id;

/// The arguments of `nacelle run`.
#[derive(clap::Args)]
#[command(mut_arg("files", |arg| arg.conflicts_with_all(["image", "empty", "restart", "AppOptions"])))]
pub struct Arguments {
    #[command(flatten)]
    manifest: manifest::Options,
    #[command(flatten)]
    pod: PodOptions,
    /// Remove the pod when it has finished
    #[arg(long, conflicts_with = "empty")]
    rm: bool,
    /// Print the pod's ID, and leave it running
    #[arg(short, long)]
    detach: bool,
    /// Start the app again when it exits: no, always, or on-failure[:TIMES]
    #[arg(long, value_name = "WHEN", conflicts_with = "empty")]
    restart: Option<Restart>,
    /// Start a pod with no apps, for `nacelle app add`
    #[arg(long, conflicts_with = "image")]
    empty: bool,
    #[command(flatten)]
    keys: DetachKeys,
    #[command(flatten)]
    options: AppOptions,
    /// It is pulled if it is not here
    #[arg(required_unless_present_any = ["empty", "files"])]
    image: Option<String>,
    /// In place of the image's arguments
    #[arg(trailing_var_arg = true, value_name = "COMMAND")]
    args: Vec<String>,
}

/// Starts the pod and its apps. Returns their exit code, or success if they are left running.
pub async fn run(cli: &Cli, arguments: Arguments) -> Result<ExitCode> {
    let ending = if arguments.manifest.is_given() {
        run_manifest(cli, arguments).await?
    } else {
        run_image(cli, arguments).await?
    };
    Ok(ending.into())
}

async fn run_manifest(cli: &Cli, arguments: Arguments) -> Result<Ending> {
    let manifest = arguments.manifest.read()?;
    // The pod has no address yet, so this is only to check the manifest and to start the pod.
    let draft = manifest.translate(&Facts::default())?;
    let mut client = cli.connect().await?;
    deploy::pull_images(&mut client, &draft).await?;

    let mut signals = if arguments.detach {
        StopSignals::none()
    } else {
        StopSignals::listen(true)?
    };
    let new_pod = arguments.pod.apply(draft.pod);
    let mut run_apps = async |mut client: Client, pod: Id| {
        let deployed = deploy::from_manifest(&mut client, &pod.id, &manifest).await;
        let mut plan = remove_on_error(&mut client, &pod, deployed).await?;
        plan.remove = arguments.rm;
        follow_plan(cli, client, &pod, plan, arguments.detach, &mut signals).await
    };
    if arguments.detach {
        return detached::start(client, new_pod, run_apps).await;
    }
    let pod = client.run_pod(new_pod).await?.into_inner();
    run_apps(client, pod).await
}

async fn run_image(cli: &Cli, arguments: Arguments) -> Result<Ending> {
    let Arguments {
        pod,
        rm,
        detach,
        restart,
        keys,
        options,
        image,
        args,
        ..
    } = arguments;
    let restart = restart.unwrap_or(Restart::Never);

    let mut client = cli.connect().await?;
    let mut app = None;
    if let Some(image) = image {
        check_is_no_manifest(&image)?;
        let request = options.prepare(&mut client, None, image, args).await?;
        ensure!(
            detach || restart == Restart::Never || !(request.stdin || request.terminal),
            "with --restart, -i and -t need -d; then use `nacelle attach`"
        );
        app = Some(request);
    }
    let needs_keeper = restart != Restart::Never || (rm && detach);
    let mut signals = if detach || app.is_none() {
        StopSignals::none()
    } else {
        StopSignals::listen(rm || needs_keeper)?
    };

    let prefix = app.as_ref().map_or("pod", |app| &app.name);
    let new_pod = pod.apply(NewPod {
        name: format!("{prefix}-{}", &id::random()?[..5]),
        privileged: options.privileged,
        memory_limit: options.memory.unwrap_or(0),
        millicpus: options.cpus.unwrap_or(0),
        ..NewPod::default()
    });
    let Some(app) = app else {
        return detached::start(client, new_pod, async |_, pod| leave_running(cli, &pod)).await;
    };

    let plan = Plan {
        apps: vec![PlannedApp {
            name: app.name.clone(),
            role: Role::Main,
            restart,
        }],
        remove: rm,
        grace_seconds: pods::GRACE_SECONDS,
        ..Plan::default()
    };
    let (stdin, terminal) = (app.stdin, session::terminal_if(app.terminal));

    let run_app = async |mut client: Client, pod: Id| {
        let app = NewApp {
            pod_id: pod.id.clone(),
            stdin_once: !detach,
            ..app
        };
        let added = client.add_app(app).await;
        let added = remove_on_error(&mut client, &pod, added)
            .await?
            .into_inner();

        if needs_keeper {
            return follow_plan(cli, client, &pod, plan, detach, &mut signals).await;
        }
        if detach {
            let started = client.start_app(added).await;
            remove_on_error(&mut client, &pod, started).await?;
            return leave_running(cli, &pod);
        }
        let attached = Attached {
            pod_id: &pod.id,
            opening: Opening {
                app_id: added.id,
                start: true,
                stdin,
                terminal,
                ..Opening::default()
            },
            detach_keys: &keys.keys,
            plan: &plan,
        };
        attached.run(cli, &mut client, &mut signals).await
    };
    if detach {
        return detached::start(client, new_pod, run_app).await;
    }
    let pod = client.run_pod(new_pod).await?.into_inner();
    run_app(client, pod).await
}

/// Starts the first of a pod's apps. The rest is up to a keeper, which is this process unless the
/// pod is detached.
async fn follow_plan(
    cli: &Cli,
    mut client: Client,
    pod: &Id,
    plan: Plan,
    detach: bool,
    signals: &mut StopSignals,
) -> Result<Ending> {
    let begun = async {
        let home = Home::find(&mut client, &pod.id).await?;
        home.save(&plan)?;
        let mut keeper = Keeper::new(&pod.id, home, plan, !detach);
        keeper.start_what_is_due(&mut client).await?;
        if detach {
            keeper::launch(cli, &mut client, &pod.id).await?;
        }
        anyhow::Ok(keeper)
    };
    let begun = begun.await;
    let keeper = remove_on_error(&mut client, pod, begun).await?;
    if detach {
        return leave_running(cli, pod);
    }

    tokio::select! {
        code = keeper.run(cli) => Ok(Ending::Exited(code?)),
        never = signals.stop_pod(cli, &pod.id) => match never {},
    }
}

fn leave_running(cli: &Cli, pod: &Id) -> Result<Ending> {
    cli.show(pod, || format!("{}\n", pod.id))?;
    Ok(Ending::Detached)
}

/// Removes a new pod if it could not be set up, so that its name is free for the next try.
async fn remove_on_error<T, E>(
    client: &mut Client,
    pod: &Id,
    outcome: Result<T, E>,
) -> Result<T, E> {
    if outcome.is_err()
        && let Err(status) = pods::remove(client, &pod.id).await
    {
        note(status.message());
    }
    outcome
}

fn check_is_no_manifest(image: &str) -> Result<()> {
    let ends_with = |ending| image.ends_with(ending);
    let is_file =
        image.starts_with(['.', '/']) || !image.contains('/') || Path::new(image).is_file();
    if is_file && !image.contains(':') && [".yaml", ".yml", ".json"].into_iter().any(ends_with) {
        bail!(
            "{image} is taken for an image's name; to run a manifest, use `nacelle run -f {image}`"
        );
    }
    Ok(())
}
