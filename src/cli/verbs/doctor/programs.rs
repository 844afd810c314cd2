//! The checks that start an outside program. None of them changes anything on the node.

use std::process::{Command, Stdio};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustix::process::geteuid;

use crate::flavour::Flavour;
use crate::network::{Cni, ROOT_SEARCH_PATH};
use crate::support::text;

/// Starts the plugins of the network that `nacelle run` uses.
pub async fn check_cli_plugins(cni: &Cni) -> Result<String> {
    let names = Vec::from_iter(cni.try_cli_plugins().await?);
    Ok(format!("{} run", names.join(", ")))
}

/// Starts the plugins of the network that kubelet's pods use.
pub async fn check_network(cni: &Arc<Cni>) -> Result<String> {
    cni.check().await?;
    cni.try_node_plugins().await?;
    Ok("ready".into())
}

/// Starts iptables, with which the CNI plugins forward ports and translate addresses.
pub fn check_iptables() -> Result<String> {
    let version = run("iptables --version")?;
    if geteuid().is_root() {
        run("iptables --wait 5 --table nat --list-rules POSTROUTING")?;
    }
    Ok(version)
}

/// Starts tc, which `nacelle net` uses.
pub fn check_tc() -> Result<String> {
    run("tc qdisc show dev lo")?;
    Ok("it runs".into())
}

/// Starts AppArmor's parser, if the kernel has AppArmor.
pub fn check_apparmor() -> Result<String> {
    if crate::bundle::try_apparmor()? {
        Ok("its parser accepts the default profile".into())
    } else {
        Ok("it is not active".into())
    }
}

/// Starts the programs that a daemon without root needs.
pub fn check_rootless() -> Result<String> {
    crate::rootless::try_programs()?;
    Ok("this user can have namespaces, and a network for them".into())
}

/// Checks a flavour's files, and starts its programs.
pub fn check_flavour(flavour: &Flavour) -> Result<String> {
    flavour.check()?;
    // The file server needs root for its sandbox.
    if !geteuid().is_root() {
        return Ok("its files are there; only root can also try its programs".into());
    }
    flavour.try_programs()?;
    Ok("can run".into())
}

/// Runs a command whose words are separated by spaces, and returns the first line of its output.
fn run(command_line: &str) -> Result<String> {
    let (program, arguments) = command_line.split_once(' ').unwrap_or((command_line, ""));
    let output = Command::new(program)
        .args(arguments.split(' '))
        .env("PATH", ROOT_SEARCH_PATH)
        .stdin(Stdio::null())
        .output()
        .with_context(|| format!("run {program}"))?;
    ensure!(
        output.status.success(),
        "{command_line}: {}: {}",
        output.status,
        first_line(&output.stderr)
    );
    Ok(first_line(&output.stdout))
}

fn first_line(output: &[u8]) -> String {
    let output = String::from_utf8_lossy(output);
    text::printable(output.lines().next().unwrap_or_default())
}
