//! Runs one round of the comparison with containerd, against one runtime. Every runtime gets the
//! same requests from the same client.

use std::time::Duration;

use lab::client::Pod;
use lab::image::Image;
use lab::node::is_emulated;
use lab::registry::Registry;
use lab::request::{self, volume};
use lab::shell::write;
use lab::{Cri, eventually, sh};

use super::large_image::with_six_layers;
use super::work::{app, idle, pod_starts, remove_image, repeat, row, start_pod, time_of, timed};
use super::{Rows, many_pods, plugins};

/// Returns the rows of the table, in the order in which they are shown.
pub fn measure(cri: &Cri, registry: &Registry) -> Rows {
    // The many pods come first, before other work has made the runtime's memory grow.
    let many = many_pods::measure(cri);
    let on_host_network = pod_starts(cri, |config| start_pod(cri, config.on_host_network()));
    let with_cni = pod_starts(cri, |config| start_pod(cri, config));
    let mut rows = vec![
        row("pod with one app, host network (ms)", on_host_network),
        row("pod with one app, CNI (ms)", with_cni),
        row("- the plugins alone (ms)", plugins::one_at_a_time()),
    ];
    rows.extend(in_one_pod(cri));

    if !is_emulated() {
        registry.push("lab/large:latest", &with_six_layers(Image::busybox()));
        let pulls = [time_pull(cri), time_pull(cri)];
        rows.push(row("pull of 333 MiB, until durable (ms)", pulls));
    }
    rows.extend(many.times);
    rows.extend(many.footprint);
    rows
}

/// Measures the work that is done in a running pod.
fn in_one_pod(cri: &Cri) -> Rows {
    let pod = start_pod(cri, request::pod("running"));
    let first_app = cri.apps().remove(0).id;
    write("/var/lines", format!("{:099}\n", 0).repeat(log_lines()));

    let additions = repeat(|index| time_adding_app(cri, &pod, index));
    let execs = repeat(|_| time_exec(cri, &first_app));
    let logs = [0, 1, 2].map(|index| time_logging(cri, &pod, index));
    cri.remove_pod(&pod.id);
    vec![
        row("app added and started in a running pod (ms)", additions),
        row("ExecSync of true (ms)", execs),
        row(&format!("{} log lines, to EXITED (ms)", log_lines()), logs),
    ]
}

/// Times the creation and start of an app, and then removes it.
pub fn time_adding_app(cri: &Cri, pod: &Pod, index: usize) -> f64 {
    let (time, id) = timed(|| cri.add(pod, idle(&format!("app-{index}"))));
    cri.stop(&id, 0);
    cri.remove(&id);
    time
}

/// Times a probe that does nothing.
pub fn time_exec(cri: &Cri, id: &str) -> f64 {
    time_of(|| assert_eq!(cri.try_exec(id, &["true"], 10).unwrap().exit_code, 0))
}

fn log_lines() -> usize {
    if is_emulated() { 100_000 } else { 1_000_000 }
}

/// Times an app that prints `/var/lines`, from its start until the runtime reports its exit.
fn time_logging(cri: &Cri, pod: &Pod, index: usize) -> f64 {
    sh("sync --file-system /var");
    let config =
        app(&format!("flood-{index}"), &["cat", "/lines"]).mounting(volume("/var/lines", "/lines"));
    let id = cri.try_create(pod, config).unwrap();
    let time = time_of(|| {
        cri.try_start(&id).unwrap();
        while cri.status(&id).finished_at == 0 {
            std::thread::sleep(Duration::from_millis(5));
        }
    });

    let path = cri.status(&id).log_path;
    eventually("every line is there", || {
        sh(&format!("wc -l <{path}")) == log_lines().to_string()
    });
    cri.remove(&id);
    std::fs::remove_file(path).unwrap();
    time
}

/// Times a pull of the large image until it is on disk, and then removes the image.
fn time_pull(cri: &Cri) -> f64 {
    sh("sync --file-system /var");
    let (time, id) = timed(|| {
        let id = cri.pull("lab/large");
        sh("sync --file-system /var");
        id
    });
    remove_image(cri, &id);
    time
}
