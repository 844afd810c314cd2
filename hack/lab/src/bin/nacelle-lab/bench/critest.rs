//! Runs critest's own benchmark, which gives figures that do not depend on our way of measuring.

use lab::registry::Registry;
use lab::runtime::SOCKET;
use lab::{sh, standins};
use serde_json::Value;

use super::Rows;
use super::large_image::small_image;

/// Runs critest against the node's runtime, and returns a row for each operation that it times.
pub fn measure(registry: &Registry) -> Rows {
    standins::push_basic(registry);
    // Each image has a layer of its own. Otherwise a pull would have nothing to unpack whenever
    // critest, which shuffles its tests, has run a container first.
    for tag in ["1.35.0-glibc", "1-uclibc", "1", "1-glibc", "1-musl"] {
        registry.push(&format!("docker/library/busybox:{tag}"), &small_image(tag));
    }
    lab::shell::write(
        "/var/critest/settings.yaml",
        "containersNumber: 50\npodsNumber: 50\nimagesNumber: 20\n",
    );
    sh(&format!(
        "cd /var/critest; critest --runtime-endpoint unix://{SOCKET} -benchmark \
         -benchmarking-params-file settings.yaml -benchmarking-output-dir ."
    ));

    let mut rows = Rows::new();
    for subject in ["pod", "container", "image_lifecycle", "image_listing"] {
        rows.extend(read_results(subject));
    }
    rows
}

/// Reads one of critest's result files, and returns a row for each operation in it.
fn read_results(subject: &str) -> Rows {
    let text = sh(&format!("cat /var/critest/{subject}_benchmark_data.json"));
    let results: Value = text.parse().unwrap();
    let operations = results["operationsNames"].as_array().unwrap();
    let mut rows = Rows::new();
    for (index, name) in operations.iter().enumerate() {
        let mut samples = Vec::new();
        for point in results["datapoints"].as_array().unwrap() {
            let nanos = point["operationsDurationsNs"][index].as_f64().unwrap();
            samples.push(nanos / 1e6);
        }
        rows.push((format!("{} (ms)", name.as_str().unwrap()), samples));
    }
    rows
}
