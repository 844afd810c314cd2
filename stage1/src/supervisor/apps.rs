//! The apps that are starting or running. An app that has exited is known by its status file alone.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use protocol::error::warn;
use protocol::{App, AppStatus, error_with_code, status_file};

use crate::engine::Task;
use crate::iottymux::Mux;

pub struct LiveApp {
    pub status: AppStatus,
    pub mux: Mux,
    pub stop_signal: i32,
    pub grace: Duration,
    pub stdin: bool,
    pub stdin_once: bool,
    bundle: PathBuf,
}

impl LiveApp {
    pub fn prepare(app: &App) -> Result<Self> {
        Ok(Self {
            status: AppStatus {
                id: app.id.clone(),
                ..AppStatus::default()
            },
            mux: Mux::open(app)?,
            stop_signal: app.stop_signal,
            grace: Duration::from_secs(app.grace_seconds.into()),
            stdin: app.stdin,
            // On a terminal, the end of one client's input is no end of file.
            stdin_once: app.stdin_once && !app.terminal,
            bundle: app.bundle.clone().into(),
        })
    }

    pub fn record(&self) {
        record(&self.bundle, &self.status);
    }
}

#[derive(Default)]
pub struct Apps {
    live: BTreeMap<Task, LiveApp>,
    /// Exits that could not be written down.
    unrecorded: Vec<AppStatus>,
}

impl Apps {
    pub fn insert(&mut self, task: Task, app: LiveApp) {
        self.live.insert(task, app);
    }

    pub fn get(&mut self, task: Task) -> Option<&mut LiveApp> {
        self.live.get_mut(&task)
    }

    pub fn find(&mut self, id: &str) -> Option<(Task, &mut LiveApp)> {
        self.live
            .iter_mut()
            .find(|(_, app)| app.status.id == id)
            .map(|(task, app)| (*task, app))
    }

    pub fn running(&mut self, id: &str) -> Result<(Task, &mut LiveApp)> {
        let found = self.find(id).filter(|(_, app)| app.status.is_running());
        found.ok_or_else(|| error_with_code!(FailedPrecondition, "the app is not running"))
    }

    pub fn iter(&self) -> impl Iterator<Item = (Task, &LiveApp)> {
        self.live.iter().map(|(task, app)| (*task, app))
    }

    pub fn is_empty(&self) -> bool {
        self.live.is_empty()
    }

    /// The status of an app that has come and gone.
    pub fn past(&self, app: &App) -> Result<Option<AppStatus>> {
        match self.unrecorded.iter().find(|status| status.id == app.id) {
            Some(status) => Ok(Some(status.clone())),
            None => status_file::read(app.bundle.as_ref()).context("read the app's status"),
        }
    }

    /// What the status files alone would not tell.
    pub fn snapshot(&self) -> Vec<AppStatus> {
        let running = self
            .live
            .values()
            .map(|app| &app.status)
            .filter(|status| status.is_running());
        running.chain(&self.unrecorded).cloned().collect()
    }

    /// Completes the log and then records the end, in that order: whoever sees the exit finds the whole log.
    pub fn retire(
        &mut self,
        task: Task,
        conclude: impl FnOnce(AppStatus) -> AppStatus,
    ) -> Option<AppStatus> {
        let app = self.live.remove(&task)?;
        app.mux.finish();
        let status = conclude(app.status);
        self.record_end(&app.bundle, &status);
        Some(status)
    }

    /// Of apps whose end will never be known.
    pub fn finish_logs(&mut self) {
        std::mem::take(&mut self.live)
            .into_values()
            .for_each(|app| app.mux.finish());
    }

    pub fn record_end(&mut self, bundle: &std::path::Path, status: &AppStatus) {
        if !record(bundle, status) {
            self.unrecorded.push(status.clone());
        }
    }
}

fn record(bundle: &std::path::Path, status: &AppStatus) -> bool {
    let written = status_file::append(bundle, status)
        .with_context(|| format!("record the status of app {}", status.id));
    written.inspect_err(warn).is_ok()
}
