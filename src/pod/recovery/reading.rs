//! Reads what the disk says of a pod or an app. Everything here blocks, and changes nothing.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Error, Result};
use protocol::{AppStatus, status_file};

use crate::pod::paths::apps_dir;
use crate::pod::record::{AppRecord, PodRecord};
use crate::support::{disk, id};

/// How many times the daemon tries to read a pod before it starts without it.
const TRIES_AT_START: u32 = 3;
const PAUSE_AT_START: Duration = Duration::from_millis(20);

/// What came of reading a pod's directory.
pub enum FoundPod {
    /// The pod's record, and each of its apps with its ID.
    Read(Box<PodRecord>, Vec<(String, FoundApp)>),
    /// The record is missing or malformed.
    Damaged(Error),
    /// The record is sound, but the directory of the apps is not a directory.
    DamagedApps(Box<PodRecord>, Error),
    /// The error may pass. The IDs are those of the pod's apps, if they could be listed.
    Unread(Error, Vec<String>),
}

/// What came of reading an app's bundle.
pub enum FoundApp {
    /// The app's record, and its status if it has been started.
    Read(Box<AppRecord>, Option<AppStatus>),
    /// The record is missing or malformed.
    Damaged(Error),
    /// The error may pass.
    Unread(Error),
}

impl FoundPod {
    /// Returns whether an error that may pass has hidden the pod or one of its apps.
    fn is_worth_retrying(&self) -> bool {
        match self {
            Self::Read(_, apps) => apps
                .iter()
                .any(|(_, app)| matches!(app, FoundApp::Unread(_))),
            Self::Unread(..) => true,
            Self::Damaged(_) | Self::DamagedApps(..) => false,
        }
    }
}

/// Reads every pod in `pods_dir`, and returns each with its ID.
pub fn read_all_pods(pods_dir: &Path) -> Result<Vec<(String, FoundPod)>> {
    let mut pods = Vec::new();
    for dir in disk::list(pods_dir)? {
        let id = disk::name(&dir);
        if id::is_valid(id) {
            pods.push((id.to_owned(), read_pod(&dir)));
        }
    }

    for _ in 1..TRIES_AT_START {
        if !pods.iter().any(|(_, found)| found.is_worth_retrying()) {
            break;
        }
        std::thread::sleep(PAUSE_AT_START);
        for (id, found) in &mut pods {
            if found.is_worth_retrying() {
                *found = read_pod(&pods_dir.join(id));
            }
        }
    }
    Ok(pods)
}

/// Reads a pod's record, and then its apps.
pub fn read_pod(dir: &Path) -> FoundPod {
    let app_ids = list_app_ids(dir);
    let record = match PodRecord::read(dir) {
        Ok(record) => Box::new(record),
        Err(error) if disk::is_damage(&error) => return FoundPod::Damaged(error),
        Err(error) => return FoundPod::Unread(error, app_ids.unwrap_or_default()),
    };
    let app_ids = match app_ids {
        Ok(ids) => ids,
        Err(error) if disk::is_damage(&error) => return FoundPod::DamagedApps(record, error),
        Err(error) => return FoundPod::Unread(error, Vec::new()),
    };

    let mut apps = Vec::new();
    for id in app_ids {
        let found = read_app(&apps_dir(dir).join(&id));
        apps.push((id, found));
    }
    FoundPod::Read(record, apps)
}

fn list_app_ids(pod_dir: &Path) -> Result<Vec<String>> {
    let mut ids = Vec::new();
    for bundle in disk::list(&apps_dir(pod_dir))? {
        let id = disk::name(&bundle);
        if id::is_valid(id) {
            ids.push(id.to_owned());
        }
    }
    Ok(ids)
}

/// Reads an app's record and its status. Both are needed, because kubelet would replace a running
/// app that was listed as never started.
pub fn read_app(bundle: &Path) -> FoundApp {
    let read = || -> Result<FoundApp> {
        let record = AppRecord::read(bundle)?;
        let status = status_file::read(bundle)
            .with_context(|| format!("read the status in {}", bundle.display()))?;
        Ok(FoundApp::Read(Box::new(record), status))
    };
    match read() {
        Ok(found) => found,
        Err(error) if disk::is_damage(&error) => FoundApp::Damaged(error),
        Err(error) => FoundApp::Unread(error),
    }
}
