//! Statistics, as CRI describes them.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use linux::cgroup::usage::{Pressure, Stall};

use super::{api, containers, sandboxes};
use crate::pod::{self, App, AppUsage, Counters, Interface, Pod};
use crate::services::Services;
use crate::support::tree::Usage;
use crate::support::{blocking, disk};

/// Reads the statistics of the running apps that match the filter.
pub async fn list(
    services: &Services,
    filter: Option<api::ContainerStatsFilter>,
) -> Result<Vec<api::ContainerStats>> {
    let filter = filter.unwrap_or_default();
    let mut apps = containers::select(
        &services.index,
        &filter.id,
        &filter.pod_sandbox_id,
        &filter.label_selector,
    );
    apps.retain(|app| app.is_running());
    of_apps(services, apps).await
}

/// Reads the statistics of these apps, on a blocking thread.
pub async fn of_apps(services: &Services, apps: Vec<Arc<App>>) -> Result<Vec<api::ContainerStats>> {
    let store = services.images.layer_dir().to_owned();
    blocking(move || Ok(of_each(&apps, &store))).await
}

/// Reads the statistics of the ready pods that match the filter.
pub async fn list_pods(
    services: &Services,
    filter: Option<api::PodSandboxStatsFilter>,
) -> Result<Vec<api::PodSandboxStats>> {
    let filter = filter.unwrap_or_default();
    let mut selected = sandboxes::select(&services.index, &filter.id, &filter.label_selector);
    selected.retain(|pod| pod.is_ready());
    of_pods(services, selected).await
}

/// Reads the statistics of these pods, on a blocking thread.
pub async fn of_pods(
    services: &Services,
    selected: Vec<Arc<Pod>>,
) -> Result<Vec<api::PodSandboxStats>> {
    let store = services.images.layer_dir().to_owned();
    blocking(move || Ok(selected.iter().map(|pod| of_pod(pod, &store)).collect())).await
}

fn of_pod(pod: &Pod, store: &Path) -> api::PodSandboxStats {
    let usage = pod.usage();
    let counters = &usage.counters;
    let timestamp = counters.at;

    let mut apps = pod.running_apps();
    apps.retain(|app| !app.config.by_cli);

    let linux = api::LinuxPodSandboxStats {
        cpu: cpu(counters),
        memory: memory(counters),
        io: io(counters),
        network: network(&usage.interfaces, timestamp),
        process: Some(api::ProcessUsage {
            timestamp,
            process_count: usage.processes.and_then(value),
        }),
        containers: of_each(&apps, store),
    };
    let attributes = api::PodSandboxAttributes {
        id: pod.id.clone(),
        metadata: Some(sandboxes::metadata(pod)),
        labels: pod.config.labels.clone(),
        annotations: pod.config.annotations.clone(),
    };
    api::PodSandboxStats {
        attributes: Some(attributes),
        linux: Some(linux),
        windows: None,
    }
}

/// Returns nothing for a pod without interfaces, because kubelet crashes if it gets a network's
/// usage that has no default interface.
fn network(interfaces: &[Interface], timestamp: i64) -> Option<api::NetworkUsage> {
    let eth0 = interfaces.iter().find(|link| link.name == "eth0");
    let default = eth0.or(interfaces.first())?;
    Some(api::NetworkUsage {
        timestamp,
        default_interface: Some(interface(default)),
        interfaces: interfaces.iter().map(interface).collect(),
    })
}

fn interface(interface: &Interface) -> api::NetworkInterfaceUsage {
    api::NetworkInterfaceUsage {
        name: interface.name.clone(),
        rx_bytes: value(interface.received.bytes),
        rx_errors: value(interface.received.errors),
        tx_bytes: value(interface.sent.bytes),
        tx_errors: value(interface.sent.errors),
    }
}

fn of_each(apps: &[Arc<App>], store: &Path) -> Vec<api::ContainerStats> {
    apps.iter()
        .zip(pod::usage_of(apps))
        .map(|(app, usage)| of_app(app, &usage, store))
        .collect()
}

fn of_app(app: &App, usage: &AppUsage, store: &Path) -> api::ContainerStats {
    let config = &app.config;
    let counters = &usage.counters;
    api::ContainerStats {
        attributes: Some(api::ContainerAttributes {
            id: app.id.clone(),
            metadata: Some(containers::metadata(app)),
            labels: config.labels.clone(),
            annotations: config.annotations.clone(),
        }),
        cpu: cpu(counters),
        memory: memory(counters),
        io: io(counters),
        writable_layer: Some(filesystem(store, usage.writable_layer, usage.measured_at)),
        swap: swap(counters),
    }
}

fn swap(counters: &Counters) -> Option<api::SwapUsage> {
    let swap = counters.memory.as_ref()?.swap.as_ref()?;
    let available = swap.limit.map(|limit| limit.saturating_sub(swap.usage));
    Some(api::SwapUsage {
        timestamp: counters.at,
        swap_usage_bytes: value(swap.usage),
        swap_available_bytes: available.and_then(value),
    })
}

fn cpu(counters: &Counters) -> Option<api::CpuUsage> {
    counters.cpu.as_ref().map(|cpu| api::CpuUsage {
        timestamp: counters.at,
        usage_core_nano_seconds: value(cpu.total),
        usage_nano_cores: counters.cpu_rate.and_then(value),
        psi: cpu.pressure.as_ref().map(pressure),
    })
}

fn io(counters: &Counters) -> Option<api::IoUsage> {
    counters.io_pressure.as_ref().map(|stalls| api::IoUsage {
        timestamp: counters.at,
        psi: Some(pressure(stalls)),
    })
}

fn memory(counters: &Counters) -> Option<api::MemoryUsage> {
    counters.memory.as_ref().map(|memory| api::MemoryUsage {
        timestamp: counters.at,
        working_set_bytes: value(memory.working_set),
        available_bytes: memory
            .limit
            .and_then(|limit| value(limit.saturating_sub(memory.working_set))),
        usage_bytes: value(memory.usage),
        rss_bytes: value(memory.rss),
        page_faults: value(memory.page_faults),
        major_page_faults: value(memory.major_page_faults),
        psi: memory.pressure.as_ref().map(pressure),
    })
}

fn pressure(pressure: &Pressure) -> api::PsiStats {
    api::PsiStats {
        full: Some(stall(&pressure.full)),
        some: Some(stall(&pressure.some)),
    }
}

fn stall(stall: &Stall) -> api::PsiData {
    let [avg10, avg60, avg300] = stall.averages;
    api::PsiData {
        total: stall.total,
        avg10,
        avg60,
        avg300,
    }
}

/// Converts disk usage to CRI's form. `dir` identifies the filesystem.
pub fn filesystem(dir: &Path, usage: Usage, timestamp: i64) -> api::FilesystemUsage {
    let fs_id = Some(api::FilesystemIdentifier {
        mountpoint: disk::to_text(dir),
    });
    api::FilesystemUsage {
        timestamp,
        fs_id,
        used_bytes: value(usage.bytes),
        inodes_used: value(usage.inodes),
    }
}

fn value(value: u64) -> Option<api::UInt64Value> {
    Some(api::UInt64Value { value })
}
