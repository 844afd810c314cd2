//! Starts a pod that `nacelle run` leaves running.

use anyhow::{Result, bail};
use futures_util::FutureExt;

use super::pods;
use super::signals::StopSignals;
use crate::admin::api::{Id, NewPod};
use crate::cli::support::session::Ending;
use crate::cli::support::{Client, note};

/// Makes the pod, and hands it to `start_apps`. A signal meanwhile removes the pod, since nothing
/// else would finish its start. A second signal ends the wait for that.
pub async fn start(
    mut client: Client,
    new_pod: NewPod,
    start_apps: impl AsyncFnOnce(Client, Id) -> Result<Ending>,
) -> Result<Ending> {
    let mut signals = StopSignals::listen(true)?;
    let name = new_pod.name.clone();

    // The daemon makes the pod even if its caller goes away, so the removal needs the answer too.
    let mut caller = client.clone();
    let made = async move { caller.run_pod(new_pod).await.map(|pod| pod.into_inner()) }.shared();

    let start = async { start_apps(client.clone(), made.clone().await?).await };
    tokio::select! {
        ending = start => return ending,
        () = signals.next() => note(&format!("interrupted; removing the pod {name}")),
    }

    let remove = async { pods::remove(&mut client, &made.await?.id).await };
    tokio::select! {
        removed = remove => removed?,
        () = signals.next() => bail!("the pod may be left; remove it with `nacelle rm {name}`"),
    };
    bail!("the pod has been removed before its start was complete")
}
