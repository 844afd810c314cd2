//! Metrics, which kubelet serves unchanged in place of cAdvisor's.

use std::time::Duration;

use anyhow::Result;

use super::api;
use crate::pod::Pod;
use crate::pod::metrics::{self, CATALOGUE, Part, Readings, SUPERVISORS_IMAGE};
use crate::services::Services;
use crate::support::blocking;

/// The labels that kubelet has cAdvisor put on every series.
const LABELS: [&str; 6] = ["container", "id", "image", "name", "namespace", "pod"];

/// Describes every series that [`list`] can return.
pub fn descriptors() -> Vec<api::MetricDescriptor> {
    CATALOGUE.iter().map(descriptor).collect()
}

fn descriptor(series: &metrics::Series) -> api::MetricDescriptor {
    let keys = LABELS.iter().chain(series.labels());
    api::MetricDescriptor {
        name: format!("container_{}", series.name),
        help: series.help.into(),
        label_keys: keys.map(|key| (*key).to_owned()).collect(),
    }
}

/// Reads the metrics of every ready pod, except those that the command line made.
pub async fn list(services: &Services) -> Result<Vec<api::PodSandboxMetrics>> {
    let all = services.index.pods();
    let store = services.images.layer_dir().to_owned();
    blocking(move || {
        Ok(all
            .iter()
            .filter(|pod| pod.is_ready() && !pod.config.by_cli)
            .map(|pod| of_pod(pod, metrics::read(pod, &store)))
            .collect())
    })
    .await
}

fn of_pod(pod: &Pod, all_readings: Vec<Readings>) -> api::PodSandboxMetrics {
    let mut pod_metrics = api::PodSandboxMetrics {
        pod_sandbox_id: pod.id.clone(),
        ..Default::default()
    };
    for readings in all_readings {
        let common_labels = common_labels(pod, &readings);
        let mut metrics = Vec::new();
        for (series, (own_labels, value)) in readings.samples {
            let labels = common_labels.iter().cloned().chain(own_labels).collect();
            metrics.push(metric(series, labels, value));
        }

        match &readings.part {
            Part::App(app) => pod_metrics.container_metrics.push(api::ContainerMetrics {
                container_id: app.id.clone(),
                metrics,
            }),
            Part::Whole | Part::Supervisor => pod_metrics.metrics.extend(metrics),
        }
    }
    pod_metrics
}

/// Returns the values of [`LABELS`] for one part of a pod.
fn common_labels(pod: &Pod, readings: &Readings) -> [String; 6] {
    let (container, image, name) = match &readings.part {
        Part::Whole => ("", String::new(), ""),
        Part::Supervisor => ("", SUPERVISORS_IMAGE.into(), pod.id.as_str()),
        Part::App(app) => (
            app.config.name.name.as_str(),
            app.image_name(),
            app.id.as_str(),
        ),
    };
    [
        container.into(),
        readings.cgroup.clone(),
        image,
        name.into(),
        pod.config.name.namespace.clone(),
        pod.config.name.name.clone(),
    ]
}

fn metric(series: &metrics::Series, label_values: Vec<String>, value: u64) -> api::Metric {
    let kind = if series.is_counter() {
        api::MetricType::Counter
    } else {
        api::MetricType::Gauge
    };
    let mut whole = value;
    let mut double_value = None;
    if series.is_duration() {
        let duration = Duration::from_nanos(value);
        whole = duration.as_secs();
        double_value = Some(api::DoubleValue {
            value: duration.as_secs_f64(),
        });
    }
    api::Metric {
        name: format!("container_{}", series.name),
        // Zero means that the value was read just now.
        timestamp: 0,
        metric_type: kind.into(),
        label_values,
        value: Some(api::UInt64Value { value: whole }),
        double_value,
    }
}
