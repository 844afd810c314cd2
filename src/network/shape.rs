//! Degrades a pod's network on purpose, with `tc`.
//!
//! Traffic can only be shaped as it leaves a link. What goes into the pod is therefore shaped at the
//! host's end of the pod's veth pair.

use std::fs::File;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use linux::netlink::{Link, Netlink};
use nix::sched::{CloneFlags, setns};
use protocol::bail_with_code;

use super::cni::INTERFACE;
use crate::support::on_own_thread;

/// The handle of our queueing discipline, which tells it from one that a CNI plugin has added.
const HANDLE: &str = "7a:";
/// The handle of the queueing discipline that the kernel gives a link by default.
const DEFAULT_HANDLE: &str = "0:";

/// How to degrade a pod's traffic. If the rate, delay and loss are all 0, shaping is turned off.
pub struct Shape {
    /// Whether this applies to what the pod receives.
    pub inward: bool,
    /// Whether this applies to what the pod sends.
    pub outward: bool,
    pub bits_per_second: u64,
    pub delay_microseconds: u64,
    pub loss_percent: f64,
}

impl Shape {
    /// Shapes the traffic of the pod whose namespace is at `pin`, in place of any earlier shape.
    /// The calling thread must be in the host's network namespace.
    pub fn apply(&self, pin: &Path) -> Result<()> {
        let pods_end = on_own_thread(|| {
            setns(File::open(pin)?, CloneFlags::CLONE_NEWNET).context("enter the pod's network")?;
            if self.outward {
                self.apply_to(INTERFACE)?;
            }
            pods_veth()
        })?;
        if !self.inward {
            return Ok(());
        }

        let links = Netlink::open()?.links()?;
        let peer = links
            .into_iter()
            .find(|link| pods_end.as_ref().is_some_and(|end| are_paired(end, link)))
            .context("only a veth pair can be shaped inward")?;
        self.apply_to(&peer.name)
    }

    fn apply_to(&self, link: &str) -> Result<()> {
        let current = tc(&format!("qdisc show dev {link} root"))?;
        let handle = current.split_whitespace().nth(2).unwrap_or(DEFAULT_HANDLE);
        if handle == HANDLE {
            tc(&format!("qdisc delete dev {link} root"))?;
        }

        let Some(discipline) = self.discipline() else {
            return Ok(());
        };
        if handle != HANDLE && handle != DEFAULT_HANDLE {
            bail_with_code!(
                FailedPrecondition,
                "its network shapes {link} already: {}",
                current.trim()
            );
        }

        let add = format!("qdisc add dev {link} root handle {HANDLE} {discipline}");
        match tc(&add) {
            Ok(_) => Ok(()),
            Err(error) if error.to_string().contains("kind is unknown") => bail_with_code!(
                FailedPrecondition,
                "this kernel has no netem (CONFIG_NET_SCH_NETEM), which delay and loss need; \
                 a rate alone works"
            ),
            Err(error) => Err(error),
        }
    }

    /// Returns the queueing discipline in `tc`'s words, or `None` if there is nothing to shape.
    fn discipline(&self) -> Option<String> {
        let rate = self.bits_per_second;
        let delay = self.delay_microseconds;
        let loss = self.loss_percent;

        if delay != 0 || loss != 0.0 {
            Some(format!(
                "netem delay {delay}us loss {loss}% rate {rate}bit limit 100000"
            ))
        } else if rate != 0 {
            // Every kernel has tbf. The bucket holds 10 ms of traffic, and at least a few packets.
            let burst = (rate / 800).max(16 << 10);
            Some(format!("tbf rate {rate}bit burst {burst} latency 100ms"))
        } else {
            None
        }
    }
}

/// Returns the pod's interface, if it is one end of a veth pair. The calling thread must be in the
/// pod's network namespace.
fn pods_veth() -> Result<Option<Link>> {
    let links = Netlink::open()?.links()?;
    let is_it = |link: &Link| link.name == INTERFACE && link.kind == "veth";
    Ok(links.into_iter().find(is_it))
}

/// Checks from both ends, since the pod's may lead to another namespace than the host's.
fn are_paired(pods_end: &Link, hosts_link: &Link) -> bool {
    hosts_link.kind == "veth"
        && pods_end.peer == Some(hosts_link.index)
        && hosts_link.peer == Some(pods_end.index)
}

/// Runs `tc` with arguments that are separated by spaces, and returns its output.
fn tc(words: &str) -> Result<String> {
    let output = Command::new("tc")
        .env("PATH", super::cni::ROOT_SEARCH_PATH)
        .args(words.split(' '))
        .output()
        .context("run tc, from iproute2")?;
    ensure!(
        output.status.success(),
        "tc {words}: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(String::from_utf8_lossy(&output.stdout).into())
}
