//! Starts a stage1 without systemd. The supervisor starts a session and leaves the daemon's cgroups
//! by itself.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{ChildStderr, Command};

use super::Job;
use crate::support::{disk, text};

/// Returns the path of the cgroup `name` below `parent`, or below `nacelle` if that is empty.
pub fn cgroup_for(name: &str, parent: &str) -> String {
    let parent = if parent.is_empty() { "nacelle" } else { parent };
    let path = Path::new("/").join(parent).join(name);
    disk::to_text(&path)
}

/// Runs `argv` as a child of the daemon.
pub fn start(argv: &[String], job: Job<'_>) -> Result<()> {
    let mut command = Command::new(&argv[0]);
    command
        .args(&argv[1..])
        .env_clear()
        .stdin(OwnedFd::from(job.listener))
        .stdout(Stdio::null())
        .stderr(Stdio::piped());
    let mut child = command
        .spawn()
        .with_context(|| format!("run {}", argv[0]))?;

    let pod_id = job.pod_id.to_owned();
    let stderr = child.stderr.take();
    tokio::spawn(async move {
        if let Some(stderr) = stderr {
            log_lines(&pod_id, stderr).await;
        }
        child.wait().await
    });
    Ok(())
}

/// Copies a stage1's rare messages to the daemon's log, since there is no journal. The stage1
/// carries on if the daemon exits and nobody reads them.
async fn log_lines(pod: &str, stderr: ChildStderr) {
    let mut lines = BufReader::with_capacity(256, stderr).split(b'\n');
    while let Ok(Some(line)) = lines.next_segment().await {
        tracing::warn!(pod, "{}", text::printable(&String::from_utf8_lossy(&line)));
    }
}
