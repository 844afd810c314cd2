//! Measures the time from no image to a running app, against one runtime.

use lab::registry::Registry;
use lab::runtime::Runtime;
use lab::{Cri, request, sh};

use super::Rows;
use super::large_image::{small_image, with_one_layer, with_six_layers};
use super::work::{idle, remove_image, row, timed};

/// containerd's ranged downloads, which are off by default.
const RANGED_DOWNLOADS: &str = "
[plugins.'io.containerd.transfer.v1.local']
max_concurrent_downloads = 8
concurrent_layer_fetch_buffer = 8388608";

/// How long a cold start took, and then the removal of its image.
struct Sample {
    start: f64,
    removal: f64,
}

/// Returns the rows of the table, in the order in which they are shown.
pub fn measure(cri: &Cri, registry: &Registry, runtime: Runtime) -> Rows {
    if runtime != Runtime::Nacelle {
        sh(&format!(
            "echo \"{RANGED_DOWNLOADS}\" >>/etc/containerd/config.toml; systemctl restart runtime"
        ));
        cri.wait_until_serving();
    }
    registry.push("lab/one:latest", &with_one_layer(small_image("one")));
    registry.push("lab/six:latest", &with_six_layers(small_image("six")));
    registry.push("lab/small:latest", &small_image("small"));
    let samples = |name, count, prepare| -> Vec<Sample> {
        (0..count).map(|_| cold_start(cri, name, prepare)).collect()
    };

    let small = samples("lab/small", 15, "");
    let make_dirty_pages = "head -c 1G /dev/zero >/var/dirty";
    let beside_writer = samples("lab/small", 3, make_dirty_pages);
    let near = samples("lab/one", 2, "");

    registry.move_far_away();
    registry.take_requests();
    let far_one = samples("lab/one", 2, "");
    let far_six = samples("lab/six", 2, "");
    let requests = registry.take_requests();
    let ranges = requests
        .iter()
        .filter(|request| request.headers.contains_key("range"));
    assert!(ranges.count() > 20, "it does not download in parts");

    let starts = |samples: &[Sample]| Vec::from_iter(samples.iter().map(|sample| sample.start));
    let removals = |samples: &[Sample]| Vec::from_iter(samples.iter().map(|sample| sample.removal));
    vec![
        row("333 MiB in one layer, far registry (ms)", starts(&far_one)),
        row("333 MiB in six layers, far registry (ms)", starts(&far_six)),
        row(
            "333 MiB in one layer, registry on loopback (ms)",
            starts(&near),
        ),
        row("a small image (ms)", starts(&small)),
        row(
            "a small image, beside 1 GiB of dirty pages (ms)",
            starts(&beside_writer),
        ),
        row("RemoveImage of the large image (ms)", removals(&near)),
        row("RemoveImage of the small image (ms)", removals(&small)),
    ]
}

/// Runs the script `prepare` on a synced disk. Then pulls an image, and starts a pod with it.
fn cold_start(cri: &Cri, name: &str, prepare: &str) -> Sample {
    sh(&format!("sync --file-system /var\n{prepare}"));
    let (start, (id, pod)) = timed(|| {
        let id = cri.pull(name);
        let config = request::pod("cold").on_host_network();
        let pod = cri.run_pod(config.with(|pod| pod.linux().cgroup_parent = "/bench.slice".into()));
        cri.add(&pod, idle("app").of_image(&id));
        (id, pod)
    });

    sh("rm -f /var/dirty");
    cri.remove_pod(&pod.id);
    sh("sync --file-system /var");
    let removal = remove_image(cri, &id);
    Sample { start, removal }
}
