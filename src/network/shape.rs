//! Degrading a pod's network on purpose, with `tc`. Traffic can only be shaped as it leaves a link, so what goes into
//! the pod is shaped at the host's end of its veth pair.

use std::fs::File;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use linux::netlink::Netlink;
use nix::sched::{CloneFlags, setns};
use protocol::bail_with_code;

use super::cni::INTERFACE;
use crate::support::on_own_thread;

/// It tells our queueing discipline from one that a CNI plugin has put there.
const HANDLE: &str = "7a:";

pub struct Shape {
    pub inward: bool,
    pub outward: bool,
    /// All three 0 means none.
    pub bits_per_second: u64,
    pub delay_microseconds: u64,
    pub loss_percent: f64,
}

impl Shape {
    /// The calling thread is in the host's network namespace.
    pub fn apply(&self, pin: &Path) -> Result<()> {
        let peer = on_own_thread(|| {
            setns(File::open(pin)?, CloneFlags::CLONE_NEWNET).context("enter the pod's network")?;
            self.outward.then(|| self.apply_to(INTERFACE)).transpose()?;
            Ok(Netlink::open()?
                .links()?
                .into_iter()
                .find(|link| link.name == INTERFACE && link.kind == "veth")
                .and_then(|link| link.peer))
        })?;
        if !self.inward {
            return Ok(());
        }
        let peer = Netlink::open()?
            .links()?
            .into_iter()
            .find(|link| Some(link.index) == peer);
        self.apply_to(&peer.context("only a veth pair can be shaped inward")?.name)
    }

    fn apply_to(&self, link: &str) -> Result<()> {
        let current = tc(&format!("qdisc show dev {link} root"))?;
        let handle = current.split_whitespace().nth(2).unwrap_or("0:");
        if handle == HANDLE {
            tc(&format!("qdisc delete dev {link} root"))?;
        }
        let Self {
            bits_per_second: rate,
            delay_microseconds: delay,
            loss_percent: loss,
            ..
        } = *self;
        let discipline = match (rate, delay != 0 || loss != 0.0) {
            (0, false) => return Ok(()),
            _ if handle != HANDLE && handle != "0:" => {
                bail_with_code!(
                    FailedPrecondition,
                    "its network shapes {link} already: {}",
                    current.trim()
                )
            }
            // Every kernel has tbf. The bucket holds 10 ms of traffic, and at least a few packets.
            (_, false) => format!(
                "tbf rate {rate}bit burst {} latency 100ms",
                (rate / 800).max(16 << 10)
            ),
            (_, true) => format!("netem delay {delay}us loss {loss}% rate {rate}bit limit 100000"),
        };
        match tc(&format!(
            "qdisc add dev {link} root handle {HANDLE} {discipline}"
        )) {
            Err(error) if error.to_string().contains("kind is unknown") => {
                bail_with_code!(
                    FailedPrecondition,
                    "this kernel has no netem (CONFIG_NET_SCH_NETEM), which delay and loss need; a rate alone works"
                )
            }
            added => added.map(drop),
        }
    }
}

fn tc(words: &str) -> Result<String> {
    let output = Command::new("tc")
        .env("PATH", super::cni::ROOTS_PATH)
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
