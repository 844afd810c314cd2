//! `nacelle purge` removes all that nacelle has made on a node.

use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};

use crate::cli::support::{Cli, Force, names, note};
use crate::daemon::{self, Config};

/// The arguments of `nacelle purge`.
#[derive(clap::Args)]
pub struct Arguments {
    /// Do it. Without this, it only says what would go
    #[arg(long)]
    yes: bool,
    #[command(flatten)]
    force: Force,
}

/// Stops the daemon if it runs, and then does the work in its place.
pub fn run(cli: &Cli, arguments: &Arguments) -> Result<()> {
    let config = cli.config()?;
    if !daemon::has_store(&config)? {
        note(&format!("there is no store in {}", config.root.display()));
        return Ok(());
    }

    // This runtime ends here, since a purge without root needs a process with one thread.
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?
        .block_on(check_and_stop_daemon(cli, &config, arguments))?;
    for left in daemon::purge(&config)? {
        note(&left);
    }
    note(&format!(
        "removed all pods, images and volumes in {}",
        config.root.display()
    ));
    Ok(())
}

async fn check_and_stop_daemon(cli: &Cli, config: &Config, arguments: &Arguments) -> Result<()> {
    let (pods, _) = cli.pods_quietly(false).await?;
    if !arguments.yes {
        let flags = if pods.iter().all(|pod| pod.owner == "cli") {
            "--yes"
        } else {
            "--yes --force"
        };
        bail!(
            "this would stop the daemon, kill and remove all pods ({}), and delete all images, \
             named volumes and built flavours in {}; add {flags} to do that",
            pods.len(),
            config.root.display()
        );
    }
    for pod in &pods {
        arguments.force.check(&pod.owner, &names::of_pod(pod))?;
    }

    let Ok(mut socket) = cli.open_socket().await else {
        return Ok(());
    };
    let pid = socket.peer_cred()?.pid().and_then(Pid::from_raw);
    stop_daemon(pid.context("the daemon is in another PID namespace; stop it first")?)
        .context("stop the daemon")?;
    // The connection ends, in one way or another, when the daemon does.
    let _ = tokio::io::copy(&mut socket, &mut tokio::io::sink()).await;
    Ok(())
}

/// A service is stopped through systemd, which would otherwise start it again.
fn stop_daemon(pid: Pid) -> Result<()> {
    let Some(unit) = service_of(pid) else {
        return Ok(kill_process(pid, Signal::TERM)?);
    };
    let status = systemctl().args(["stop", &unit]).status()?;
    ensure!(status.success(), "systemctl stop {unit}: {status}");
    Ok(())
}

/// Returns the systemd service whose main process this is.
fn service_of(pid: Pid) -> Option<String> {
    let pid = pid.as_raw_nonzero().to_string();
    let cgroups = std::fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?;
    let unit = cgroups
        .split(['/', '\n'])
        .rfind(|part| part.ends_with(".service"))?;
    let shown = systemctl()
        .args(["show", "--property=MainPID", "--value", unit])
        .output()
        .ok()?;
    if shown.stdout.trim_ascii() == pid.as_bytes() {
        Some(unit.into())
    } else {
        None
    }
}

fn systemctl() -> Command {
    let mut command = Command::new("systemctl");
    if !rustix::process::geteuid().is_root() {
        command.arg("--user");
    }
    command
}
