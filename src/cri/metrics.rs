//! Metrics, which kubelet serves as they are in place of cAdvisor's.

use anyhow::Result;

use super::api;
use crate::pod::metrics::{self, CATALOGUE, Part, Readings};
use crate::pod::{Pod, Pods};
use crate::support::blocking;

/// Those that kubelet has cAdvisor put on every series.
const LABELS: [&str; 6] = ["container", "id", "image", "name", "namespace", "pod"];
/// Dashboards take the series that have an image, so as not to count a pod twice.
const SUPERVISORS_IMAGE: &str = "nacelle-stage1";

pub fn descriptors() -> Vec<api::MetricDescriptor> {
    let describe = |series: &metrics::Series| api::MetricDescriptor {
        name: format!("container_{}", series.name),
        help: series.help.into(),
        label_keys: LABELS
            .iter()
            .chain(series.labels())
            .map(|key| (*key).to_owned())
            .collect(),
    };
    CATALOGUE.iter().map(describe).collect()
}

pub async fn list(pods: &Pods) -> Result<Vec<api::PodSandboxMetrics>> {
    let (all, store) = (pods.pods(), pods.images.layer_dir().to_owned());
    blocking(move || {
        Ok(all
            .iter()
            .filter(|pod| pod.is_ready() && !pod.config.by_cli)
            .map(|pod| of_pod(pod, metrics::read(pod, &store)))
            .collect())
    })
    .await
}

fn of_pod(pod: &Pod, readings: Vec<Readings>) -> api::PodSandboxMetrics {
    let mut of_pod = api::PodSandboxMetrics {
        pod_sandbox_id: pod.id.clone(),
        ..Default::default()
    };
    for Readings {
        part,
        cgroup,
        samples,
    } in readings
    {
        let (container, image, name) = match &part {
            Part::Whole => ("", String::new(), ""),
            Part::Supervisor => ("", SUPERVISORS_IMAGE.into(), pod.id.as_str()),
            Part::App(app) => (
                app.record.config.name.name.as_str(),
                app.image_name(),
                app.id.as_str(),
            ),
        };
        let whose = [
            container,
            &cgroup,
            &image,
            name,
            &pod.config.name.namespace,
            &pod.config.name.name,
        ];
        let metrics = samples
            .into_iter()
            .map(|(series, (labels, value))| api::Metric {
                name: format!("container_{}", series.name),
                // It was read just now.
                timestamp: 0,
                metric_type: if series.is_counter() {
                    api::MetricType::Counter
                } else {
                    api::MetricType::Gauge
                }
                .into(),
                label_values: whose.into_iter().map(String::from).chain(labels).collect(),
                value: Some(api::UInt64Value { value }),
            });
        match &part {
            Part::App(app) => of_pod.container_metrics.push(api::ContainerMetrics {
                container_id: app.id.clone(),
                metrics: metrics.collect(),
            }),
            _ => of_pod.metrics.extend(metrics),
        }
    }
    of_pod
}
