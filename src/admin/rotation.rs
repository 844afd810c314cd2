//! Rotates the logs of the command line's pods, with kubelet's limits and file names.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use futures_util::future::join_all;
use tokio::sync::broadcast::error::RecvError;

use crate::pod::App;
use crate::services::Services;
use crate::support::{blocking, disk};

const INTERVAL: Duration = Duration::from_secs(5);
const MAX_SIZE: u64 = 10 << 20;
/// How many files an attempt keeps besides the one that is being written.
const MAX_ROTATED: usize = 4;

/// Starts the task that rotates logs. It sleeps while the command line has no running app.
pub fn start(services: Arc<Services>) {
    tokio::spawn(async move {
        loop {
            let mut events = services.events.subscribe();
            let mut apps = services.index.apps();
            apps.retain(|app| app.pod.config.by_cli && app.is_running());
            if !apps.is_empty() {
                drop(events);
                join_all(apps.into_iter().map(rotate_or_warn)).await;
                tokio::time::sleep(INTERVAL).await;
                continue;
            }

            loop {
                match events.recv().await {
                    Ok(event) if !event.pod.config.by_cli => {}
                    Err(RecvError::Closed) => return,
                    _ => break,
                }
            }
        }
    });
}

async fn rotate_or_warn(app: Arc<App>) {
    if let Err(error) = rotate(&app).await {
        tracing::warn!("rotate the log of {app}: {error:#}");
    }
}

async fn rotate(app: &App) -> Result<()> {
    let Some(log) = app.log_path() else {
        return Ok(());
    };
    let path = log.clone();
    if !blocking(move || set_aside_if_full(&path)).await? {
        return Ok(());
    }

    if let Err(error) = app.reopen_log().await {
        // The supervisor still writes to the old file, which must keep its name.
        blocking(move || match rotated_files(&log)?.last() {
            Some(newest) if !log.exists() => Ok(fs::rename(newest, &log)?),
            _ => Ok(()),
        })
        .await?;
        return Err(error);
    }
    Ok(())
}

/// Renames a full log, and removes the oldest files. Returns whether a new log must be opened,
/// which is also so if the last daemon ended just after the rename.
fn set_aside_if_full(log: &Path) -> Result<bool> {
    let Ok(metadata) = log.metadata() else {
        return Ok(true);
    };
    if metadata.len() < MAX_SIZE {
        return Ok(false);
    }

    let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    let stamp = now.replace(['-', ':', 'Z'], "").replace('T', "-");
    let target = format!("{}.{stamp}", log.display());
    fs::rename(log, &target).with_context(|| format!("rename {}", log.display()))?;
    for old in rotated_files(log)?.iter().rev().skip(MAX_ROTATED) {
        disk::remove_file(old)?;
    }
    Ok(true)
}

/// Returns the files that a log has been rotated to, of which the oldest is first.
fn rotated_files(log: &Path) -> Result<Vec<PathBuf>> {
    let mut files = disk::list(log.parent().unwrap_or(log))?;
    files.retain(|file| file.with_extension("") == log && file.extension() != log.extension());
    Ok(files)
}

/// Deletes all of an app's log files. This blocks.
pub fn remove_logs(app: &App) -> Result<()> {
    let Some(log) = app.log_path() else {
        return Ok(());
    };
    for file in rotated_files(&log)? {
        disk::remove_file(&file)?;
    }
    disk::remove_file(&log)
}
