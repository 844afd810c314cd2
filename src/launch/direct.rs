//! Without systemd. The supervisor starts a session and leaves the daemon's cgroups by itself.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;

use super::Job;
use crate::support::text;

pub fn cgroup_for(pod_id: &str, parent: &str) -> String {
    let parent = if parent.is_empty() { "nacelle" } else { parent };
    crate::support::disk::to_text(
        &Path::new("/")
            .join(parent)
            .join(format!("nacelle-{pod_id}")),
    )
}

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

    // There is no journal, so its rare words go to our log for as long as we live. It does not mind when we are gone.
    let (pod, stderr) = (job.pod_id.to_owned(), child.stderr.take());
    tokio::spawn(async move {
        let mut lines = stderr.map(|stderr| BufReader::with_capacity(256, stderr).lines());
        while let Some(lines) = &mut lines
            && let Ok(Some(line)) = lines.next_line().await
        {
            tracing::warn!(pod, "{}", text::printable(&line));
        }
        child.wait().await
    });
    Ok(())
}
