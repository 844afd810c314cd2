//! Starts a keeper that outlives its caller.

use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use tokio::process::Command;

use crate::cli::support::{Cli, Client};
use crate::cli::verbs::running::pods;
use crate::support::id;

/// Starts a pod's keeper: as a transient unit if the pod is one, and else as a detached process.
pub async fn launch(cli: &Cli, client: &mut Client, pod_id: &str) -> Result<()> {
    let Some(pod) = pods::get(client, pod_id).await? else {
        return Ok(());
    };
    let program = std::env::current_exe().context("find the nacelle program")?;
    let state = std::path::absolute(cli.config()?.state)?;

    let mut command = if pod.unit.is_empty() {
        Command::new(&program)
    } else {
        let mut command = systemd_run(pod_id, &pod.name)?;
        command.arg(&program);
        command
    };
    command.arg("--state").arg(state).args(["keep", pod_id]);
    command
        .current_dir("/")
        .stdin(Stdio::null())
        .stdout(Stdio::null());

    let action = || format!("start the keeper of {}", pod.name);
    if pod.unit.is_empty() {
        // Its own group keeps the terminal's signals from it. It is not waited for.
        command
            .process_group(0)
            .stderr(Stdio::null())
            .spawn()
            .with_context(action)?;
        return Ok(());
    }
    let output = command
        .output()
        .await
        .context("run systemd-run")
        .with_context(action)?;
    ensure!(
        output.status.success(),
        "{}: {}",
        action(),
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(())
}

fn systemd_run(pod_id: &str, name: &str) -> Result<Command> {
    // The unit of the pod's last keeper may not be gone yet.
    let unit = format!("nacelle-keep-{}-{}", id::short(pod_id), &id::random()?[..5]);
    let mut command = Command::new("systemd-run");
    if !rustix::process::geteuid().is_root() {
        command.arg("--user");
    }
    command.args(["--quiet", "--collect", "--unit", &unit]);
    command.args(["--description", &format!("Keeper of the pod cli/{name}")]);
    command.args(["-p", "Restart=on-failure", "-p", "RestartSec=1"]);
    // `systemctl isolate` leaves the pod running, which must not lose its restart policy.
    command.args(["-p", "IgnoreOnIsolate=yes", "--"]);
    Ok(command)
}
