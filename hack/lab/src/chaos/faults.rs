//! What is done to the node.

use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use serde_json::json;

use super::Doomed;
use crate::request::BUSYBOX;
use crate::runtime::{bridge, portmap, set_network};
use crate::shell::{program, try_sh};
use crate::{Node, sh};

const FLAGS: [&str; 4] = ["--cni-bin-dir", "/var/cni", "--cni-bin-dir", "/usr/lib/cni"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    KillDaemon,
    KillSupervisor,
    FreezeSupervisor,
    FailCni,
    DelayCni,
    RestartBus,
    ReloadSystemd,
    FillDisk,
}

/// The store and the leases get a small disk. Logs stay off it, since a full one is allowed to cost lines.
pub fn prepare(node: &mut Node) {
    program(
        "/var/cni/fickle",
        "[ ! -e /run/delay-cni ] || sleep 0.3; [ ! -e /run/fail-cni ]",
    );
    set_network(&[bridge(), json!({"type": "fickle"}), portmap()]);
    node.kill_daemon();
    crate::node::mount_small_disk("/var/lib", 96);
    // Or systemd would give up on a bus that is restarted this often.
    crate::shell::write(
        "/run/systemd/system/dbus.service.d/often.conf",
        "[Unit]\nStartLimitIntervalSec=0\n",
    );
    sh("cp -r /run/systemd/system/dbus.{service,socket}.d; systemctl daemon-reload");
    node.start_daemon(&FLAGS);
    node.pull(BUSYBOX);
}

/// One or two at once, held for a moment, then undone. Returns those that found something to hit.
pub fn strike(node: &mut Node, random: &mut Rng, doomed: &Doomed) -> Vec<Fault> {
    use Fault::*;
    let mut pick = || {
        let kinds = [
            KillDaemon,
            KillDaemon,
            KillDaemon,
            KillSupervisor,
            FreezeSupervisor,
            FailCni,
            DelayCni,
            RestartBus,
            ReloadSystemd,
            FillDisk,
        ];
        random.choice(kinds).unwrap()
    };
    let mut faults = vec![pick(), pick()];
    faults.truncate(random.usize(1..=2));
    faults.dedup();
    let pods: Vec<_> = std::fs::read_dir("/var/lib/nacelle/pods")
        .unwrap()
        .flatten()
        .collect();
    let victim = pods
        .get(random.usize(..1000) % pods.len().max(1))
        .map(|dir| dir.file_name().into_string().unwrap());
    let victim = victim.unwrap_or_default();
    let signal = |name: &str| {
        try_sh(&format!(
            "systemctl kill --kill-who main --signal {name} nacelle-{victim}"
        ))
    };

    faults.retain(|fault| {
        let outcome = match fault {
            KillDaemon => Ok(String::new()).inspect(|_| node.kill_daemon()),
            KillSupervisor => {
                doomed.lock().unwrap().insert(victim.clone());
                signal("KILL")
            }
            FreezeSupervisor => signal("STOP"),
            FailCni => try_sh("touch /run/fail-cni"),
            DelayCni => try_sh("touch /run/delay-cni"),
            RestartBus => try_sh("systemctl restart dbus"),
            ReloadSystemd => try_sh("systemctl daemon-reload"),
            FillDisk => Ok(String::new()).inspect(|_| crate::node::fill_disk("/var/lib")),
        };
        outcome.is_ok()
    });
    sleep(Duration::from_millis(random.u64(10..150)));
    for fault in &faults {
        match fault {
            KillDaemon => node.start_daemon(&FLAGS),
            FreezeSupervisor => drop(signal("CONT")),
            FailCni | DelayCni | FillDisk => {
                drop(sh("rm -f /run/{fail,delay}-cni /var/lib/filler*"))
            }
            KillSupervisor | RestartBus | ReloadSystemd => {}
        }
    }
    sleep(Duration::from_millis(random.u64(20..250)));
    faults
}
