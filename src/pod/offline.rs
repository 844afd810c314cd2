//! The pods, from their records alone, for when the daemon is down. Nothing is changed.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Result;
use protocol::{Empty, reply, request, status_file};

use super::client::Sockets;
use super::{App, Directories, Pod, Site, app, pod};
use crate::support::{disk, text};

/// A pod knows its apps only while somebody holds them, so they come too. What cannot be read is left out.
pub async fn load(directories: Directories) -> Result<Vec<(Arc<Pod>, Vec<Arc<App>>)>> {
    let dirs = disk::list(&directories.pods)?;
    // After a reboot there are no sockets, and none are found among the records either.
    let sockets =
        Sockets::open(&directories.sockets).or_else(|_| Sockets::open(&directories.pods))?;
    let site = Site {
        hierarchies: linux::cgroup::mounted_hierarchies()?.into(),
        directories,
        sockets,
    };
    let read = async |dir: &std::path::PathBuf| {
        let pod = Arc::new(Pod::new(
            &site,
            disk::name(dir).into(),
            text::read_json(&dir.join(pod::RECORD)).ok()?,
        ));
        match pod
            .stage1
            .begin(request::Kind::Watch(Empty {}), Duration::from_secs(1))
            .await
        {
            Ok((reply::Kind::Hello(hello), _)) => {
                pod.supervisor_pid.store(hello.pid, Ordering::Relaxed)
            }
            Err(error)
                if protocol::error::code_of(&error)
                    == protocol::error::Code::FailedPrecondition =>
            {
                pod.supervisor_gone.send_replace(true);
            }
            _ => {}
        }
        let apps: Vec<_> = disk::list(&pod.apps_dir())
            .ok()?
            .iter()
            .filter_map(|bundle| read_app(&pod, bundle))
            .collect();
        pod.members.lock().extend(apps.iter().map(Arc::downgrade));
        Some((pod, apps))
    };
    Ok(futures_util::future::join_all(dirs.iter().map(read))
        .await
        .into_iter()
        .flatten()
        .collect())
}

fn read_app(pod: &Arc<Pod>, bundle: &std::path::Path) -> Option<Arc<App>> {
    let app = App::new(
        disk::name(bundle).into(),
        pod.clone(),
        text::read_json(&bundle.join(app::RECORD)).ok()?,
        Vec::new(),
    );
    if let Some(status) = status_file::read(bundle).ok()? {
        let is_lost = status.is_running() && *pod.supervisor_gone.borrow();
        app.status.send_replace(if is_lost {
            status.lost(pod.last_words())
        } else {
            status
        });
    }
    Some(Arc::new(app))
}
