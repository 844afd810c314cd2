//! Measures whether memory grows with use, or with the size of a layer.

use std::time::Duration;

use lab::client::Pod;
use lab::image::{Compression, Image};
use lab::registry::Registry;
use lab::{Cri, request, sh};

use super::memory::{daemon_pid, proc_value};
use super::work::{app, row, start_pod};
use super::{Column, Row, Rows};

/// Returns a column for much work, and one for little work to compare it with.
pub fn measure(cri: &Cri, registry: &Registry) -> Vec<Column> {
    let pod = start_pod(cri, request::pod("busy"));
    let first_app = cri.apps().remove(0).id;
    let supervisor_pid = cri.supervisor_pid(&pod);

    run_execs(cri, &first_app, 100);
    run_short_apps(cri, &pod, 100);
    let mut little = settled_sizes(supervisor_pid);

    run_execs(cri, &first_app, 9900);
    run_short_apps(cri, &pod, 900);
    let mut much = settled_sizes(supervisor_pid);

    little.push(peak_rss_in_pull(cri, registry, 30));
    much.push(peak_rss_in_pull(cri, registry, 3072));
    vec![
        ("10,000 execs, 1,000 restarts, 3 GiB".into(), much),
        ("100 of each, 30 MiB".into(), little),
    ]
}

fn run_execs(cri: &Cri, id: &str, count: usize) {
    for _ in 0..count {
        assert_eq!(cri.try_exec(id, &["true"], 10).unwrap().exit_code, 0);
    }
}

/// Runs and removes one app after another, as kubelet does when it restarts an app.
fn run_short_apps(cri: &Cri, pod: &Pod, count: usize) {
    for _ in 0..count {
        assert_eq!(cri.output_of(pod, app("short", &["echo", "done"])), "done");
    }
}

/// Waits for the node to become idle, and reads the memory of the supervisor and the daemon.
fn settled_sizes(supervisor_pid: i64) -> Rows {
    std::thread::sleep(Duration::from_secs(3));
    let processes = [
        ("supervisor", supervisor_pid.to_string()),
        ("daemon", daemon_pid()),
    ];
    let mut rows = Rows::new();
    for (process, pid) in processes {
        for (kind, key) in [("RSS", "VmRSS:"), ("anonymous memory", "RssAnon:")] {
            let kib = proc_value(&pid, "status", key).unwrap();
            rows.push(row(&format!("the {process}'s {kind} (KiB)"), [kib]));
        }
    }
    rows
}

/// Has a fresh daemon pull one layer of this size, and reads the daemon's peak RSS.
fn peak_rss_in_pull(cri: &Cri, registry: &Registry, mib: u32) -> Row {
    let image = image_of_size(mib);
    registry.push("lab/huge:latest", &image);
    sh("systemctl restart runtime");
    cri.wait_until_serving();
    cri.remove_image(&cri.pull("lab/huge"));
    let peak = proc_value(daemon_pid(), "status", "VmHWM:").unwrap();
    row("the daemon's peak RSS in a pull (KiB)", [peak])
}

/// Returns an image of one layer, made of files of 1 MiB. An eighth of each file is random, so that
/// the compressed layer is large too.
fn image_of_size(mib: u32) -> Image {
    let hash = sh(&format!(
        "mkdir /var/files; cd /var/files
         head -c $(({mib} * 128))K /dev/urandom | split --bytes 128K -a 4
         truncate --size 1M *
         tar -cf /var/layer.tar *
         rm -r /var/files; cd /
         openssl sha256 -r /var/layer.tar | cut -c 1-64
         gzip --fast --force /var/layer.tar"
    ));
    let blob = std::fs::read("/var/layer.tar.gz").unwrap();
    Image::empty().blob(format!("sha256:{hash}"), Compression::Gzip, blob)
}
