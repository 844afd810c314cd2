//! A keeper's files. They are in its pod's directory, so they go with the pod.

use std::fs::{File, TryLockError};
use std::path::PathBuf;

use anyhow::{Context, Result};
use protocol::error::OrAbsent;

use super::Plan;
use crate::admin::api::Id;
use crate::cli::support::Client;
use crate::support::{blocking, disk, text};

const PLAN: &str = "plan.json";
/// A keeper holds this for as long as it runs.
const KEEPER_LOCK: &str = "keeper.lock";
/// This is held by whoever is changing the pod's apps: the keeper, or a verb.
const STEP_LOCK: &str = "step.lock";

/// The directory of one pod. A pod without a plan has no locks either.
#[derive(Clone)]
pub struct Home(PathBuf);

impl Home {
    /// Asks the daemon where a pod's directory is.
    pub async fn find(client: &mut Client, pod_id: &str) -> Result<Self> {
        let found = client.locate_pod(Id { id: pod_id.into() }).await?;
        Ok(Self(found.into_inner().path.into()))
    }

    /// Returns whether the pod still has its directory.
    pub fn exists(&self) -> bool {
        self.0.exists()
    }

    /// Reads the pod's plan, if it has one.
    pub fn plan(&self) -> Result<Option<Plan>> {
        let path = self.0.join(PLAN);
        if !path.exists() {
            return Ok(None);
        }
        text::read_json(&path).map(Some)
    }

    /// Writes the pod's plan.
    pub fn save(&self, plan: &Plan) -> Result<()> {
        for name in [KEEPER_LOCK, STEP_LOCK] {
            let path = self.0.join(name);
            File::create(&path).with_context(|| format!("create {}", path.display()))?;
        }
        disk::save(&self.0.join(PLAN), plan)
    }

    /// Returns whether a keeper is running.
    pub fn has_keeper(&self) -> bool {
        File::open(self.0.join(KEEPER_LOCK))
            .is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    /// Waits until no other keeper runs. The caller is the keeper until it drops the file.
    pub async fn become_keeper(&self) -> Result<Option<File>> {
        self.lock(KEEPER_LOCK).await
    }

    /// Waits for the end of the keeper's step, and holds the next back until the file is dropped.
    pub async fn pause_keeper(&self) -> Result<Option<File>> {
        self.lock(STEP_LOCK).await
    }

    /// Does the same, unless that means waiting.
    pub fn try_pause_keeper(&self) -> Option<File> {
        let file = File::open(self.0.join(STEP_LOCK)).ok()?;
        file.try_lock().ok()?;
        Some(file)
    }

    async fn lock(&self, name: &str) -> Result<Option<File>> {
        let path = self.0.join(name);
        blocking(move || {
            let action = || format!("lock {}", path.display());
            let file = File::open(&path).or_absent().with_context(action)?;
            if let Some(file) = &file {
                file.lock().with_context(action)?;
            }
            Ok(file)
        })
        .await
    }
}
