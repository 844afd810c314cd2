//! critest's own benchmark: a measure that we did not write.

use lab::registry::Registry;
use lab::runtime::SOCKET;
use lab::{sh, standins};
use serde_json::{Value, json};

use super::Rows;

pub fn measure(registry: &Registry) -> Rows {
    let base = standins::push_basic(registry);
    for tag in ["1.35.0-glibc", "1-uclibc", "1", "1-glibc", "1-musl"] {
        registry.push(
            &format!("docker/library/busybox:{tag}"),
            &base.clone().with("Labels", json!({"version": tag})),
        );
    }
    lab::shell::write(
        "/var/critest/settings.yaml",
        "containersNumber: 50\npodsNumber: 50\nimagesNumber: 20\n",
    );
    sh(&format!(
        "cd /var/critest; critest --runtime-endpoint unix://{SOCKET} -benchmark -benchmarking-params-file settings.yaml \
         -benchmarking-output-dir ."
    ));
    let rows_of = |subject: &str| {
        let results: Value = sh(&format!("cat /var/critest/{subject}_benchmark_data.json"))
            .parse()
            .unwrap();
        let row = |(place, name): (usize, &Value)| {
            let points = results["datapoints"].as_array().unwrap().iter();
            let samples =
                points.map(|point| point["operationsDurationsNs"][place].as_f64().unwrap() / 1e6);
            (
                format!("{} (ms)", name.as_str().unwrap()),
                samples.collect(),
            )
        };
        results["operationsNames"]
            .as_array()
            .unwrap()
            .iter()
            .enumerate()
            .map(row)
            .collect::<Rows>()
    };
    ["pod", "container", "image_lifecycle", "image_listing"]
        .map(rows_of)
        .concat()
}
