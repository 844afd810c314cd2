//! Measures whether memory grows with use, or with the size of a layer.

use std::time::Duration;

use lab::client::Pod;
use lab::image::{Compression, Image};
use lab::load::pulls::start_pull;
use lab::registry::Registry;
use lab::{Cri, request, sh};

use super::large_image::{small_image, with_six_layers};
use super::memory::{daemon_pid, proc_value, pss_with_children_kib};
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

    little.push(peak_in_pull(cri, registry, 30));
    much.push(peak_in_pull(cri, registry, 3072));
    registry.move_far_away();
    little.push(peak_in_large_pulls(cri, registry, 1));
    much.push(peak_in_large_pulls(cri, registry, 20));
    vec![
        ("10,000 execs, 1,000 restarts, 3 GiB, 20 pulls".into(), much),
        ("100 of each, 30 MiB, 1 pull".into(), little),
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

fn peak_in_pull(cri: &Cri, registry: &Registry, mib: u32) -> Row {
    registry.push("lab/huge:latest", &image_of_size(mib));
    let peak = peak_pss_in_pulls(cri, &["lab/huge".into()]);
    row("peak PSS in the pull of one layer (KiB)", [peak])
}

/// The images have different bases, so they share no layer. They come from two registries, since
/// one serves only so many pulls at a time.
fn peak_in_large_pulls(cri: &Cri, registry: &Registry, count: usize) -> Row {
    let mut names = Vec::new();
    for number in 0..count {
        let name = format!("lab/large:{number}");
        registry.push(&name, &with_six_layers(small_image(&name)));
        names.push(format!("registry{}.example/{name}", number % 2));
    }
    let peak = peak_pss_in_pulls(cri, &names);
    row("peak PSS in pulls of 333 MiB from afar (KiB)", [peak])
}

/// Has a fresh daemon pull these images at once. Returns the most memory that it and its unpackers
/// have had together.
fn peak_pss_in_pulls(cri: &Cri, names: &[String]) -> f64 {
    sh("systemctl restart runtime");
    cri.wait_until_serving();
    let daemon = daemon_pid();

    let pulls: Vec<_> = names.iter().map(|name| start_pull(cri, name)).collect();
    let mut peak = 0.0;
    while pulls.iter().any(|pull| !pull.is_finished()) {
        peak = pss_with_children_kib(&daemon).max(peak);
        std::thread::sleep(Duration::from_millis(20));
    }
    for pull in pulls {
        cri.remove_image(&pull.join().unwrap().unwrap());
    }
    peak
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
