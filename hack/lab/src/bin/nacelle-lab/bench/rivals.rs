//! One round against one runtime. Every runtime gets the same requests from this one client.

use std::process::Command;
use std::time::Duration;

use lab::api::{ContainerState, ListContainerStatsRequest};
use lab::registry::Registry;
use lab::request::{self, volume};
use lab::{Cri, call, sh};

use super::large_image::large_image;
use super::memory::{daemon_pid, figure, settled_pss_kib};
use super::work::*;
use super::{Rows, plugins};

const MANY: usize = 110;

pub fn measure(cri: &Cri, registry: &Registry) -> Rows {
    // First, while the runtime has had no work that would have grown it already.
    let (many, footprint) = many_pods(cri);
    let mut rows = vec![
        row(
            "pod with one app, host network (ms)",
            pod_starts(cri, |config| start_pod(cri, config.on_host_network())),
        ),
        row(
            "pod with one app, CNI (ms)",
            pod_starts(cri, |config| start_pod(cri, config)),
        ),
        row("- the plugins alone (ms)", plugins::one_at_a_time()),
    ];
    rows.extend(in_one_pod(cri));
    rows.push(row(
        "pull of 333 MiB, until durable (ms)",
        pulls(cri, registry),
    ));
    rows.extend(many);
    rows.extend(footprint);
    rows
}

fn in_one_pod(cri: &Cri) -> Rows {
    let pod = start_pod(cri, request::pod("running"));
    let first = cri.apps().remove(0).id;
    let add_app = |index| {
        let (time, id) = timed(|| cri.add(&pod, idle(&format!("app-{index}"))));
        cri.stop(&id, 0);
        cri.remove(&id);
        time
    };
    let exec =
        |_| timed(|| assert_eq!(cri.try_exec(&first, &["true"], 10).unwrap().exit_code, 0)).0;
    lab::shell::write("/var/lines", format!("{:099}\n", 0).repeat(1_000_000));
    let log = |index| {
        sh("sync --file-system /var");
        let flood = app(&format!("flood-{index}"), &["cat", "/lines"])
            .mounting(volume("/var/lines", "/lines"));
        let id = cri.try_create(&pod, flood).unwrap();
        let (time, ()) = timed(|| {
            cri.try_start(&id).unwrap();
            while cri.status(&id).finished_at == 0 {
                std::thread::sleep(Duration::from_millis(5));
            }
        });
        let path = cri.status(&id).log_path;
        lab::eventually("every line is there", || {
            sh(&format!("wc -l <{path}")) == "1000000"
        });
        cri.remove(&id);
        std::fs::remove_file(path).unwrap();
        time
    };
    let rows = vec![
        row(
            "app added and started in a running pod (ms)",
            repeat(add_app),
        ),
        row("ExecSync of true (ms)", repeat(exec)),
        row("a million log lines, to EXITED (ms)", [0, 1, 2].map(log)),
    ];
    cri.remove_pod(&pod.id);
    rows
}

fn pulls(cri: &Cri, registry: &Registry) -> [f64; 2] {
    registry.push("lab/large:latest", &large_image());
    [(); 2].map(|()| {
        sh("sync --file-system /var");
        let (time, id) = timed(|| {
            let id = cri.pull("lab/large");
            sh("sync --file-system /var");
            id
        });
        cri.remove_image(&id);
        // containerd deletes in the background.
        lab::eventually("it is gone", || {
            lab::shell::try_sh("du -sm /var/lib | cut -f 1")
                .is_ok_and(|mib| mib.parse::<u32>().unwrap() < 50)
        });
        time
    })
}

/// Times, and then what the pods cost while idle.
fn many_pods(cri: &Cri) -> (Rows, Rows) {
    let mounts = || {
        std::fs::read_to_string("/proc/1/mountinfo")
            .unwrap()
            .lines()
            .count() as f64
    };
    let (pss_before, mounts_before) = (settled_pss_kib(), mounts());
    let idle_daemon = figure(daemon_pid(), "status", "VmRSS:").unwrap() / 1024.0;
    let (start, pods) = timed(|| {
        in_parallel(MANY, |index| {
            start_pod(cri, request::pod(&format!("many-{index}")))
        })
    });
    let mut footprint = vec![
        row(
            "PSS per idle pod (KiB)",
            [(settled_pss_kib() - pss_before) / MANY as f64],
        ),
        row(
            "- new entries in the host's mount table, for 110 pods",
            [mounts() - mounts_before],
        ),
        row("- the daemon with no pods, RSS (MiB)", [idle_daemon]),
        row(
            "- the daemon with 110 pods, RSS (MiB)",
            [figure(daemon_pid(), "status", "VmRSS:").unwrap() / 1024.0],
        ),
    ];
    let switches = || -> f64 {
        let of_all = "for pid in $(pgrep 'nacelle-stage1|containerd-shim'); do cat /proc/$pid/task/*/status; done";
        sh(&format!(
            "{of_all} | awk '/ctxt_switches/ {{ sum += $2 }} END {{ print sum }}'"
        ))
        .parse()
        .unwrap()
    };
    let before = switches();
    std::thread::sleep(Duration::from_secs(3));
    footprint.push(row(
        "- wake-ups of 110 idle supervisors or shims in 3 s",
        [switches() - before],
    ));

    let list_stats = || {
        call!(
            cri.runtime
                .list_container_stats(ListContainerStatsRequest::default())
        )
        .unwrap()
        .stats
    };
    let whole_stats = || {
        list_stats()
            .iter()
            .filter(|stats| stats.cpu.is_some() && stats.memory.is_some())
            .count()
    };
    let stats = [(); 10].map(|()| timed(|| assert_eq!(whole_stats(), MANY)).0);
    let restarts = [(); 3].map(|()| {
        sh("systemctl stop runtime; systemctl reset-failed");
        timed(|| {
            Command::new("systemctl")
                .args(["start", "--no-block", "runtime"])
                .status()
                .unwrap();
            while cri.try_apps().is_err() {
                std::thread::sleep(Duration::from_millis(2));
            }
            assert_eq!(
                cri.apps()
                    .iter()
                    .filter(|app| app.state() == ContainerState::ContainerRunning)
                    .count(),
                MANY
            );
        })
        .0
    });
    let (removal, _) = timed(|| in_parallel(MANY, |index| cri.remove_pod(&pods[index].id)));
    let (adds, dels) = plugins::in_bulk(MANY);
    let times = vec![
        row("110 pods started, 16 at a time (ms)", [start]),
        row("- the plugins' 110 ADDs alone (ms)", [adds]),
        row("110 pods removed (ms)", [removal]),
        row("- the plugins' 110 DELs alone (ms)", [dels]),
        row("ListContainerStats with 110 pods (ms)", stats),
        row("daemon restart with 110 pods (ms)", restarts),
    ];
    (times, footprint)
}
