//! A keeper starts a pod's apps in their order, restarts them, and stops or removes the pod when
//! they have finished. It is a client of the admin API: `nacelle run` itself, or a process of its
//! own for a detached pod.
//!
//! Each step starts from what the daemon lists, so the keeper or the daemon may be restarted at any
//! time. A new keeper counts restarts from zero.

mod home;
mod launch;
mod plan;
mod printers;
mod restarts;
mod steps;

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::time::Duration;

use anyhow::Result;

pub use self::home::Home;
pub use self::launch::launch;
pub use self::plan::{MemoryVolume, Plan, PlannedApp, Restart, Role};
use self::printers::Printers;
use self::restarts::Restarts;
use self::steps::Next;
use super::pods;
use crate::admin::api::Empty;
use crate::cli::support::{Cli, Client, note, session};

const RECONNECT_INTERVAL: Duration = Duration::from_millis(500);
/// How long a step that has failed waits for its next try.
const RETRY_INTERVAL: Duration = Duration::from_secs(10);
/// The exit code of a pod that ended before any of its apps did.
const NO_EXIT_CODE: i32 = 255;

/// Carries out one pod's plan.
pub struct Keeper {
    pod_id: String,
    home: Home,
    plan: Plan,
    /// By the apps' names.
    restarts: HashMap<String, Restarts>,
    /// The IDs of the attempts that somebody has asked to end. They are kept here, since a daemon
    /// forgets them when it restarts.
    stopped: HashSet<String>,
    /// This is set if the pod is in the foreground.
    printers: Option<Printers>,
    exit_code: Option<i32>,
}

/// Returns whether a keeper is running for the pod.
pub async fn has_keeper(client: &mut Client, pod_id: &str) -> bool {
    Home::find(client, pod_id)
        .await
        .is_ok_and(|home| home.has_keeper())
}

/// Is the keeper of a detached pod, until that has stopped.
pub async fn serve(cli: &Cli, pod_id: &str) -> Result<()> {
    let mut client = session::reconnect(cli).await?;
    if pods::get(&mut client, pod_id).await?.is_none() {
        return Ok(());
    }
    let home = Home::find(&mut client, pod_id).await?;
    drop(client);
    if let Some(plan) = home.plan()? {
        Keeper::new(pod_id, home, plan, false).run(cli).await?;
    }
    Ok(())
}

impl Keeper {
    /// Returns a keeper. One that `prints` passes on the output of the apps that it starts.
    pub fn new(pod_id: &str, home: Home, plan: Plan, prints: bool) -> Self {
        Self {
            pod_id: pod_id.into(),
            home,
            plan,
            restarts: HashMap::new(),
            stopped: HashSet::new(),
            printers: prints.then(Printers::default),
            exit_code: None,
        }
    }

    /// Keeps the pod until it has stopped, and returns its exit code.
    pub async fn run(mut self, cli: &Cli) -> Result<i32> {
        let mut claim = self.home.become_keeper().await?;
        while self.home.exists() {
            if let Ok(mut client) = cli.connect().await {
                if self.follow(&mut client, &mut claim).await.is_ok() {
                    break;
                }
                if self.printers.is_some() && session::is_lost(&mut client).await {
                    note("the daemon has gone; see `nacelle logs` for the running apps' output");
                    // Somebody is waiting for this keeper, so it gives up in the end.
                    session::reconnect(cli).await?;
                }
            }
            tokio::time::sleep(RECONNECT_INTERVAL).await;
        }

        if let Some(printers) = self.printers {
            printers.finish().await?;
        }
        Ok(self.exit_code.unwrap_or(NO_EXIT_CODE))
    }

    /// Takes a step after each of the pod's events. It fails if the events end first.
    async fn follow(&mut self, client: &mut Client, claim: &mut Option<File>) -> Result<()> {
        let mut events = client.watch(Empty {}).await?.into_inner();
        loop {
            let lock = self.home.pause_keeper().await?;
            let pause = match self.step(client).await {
                Ok(Next::Done) => {
                    // Whoever gets the lock next must see that the pod has no keeper.
                    *claim = None;
                    return Ok(());
                }
                Ok(Next::Wait(pause)) => pause,
                Err(error) if session::is_lost(client).await => return Err(error),
                Err(error) => {
                    match error.downcast_ref::<tonic::Status>() {
                        Some(status) => note(status.message()),
                        None => note(&format!("{error:#}")),
                    }
                    RETRY_INTERVAL
                }
            };
            drop(lock);

            let event = pods::next_event(&mut events, &self.pod_id);
            if let Ok(event) = tokio::time::timeout(pause, event).await {
                event?;
            }
        }
    }
}
