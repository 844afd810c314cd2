//! Measures the same calls on a quiet node, beside a pod that floods its log, and beside large
//! pulls. There are enough samples for a 99th percentile.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use lab::api::ReopenContainerLogRequest;
use lab::image::Image;
use lab::registry::Registry;
use lab::{Cri, call, request};

use super::comparison::{time_adding_app, time_exec};
use super::large_image::with_six_layers;
use super::work::{app, idle, pod_start, remove_image, row, start_pod};
use super::{Column, Rows};

const SAMPLES: usize = 100;
/// How often the flooded log is replaced, so that it does not fill the disk.
const ROTATION: Duration = Duration::from_secs(1);

/// Returns a column for each of the three conditions.
pub fn measure(cri: &Cri, registry: &Registry) -> Vec<Column> {
    registry.push("lab/large:latest", &with_six_layers(Image::busybox()));
    let quiet = time_calls(cri);
    let beside_flood = beside_flood(cri);
    let beside_pulls = beside(cri, || {
        remove_image(cri, &cri.pull("lab/large"));
    });
    vec![
        ("quiet".into(), quiet),
        ("beside a flood".into(), beside_flood),
        ("beside pulls".into(), beside_pulls),
    ]
}

fn beside_flood(cri: &Cri) -> Rows {
    let pod = start_pod(cri, request::pod("flood"));
    let id = cri.add(&pod, app("flood", &["yes", &"0".repeat(99)]));
    let log = cri.status(&id).log_path;
    let rows = beside(cri, || {
        std::thread::sleep(ROTATION);
        std::fs::remove_file(&log).unwrap();
        let request = ReopenContainerLogRequest {
            container_id: id.clone(),
        };
        call!(cri.runtime.reopen_container_log(request)).unwrap();
    });
    cri.remove_pod(&pod.id);
    std::fs::remove_file(log).unwrap();
    rows
}

/// Times the calls while another thread repeats `load`.
fn beside(cri: &Cri, load: impl Fn() + Sync) -> Rows {
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                load();
            }
        });
        let rows = scope.spawn(|| time_calls(cri)).join();
        is_done.store(true, Ordering::Relaxed);
        rows.unwrap()
    })
}

/// The calls take turns, so that each meets every phase of the load.
fn time_calls(cri: &Cri) -> Rows {
    let pod = start_pod(cri, request::pod("running"));
    let probed = cri.add(&pod, idle("probed"));
    let (mut starts, mut additions, mut execs) = (Vec::new(), Vec::new(), Vec::new());
    for index in 0..SAMPLES {
        starts.push(pod_start(cri, index, |config| start_pod(cri, config)));
        additions.push(time_adding_app(cri, &pod, index));
        execs.push(time_exec(cri, &probed));
    }
    cri.remove_pod(&pod.id);
    vec![
        row("pod with one app, CNI (ms)", starts),
        row("app added and started in a running pod (ms)", additions),
        row("ExecSync of true (ms)", execs),
    ]
}
