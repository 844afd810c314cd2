//! `nacelle wait` waits for the end of pods or apps.

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use serde::Serialize;

use super::keeper::{Home, Plan};
use super::pods;
use crate::admin::api::{App, Empty, Pod, Replay};
use crate::cli::support::{self, Cli, Client, names, session};

/// The arguments of `nacelle wait`.
#[derive(clap::Args)]
pub struct Arguments {
    /// Pods or apps
    #[arg(required = true)]
    names: Vec<String>,
}

#[derive(Serialize)]
struct Exit {
    name: String,
    exit_code: i32,
}

/// What is waited for, as it was last seen. It may be removed as soon as it ends.
struct Target {
    pod: Pod,
    /// Without one, it is the whole pod.
    app_id: Option<String>,
    plan: Option<Plan>,
}

/// Prints an exit code for each name, once all have finished.
pub async fn run(cli: &Cli, arguments: Arguments) -> Result<()> {
    let mut client = cli.connect().await?;
    let pods = support::list_pods(&mut client, false).await?;

    let mut waits = Vec::new();
    for name in arguments.names {
        let (pod, app) = names::find_pod_or_app(&pods, &name)?;
        let target = Target {
            pod: pod.clone(),
            app_id: app.map(|app| app.id.clone()),
            plan: Home::find(&mut client, &pod.id).await?.plan()?,
        };
        let client = client.clone();
        waits.push(async move {
            let code = target.wait(cli, client).await?;
            let exit_code = code.with_context(|| format!("{name} has ended with no exit code"))?;
            anyhow::Ok(Exit { name, exit_code })
        });
    }

    let exits = try_join_all(waits).await?;
    cli.show(&exits, || {
        exits
            .iter()
            .map(|exit| format!("{}\n", exit.exit_code))
            .collect()
    })
}

impl Target {
    async fn wait(mut self, cli: &Cli, mut client: Client) -> Result<Option<i32>> {
        while let Err(status) = self.follow(&mut client).await {
            if session::is_lost(&mut client).await {
                client = session::reconnect(cli).await?;
            } else if status.code() != tonic::Code::DataLoss {
                return Err(status.into());
            }
        }
        Ok(match &self.app_id {
            Some(_) => self
                .app()
                .filter(|app| app.state == "exited")
                .map(|app| app.exit_code),
            None => self.plan.unwrap_or_default().exit_code(&self.pod),
        })
    }

    async fn follow(&mut self, client: &mut Client) -> tonic::Result<()> {
        let mut events = client.watch(Empty {}).await?.into_inner();
        loop {
            let Some(pod) = pods::get(client, &self.pod.id).await? else {
                return self.recall_exits(client).await;
            };
            // A pod that is being removed loses its apps first.
            let is_losing_apps = pod.state != "ready" && pod.apps.len() < self.pod.apps.len();
            let has_lost_app = self
                .app_id
                .as_ref()
                .is_some_and(|id| pod.apps.iter().all(|app| app.id != *id));
            if is_losing_apps || has_lost_app {
                return self.recall_exits(client).await;
            }
            self.pod = pod;
            if self.has_finished() {
                return Ok(());
            }
            pods::next_event(&mut events, &self.pod.id).await?;
        }
    }

    /// Takes the last states of apps that have been removed from the daemon's recent events.
    async fn recall_exits(&mut self, client: &mut Client) -> tonic::Result<()> {
        let replay = Replay {
            since: self.pod.created_at,
            follow: false,
        };
        let mut events = client.watch_since(replay).await?.into_inner();
        while let Some(event) = events.message().await? {
            if let Some(app) = event.app
                && event.pod_id == self.pod.id
                && app.state == "exited"
            {
                self.pod.apps.retain(|known| known.id != app.id);
                self.pod.apps.push(app);
            }
        }
        Ok(())
    }

    fn app(&self) -> Option<&App> {
        self.pod
            .apps
            .iter()
            .find(|app| Some(&app.id) == self.app_id.as_ref())
    }

    fn has_finished(&self) -> bool {
        let apps = &self.pod.apps;
        if self.pod.state != "ready" {
            return apps.iter().all(|app| app.state != "running");
        }
        match self.app() {
            Some(app) => app.state == "exited",
            // A keeper stops the pod once nothing is left to restart.
            None if self.plan.is_some() => false,
            None => !apps.is_empty() && apps.iter().all(|app| app.state == "exited"),
        }
    }
}
