//! Statistics, as CRI describes them.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use stage1::cgroup::usage::{Cpu, Memory, Pressure, Stall};

use super::{api, containers};
use crate::pod::{self, App, AppUsage, Pods};
use crate::support::tree::Usage;
use crate::support::{blocking, disk};

/// Of the running apps that the filter selects.
pub async fn list(pods: &Pods, filter: Option<api::ContainerStatsFilter>) -> Result<Vec<api::ContainerStats>> {
    let filter = filter.unwrap_or_default();
    let mut apps = containers::select(pods, &filter.id, &filter.pod_sandbox_id, &filter.label_selector)?;
    apps.retain(|app| app.is_running());
    of_apps(pods, apps).await
}

pub async fn of_apps(pods: &Pods, apps: Vec<Arc<App>>) -> Result<Vec<api::ContainerStats>> {
    let store = pods.images.layer_dir().to_owned();
    blocking(move || {
        Ok(apps.iter().zip(pod::usage_of(&apps)).map(|(app, usage)| of_app(app, &usage, &store)).collect())
    })
    .await
}

fn of_app(app: &App, usage: &AppUsage, store: &Path) -> api::ContainerStats {
    let (config, timestamp) = (&app.record.config, usage.at);
    let swap = usage.memory.as_ref().and_then(|memory| memory.swap.as_ref()).map(|swap| api::SwapUsage {
        timestamp,
        swap_usage_bytes: value(swap.usage),
        swap_available_bytes: swap.limit.and_then(|limit| value(limit.saturating_sub(swap.usage))),
    });
    api::ContainerStats {
        attributes: Some(api::ContainerAttributes {
            id: app.id.clone(),
            metadata: Some(containers::metadata(app)),
            labels: config.labels.clone(),
            annotations: config.annotations.clone(),
        }),
        cpu: usage.cpu.as_ref().map(|usage| cpu(usage, timestamp)),
        memory: usage.memory.as_ref().map(|usage| memory(usage, timestamp)),
        io: usage.io_pressure.as_ref().map(|stalls| api::IoUsage { timestamp, psi: Some(pressure(stalls)) }),
        writable_layer: Some(filesystem(store, usage.writable_layer, usage.measured_at)),
        swap,
    }
}

/// kubelet derives the rate from two readings.
fn cpu(cpu: &Cpu, timestamp: i64) -> api::CpuUsage {
    api::CpuUsage {
        timestamp,
        usage_core_nano_seconds: value(cpu.total),
        usage_nano_cores: None,
        psi: cpu.pressure.as_ref().map(pressure),
    }
}

fn memory(memory: &Memory, timestamp: i64) -> api::MemoryUsage {
    api::MemoryUsage {
        timestamp,
        working_set_bytes: value(memory.working_set),
        available_bytes: memory.limit.and_then(|limit| value(limit.saturating_sub(memory.working_set))),
        usage_bytes: value(memory.usage),
        rss_bytes: value(memory.rss),
        page_faults: value(memory.page_faults),
        major_page_faults: value(memory.major_page_faults),
        psi: memory.pressure.as_ref().map(pressure),
    }
}

fn pressure(pressure: &Pressure) -> api::PsiStats {
    let data = |&Stall { total, averages: [avg10, avg60, avg300] }| Some(api::PsiData { total, avg10, avg60, avg300 });
    api::PsiStats { full: data(&pressure.full), some: data(&pressure.some) }
}

pub fn filesystem(dir: &Path, usage: Usage, timestamp: i64) -> api::FilesystemUsage {
    let fs_id = Some(api::FilesystemIdentifier { mountpoint: disk::to_text(dir) });
    api::FilesystemUsage { timestamp, fs_id, used_bytes: value(usage.bytes), inodes_used: value(usage.inodes) }
}

fn value(value: u64) -> Option<api::UInt64Value> {
    Some(api::UInt64Value { value })
}
