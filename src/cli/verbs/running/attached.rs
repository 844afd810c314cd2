//! Runs a pod's only app with its input and output joined to this process's.

use anyhow::Result;

use super::keeper::{self, Home, Plan};
use super::pods;
use super::signals::StopSignals;
use crate::admin::api::Opening;
use crate::cli::support::session::{self, Ending};
use crate::cli::support::{Cli, Client, note};

/// The exit code of an app that SIGKILL has ended, which is how the OOM killer ends one.
const KILLED_CODE: i32 = 137;

/// One app that is about to be run in the foreground.
pub struct Attached<'a> {
    pub pod_id: &'a str,
    pub opening: Opening,
    pub detach_keys: &'a [u8],
    pub plan: &'a Plan,
}

impl Attached<'_> {
    /// Starts the app, relays its streams until the session ends, and then stops or removes the pod.
    pub async fn run(
        &self,
        cli: &Cli,
        client: &mut Client,
        signals: &mut StopSignals,
    ) -> Result<Ending> {
        let session = session::relay_app(
            cli,
            client,
            self.pod_id,
            self.opening.clone(),
            self.detach_keys,
        );
        let ending = tokio::select! {
            ending = session => ending,
            never = signals.stop_pod(cli, self.pod_id) => match never {},
        };

        let outcome = explain(client, self.pod_id, ending).await;
        if let Err(error) = self.clean_up(cli, client, &outcome).await {
            match error.downcast_ref::<tonic::Status>() {
                Some(status) => note(status.message()),
                None => note(&format!("{error:#}")),
            }
        }
        outcome
    }

    /// A pod whose app never started is always removed.
    async fn clean_up(
        &self,
        cli: &Cli,
        client: &mut Client,
        outcome: &Result<Ending>,
    ) -> Result<()> {
        let id = self.pod_id;
        match outcome {
            Ok(Ending::Detached) if self.plan.remove => {
                let home = Home::find(client, id).await?;
                home.save(self.plan)?;
                keeper::launch(cli, client, id).await?;
            }
            Ok(Ending::Detached) => {}
            _ if self.plan.remove => pods::remove(client, id).await?,
            Ok(Ending::Exited(_)) => pods::stop(client, id, 0).await?,
            Err(_) => {
                if let Some(pod) = pods::get(client, id).await?
                    && pod.apps.iter().all(|app| app.started_at == 0)
                {
                    pods::remove(client, id).await?;
                }
            }
        }
        Ok(())
    }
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
        pods::stop(client, pod_id, 0).await?;
    }
    let Some(pod) = pods::get(client, pod_id).await? else {
        return ending;
    };

    for app in &pod.apps {
        pods::note_out_of_memory("the app", app);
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
