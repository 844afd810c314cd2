//! Reads the pods from their records while the daemon is down. Nothing is changed.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures_util::future::join_all;
use protocol::error::{Code, code_of};
use protocol::{Empty, reply, request, status_file};

use super::client::Sockets;
use super::paths::PodPaths;
use super::record::{AppRecord, PodRecord};
use super::state::Transition;
use super::{App, Directories, EventBus, Pod};
use crate::support::disk;

/// Returns each pod with its apps, and leaves out whatever cannot be read. The apps are returned
/// too because a pod holds only weak references to them.
pub async fn load(directories: Directories) -> Result<Vec<(Arc<Pod>, Vec<Arc<App>>)>> {
    let dirs = disk::list(&directories.pods)?;
    // After a reboot the sockets' directory is gone. The pods' directory stands in for it, since
    // no socket will be found there either.
    let sockets =
        Sockets::open(&directories.sockets).or_else(|_| Sockets::open(&directories.pods))?;
    let paths = PodPaths {
        hierarchies: linux::cgroup::mounted_hierarchies()?.into(),
        directories,
        sockets,
    };

    let events = EventBus::default();
    let pods = join_all(dirs.iter().map(|dir| read_pod(&paths, &events, dir))).await;
    Ok(pods.into_iter().flatten().collect())
}

async fn read_pod(
    paths: &PodPaths,
    events: &EventBus,
    dir: &Path,
) -> Option<(Arc<Pod>, Vec<Arc<App>>)> {
    let record = PodRecord::read(dir).ok()?;
    let pod = Arc::new(Pod::new(
        paths,
        events.clone(),
        disk::name(dir).into(),
        record,
    ));
    probe_supervisor(&pod).await;

    let bundles = disk::list(&pod.apps_dir()).ok()?;
    let apps: Vec<_> = bundles
        .iter()
        .filter_map(|bundle| read_app(&pod, bundle))
        .collect();
    pod.own_apps.lock().extend(apps.iter().map(Arc::downgrade));
    Some((pod, apps))
}

/// Notes the supervisor's PID, or that it is dead. One that does not answer counts as alive.
async fn probe_supervisor(pod: &Arc<Pod>) {
    let watch = request::Kind::Watch(Empty {});
    match pod.socket.begin(watch, Duration::from_secs(1)).await {
        Ok((reply::Kind::Hello(hello), _)) => {
            pod.apply(Transition::SupervisorAnswered { pid: hello.pid });
        }
        Err(error) if code_of(&error) == Code::FailedPrecondition => {
            pod.apply(Transition::SupervisorEnded);
        }
        _ => {}
    }
}

fn read_app(pod: &Arc<Pod>, bundle: &Path) -> Option<Arc<App>> {
    let record = AppRecord::read(bundle).ok()?;
    let app = App::new(disk::name(bundle).into(), pod.clone(), record, Vec::new());

    if let Some(mut status) = status_file::read(bundle).ok()? {
        if status.is_running() && pod.state().is_supervisor_gone() {
            status = status.lost(pod.exit_reason());
        }
        app.status.send_replace(status);
    }
    Some(Arc::new(app))
}
