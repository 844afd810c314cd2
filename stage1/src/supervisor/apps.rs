//! Tracks the apps that are starting or running. An app that has exited is known by its status file
//! alone.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use linux::cgroup::Cgroup;
use protocol::error::warn;
use protocol::{App, AppStatus, error_with_code, status_file};

use crate::engine::Task;
use crate::iottymux::Mux;

/// An app that is starting or running.
pub struct LiveApp {
    pub status: AppStatus,
    pub mux: Mux,
    pub stop_signal: i32,
    /// How long the app may take to exit after its stop signal.
    pub grace: Duration,
    pub stdin: bool,
    /// Whether the app's input closes when an attached client's input ends.
    pub stdin_once: bool,
    bundle: PathBuf,
}

impl LiveApp {
    /// Opens the log of an app that is about to start.
    pub fn prepare(app: &App, own_cgroup: &Cgroup) -> Result<Self> {
        Ok(Self {
            status: AppStatus {
                id: app.id.clone(),
                ..AppStatus::default()
            },
            mux: Mux::open(app, own_cgroup)?,
            stop_signal: app.stop_signal,
            grace: Duration::from_secs(app.grace_seconds.into()),
            stdin: app.stdin,
            // A terminal stays open when one client's input ends.
            stdin_once: app.stdin_once && !app.terminal,
            bundle: app.bundle.clone().into(),
        })
    }

    /// Appends the current status to the app's status file. A failure is only logged.
    pub fn record(&self) {
        record(&self.bundle, &self.status);
    }
}

/// The pod's live apps, by their tasks.
#[derive(Default)]
pub struct Apps {
    live: BTreeMap<Task, LiveApp>,
    /// The final statuses that could not be written to their files.
    unrecorded: Vec<AppStatus>,
}

impl Apps {
    /// Adds an app that is about to start.
    pub fn insert(&mut self, task: Task, app: LiveApp) {
        self.live.insert(task, app);
    }

    /// Returns the live app that runs as `task`.
    pub fn get(&mut self, task: Task) -> Option<&mut LiveApp> {
        self.live.get_mut(&task)
    }

    /// Returns the app with this ID, even if it is still starting.
    pub fn find(&mut self, id: &str) -> Option<(Task, &mut LiveApp)> {
        self.live
            .iter_mut()
            .find(|(_, app)| app.status.id == id)
            .map(|(task, app)| (*task, app))
    }

    /// Returns the app with this ID, or fails if it is not running.
    pub fn running(&mut self, id: &str) -> Result<(Task, &mut LiveApp)> {
        match self.find(id) {
            Some((task, app)) if app.status.is_running() => Ok((task, app)),
            _ => Err(error_with_code!(
                FailedPrecondition,
                "the app is not running"
            )),
        }
    }

    /// Returns each live app with its task.
    pub fn iter(&self) -> impl Iterator<Item = (Task, &LiveApp)> {
        self.live.iter().map(|(task, app)| (*task, app))
    }

    /// Returns whether no app is starting or running.
    pub fn is_empty(&self) -> bool {
        self.live.is_empty()
    }

    /// Returns the status of an app that is no longer live, or `None` if it was never started.
    pub fn past_status(&self, app: &App) -> Result<Option<AppStatus>> {
        match self.unrecorded.iter().find(|status| status.id == app.id) {
            Some(status) => Ok(Some(status.clone())),
            None => status_file::read(app.bundle.as_ref()).context("read the app's status"),
        }
    }

    /// Returns what the status files alone would not tell: which apps are running, and the exits
    /// that could not be recorded.
    pub fn snapshot(&self) -> Vec<AppStatus> {
        let running = self
            .live
            .values()
            .map(|app| &app.status)
            .filter(|status| status.is_running());
        running.chain(&self.unrecorded).cloned().collect()
    }

    /// Removes an app, and returns its final status. The log is completed before the status is
    /// recorded, so that whoever sees the exit finds the whole log.
    pub fn finish_app(
        &mut self,
        task: Task,
        final_status: impl FnOnce(AppStatus) -> AppStatus,
    ) -> Option<AppStatus> {
        let app = self.live.remove(&task)?;
        app.mux.finish();
        let status = final_status(app.status);
        self.record_end(&app.bundle, &status);
        Some(status)
    }

    /// Completes the logs of all live apps, when their exits will never be known.
    pub fn finish_logs(&mut self) {
        for app in std::mem::take(&mut self.live).into_values() {
            app.mux.finish();
        }
    }

    /// Writes an app's final status to its file, or keeps it in memory if that fails.
    pub fn record_end(&mut self, bundle: &Path, status: &AppStatus) {
        if !record(bundle, status) {
            self.unrecorded.push(status.clone());
        }
    }
}

/// Appends `status` to the bundle's status file. Logs a failure, and returns false for it.
fn record(bundle: &Path, status: &AppStatus) -> bool {
    let written = status_file::append(bundle, status)
        .with_context(|| format!("record the status of app {}", status.id));
    if let Err(error) = &written {
        warn(error);
    }
    written.is_ok()
}
