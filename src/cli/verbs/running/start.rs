//! `nacelle start` and `nacelle restart` run the command line's pods again.

use anyhow::{Context, Result, ensure};

use super::keeper::{self, Home, Keeper, Plan, Role};
use super::manifest::{self, Facts, Manifest};
use super::{deploy, pods};
use crate::admin::api::{Id, Pod, PodVolume, Renewal};
use crate::cli::support::{self, Cli, Client, names};
use crate::cli::verbs::stop::Timeout;

/// The arguments of `nacelle start`.
#[derive(clap::Args)]
pub struct Arguments {
    #[arg(required = true)]
    pods: Vec<String>,
    #[command(flatten)]
    manifest: manifest::Options,
}

/// The arguments of `nacelle restart`.
#[derive(clap::Args)]
pub struct RestartArguments {
    #[command(flatten)]
    targets: Arguments,
    #[command(flatten)]
    timeout: Timeout,
}

/// Starts the pods, and those of their apps that are not running.
pub async fn start(cli: &Cli, arguments: Arguments) -> Result<()> {
    run(cli, arguments, None).await
}

/// Stops each pod, and starts it again.
pub async fn restart(cli: &Cli, arguments: RestartArguments) -> Result<()> {
    run(cli, arguments.targets, Some(&arguments.timeout)).await
}

async fn run(cli: &Cli, arguments: Arguments, stop_first: Option<&Timeout>) -> Result<()> {
    let mut client = cli.connect().await?;
    let all_pods = support::list_pods(&mut client, false).await?;
    let mut targets = Vec::new();
    for name in &arguments.pods {
        let pod = names::find_pod(&all_pods, name)?;
        ensure!(
            pod.owner == "cli",
            "{} belongs to kubelet, which starts it",
            names::of_pod(pod)
        );
        targets.push(pod);
    }
    let mut manifest = None;
    if arguments.manifest.is_given() {
        ensure!(targets.len() == 1, "a manifest is for one pod");
        manifest = Some(arguments.manifest.read()?);
    }

    for pod in targets {
        let home = Home::find(&mut client, &pod.id).await?;
        let _pause = home.pause_keeper().await?;
        let plan = home.plan()?;
        let is_fresh = stop_first.is_some() || pod.state != "ready";
        check(&mut client, pod, plan.as_ref(), manifest.as_ref(), is_fresh).await?;
        if let Some(timeout) = stop_first {
            pods::stop_in_order(&mut client, &pod.id, timeout.seconds).await?;
        }

        let start = Start {
            cli,
            pod,
            home: &home,
            manifest: manifest.as_ref(),
            is_fresh,
        };
        let outcome = start.run(&mut client, plan).await;
        if outcome.is_err() && is_fresh {
            // The first error is the one to report.
            let _ = pods::stop(&mut client, &pod.id, 0).await;
        }
        outcome?;
    }
    Ok(())
}

/// Finds what would keep a pod from starting, before it is stopped for that.
async fn check(
    client: &mut Client,
    pod: &Pod,
    plan: Option<&Plan>,
    manifest: Option<&Manifest>,
    is_fresh: bool,
) -> Result<()> {
    let name = &pod.name;
    let Some(manifest) = manifest else {
        ensure!(
            !(is_fresh && plan.is_some_and(|plan| plan.uses_address)),
            "{name} gets a new address, which its manifest uses; add -f with that manifest"
        );
        return Ok(());
    };
    ensure!(
        is_fresh,
        "{name} is running; use `nacelle restart {name} -f FILE`"
    );

    let translation = manifest.translate(&Facts::default())?;
    let names_in = |plan: &Plan| Vec::from_iter(plan.apps.iter().map(|app| app.name.clone()));
    ensure!(
        plan.map(names_in) == Some(names_in(&translation.plan)),
        "{name} was not run from a manifest with these containers"
    );
    ensure!(
        plan.is_some_and(|plan| plan.pod_digest == translation.plan.pod_digest),
        "the manifest changes {name} itself, such as its ports or labels; remove it, and run it anew"
    );
    for (volume, shape) in plan.iter().flat_map(|plan| &plan.volume_shapes) {
        let new_shape = translation.plan.volume_shapes.get(volume);
        ensure!(
            new_shape.is_none_or(|new| new == shape),
            "the manifest changes the kind, medium, sizeLimit or fsGroup of the volume {volume}; \
             give the volume a new name, or remove {name} and run it anew"
        );
    }
    deploy::pull_images(client, &translation).await
}

