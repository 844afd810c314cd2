//! Serves one plugin, from its connection to its end.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use prost::Message;
use protocol::bail_with_code;
use tokio::net::UnixStream;
use tokio::sync::broadcast::Receiver;

use super::{Stage, describe};
use crate::nri::{Plugin, Requests, Updates, api, warn_of_evictions};
use crate::pod::{App, AppLifecycle, Change, Event, EventBus, Index};
use crate::support::{blocking, text};

/// Serves the plugin at the other end of `socket` until either side hangs up.
pub async fn serve_plugin(socket: UnixStream, apps: Arc<AppLifecycle>, events: EventBus) {
    let (plugin, requests) = match apps.plugins.accept(socket).await {
        Ok(accepted) => accepted,
        Err(error) => return tracing::warn!("{}", text::printable(&format!("{error:#}"))),
    };

    // The subscription comes before the plugin's first look at the apps, so no exit is missed.
    let exits = tokio::spawn(announce_exits(apps.clone(), events.subscribe()));
    let connect = async {
        match synchronize(&apps, &plugin).await {
            Ok(()) => tracing::info!("{plugin} has connected"),
            Err(error) => plugin.disconnect(format!("synchronize it: {error:#}")),
        }
    };
    tokio::join!(connect, answer_calls(&apps, &plugin, requests));

    let why = plugin.wait_until_disconnected().await;
    exits.abort();
    apps.plugins.remove(&plugin);
    tracing::warn!("{plugin} is disconnected: {}", text::printable(&why));
}

/// Adds the plugin, tells it of all that exists, and makes the updates that it asks for.
async fn synchronize(apps: &Arc<AppLifecycle>, plugin: &Arc<Plugin>) -> Result<()> {
    let _turn = tokio::select! {
        turn = apps.plugins.join(plugin) => turn,
        why = plugin.wait_until_disconnected() => bail!(why),
    };
    let outcome = tell_of_all(apps, plugin).await;
    // No other event may reach a plugin that has not got the whole picture.
    if outcome.is_err() {
        apps.plugins.remove(plugin);
    }
    outcome
}

async fn tell_of_all(apps: &Arc<AppLifecycle>, plugin: &Plugin) -> Result<()> {
    let index = apps.index.clone();
    let (pods, containers) = blocking(move || Ok(describe_all(&index))).await?;

    let mut updates = Updates::default();
    updates.add(plugin, plugin.synchronize(pods, containers).await?)?;
    apps.apply_updates(updates).await;
    Ok(())
}

/// Describes each pod, and each app that has not stopped. This reads the apps' specs, so it blocks.
fn describe_all(index: &Index) -> (Vec<api::PodSandbox>, Vec<api::Container>) {
    let mut pods = Vec::new();
    let mut containers = Vec::new();
    for pod in index.pods() {
        if !pod.announcements.is_known() {
            continue;
        }
        pods.push(describe::pod(&pod));
        for app in pod.apps() {
            if app.announcements.stage() == Stage::Live && !app.has_exited() {
                containers.push(describe::app(&app));
            }
        }
    }
    (pods, containers)
}

/// Tells the plugins of each app that exits. Each plugin's session does this, and the first wins.
async fn announce_exits(apps: Arc<AppLifecycle>, mut events: Receiver<Event>) {
    // Each gets a task, which is not cut short if this plugin goes.
    let announce = |app: Arc<App>| {
        let apps = apps.clone();
        tokio::spawn(async move { apps.announce_stop(&app).await });
    };
    loop {
        match events.recv().await {
            Ok(Event {
                change: Change::Stopped,
                app: Some(app),
                ..
            }) => announce(app),
            Ok(_) => {}
            // Some events were lost, so any app may have exited.
            Err(_) => {
                let all = apps.index.apps().into_iter();
                all.filter(|app| app.has_exited()).for_each(announce);
            }
        }
    }
}

/// Answers the plugin's own calls until it is disconnected. They need no turn, so a plugin may make
/// one while it handles an event.
async fn answer_calls(apps: &Arc<AppLifecycle>, plugin: &Plugin, mut requests: Requests) {
    while let Some(request) = requests.recv().await {
        let outcome = answer_call(apps, plugin, &request.method, &request.payload).await;
        plugin.respond(&request, outcome).await;
    }
}

async fn answer_call(
    apps: &Arc<AppLifecycle>,
    plugin: &Plugin,
    method: &str,
    payload: &[u8],
) -> Result<api::UpdateContainersResponse> {
    if method != "UpdateContainers" {
        bail_with_code!(Unimplemented, "there is no method {method:.64}");
    }
    let asked = api::UpdateContainersRequest::decode(payload).context("read the request")?;
    warn_of_evictions(plugin, &asked.evict);

    let mut updates = Updates::default();
    updates.add(plugin, asked.update.clone())?;
    let failed_ids = apps.apply_updates(updates).await;

    let mut failed = asked.update;
    failed.retain(|update| failed_ids.contains(&update.container_id));
    Ok(api::UpdateContainersResponse { failed })
}