/// The start of one pod.
struct Start<'a> {
    cli: &'a Cli,
    pod: &'a Pod,
    home: &'a Home,
    manifest: Option<&'a Manifest>,
    /// Whether the pod is stopped, and so runs its init containers again.
    is_fresh: bool,
}

impl Start<'_> {
    async fn run(&self, client: &mut Client, earlier_plan: Option<Plan>) -> Result<()> {
        let id = &self.pod.id;
        client.resume_pod(Id { id: id.clone() }).await?;
        let has_plan = earlier_plan.is_some();
        let mut plan = earlier_plan.unwrap_or_default();
        match self.manifest {
            Some(manifest) => {
                let earlier = plan;
                plan = deploy::from_manifest(client, id, manifest).await?;
                plan.remove = earlier.remove;
                // A volume that the manifest no longer has stays in the pod.
                plan.volume_shapes.extend(earlier.volume_shapes);
                self.home.save(&plan)?;
            }
            None => self.restore_memory_volumes(client, &plan).await?,
        }

        let unplanned = self.renew_apps(client, &plan).await?;
        if has_plan {
            Keeper::new(id, self.home.clone(), plan, false)
                .start_what_is_due(client)
                .await?;
            if !self.home.has_keeper() {
                keeper::launch(self.cli, client, id).await?;
            }
        }
        for app in unplanned {
            client.start_app(app).await?;
        }
        Ok(())
    }

    /// Mounts the volumes in memory again after a reboot. A secret's files cannot be brought back.
    async fn restore_memory_volumes(&self, client: &mut Client, plan: &Plan) -> Result<()> {
        for volume in &plan.memory_volumes {
            let request = PodVolume {
                pod_id: self.pod.id.clone(),
                name: volume.name.clone(),
                in_memory: true,
                size: volume.size,
                group: volume.group,
                content: None,
                must_exist: volume.has_secrets,
            };
            let made = pods::unless_gone(client.make_pod_volume(request).await)?;
            made.with_context(|| {
                format!(
                    "the secrets of {0} were only in memory; use `nacelle start {0} -f FILE`",
                    self.pod.name
                )
            })?;
        }
        Ok(())
    }

    /// Gives each app that is not running a new attempt. Returns those that are not in the plan.
    async fn renew_apps(&self, client: &mut Client, plan: &Plan) -> Result<Vec<Id>> {
        let pod = pods::get(client, &self.pod.id)
            .await?
            .context("the pod has been removed")?;
        let mut unplanned = Vec::new();
        for app in names::current_apps(&pod) {
            let is_planned = plan.apps.iter().any(|planned| planned.name == app.name);
            let is_initialised =
                !self.is_fresh && plan.role_of(&app.name) == Role::Init && app.exit_code == 0;
            // Only what `nacelle debug` has added has no log.
            let is_debugger = app.log_path.is_empty();
            let is_renewed = is_planned && self.manifest.is_some();
            if app.state == "running" || is_initialised || is_debugger || is_renewed {
                continue;
            }

            let mut id = Id { id: app.id.clone() };
            // An app that was created for an earlier supervisor cannot run under this one.
            if app.state == "exited" || self.is_fresh {
                id = client
                    .renew_app(Renewal {
                        id: id.id,
                        replacement: None,
                    })
                    .await?
                    .into_inner();
            }
            if !is_planned {
                unplanned.push(id);
            }
        }
        Ok(unplanned)
    }
}
