//! What apps use. Counters come straight from cgroup files, so no supervisor is asked and none can hold up the answer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use stage1::cgroup::usage::{Cpu, Memory, Pressure};
use stage1::protocol::{self, bundle};

use super::App;
use crate::support::tree::{self, Usage};

/// How old a writable layer's size may get before a reader has it measured again. Eviction asks this often.
const MEASURE_EVERY: Duration = Duration::from_secs(10);

pub struct AppUsage {
    pub at: i64,
    /// These three are absent unless the app is running.
    pub cpu: Option<Cpu>,
    pub memory: Option<Memory>,
    pub io_pressure: Option<Pressure>,
    pub writable_layer: Usage,
    pub measured_at: i64,
}

#[derive(Default)]
pub(super) struct Measurement {
    usage: Usage,
    at: i64,
    /// When the last one finished.
    taken: Option<Instant>,
    under_way: bool,
}

/// Reads files, so it blocks. Writable layers can be huge, so their sizes are the last known, renewed in the background.
pub fn usage_of(apps: &[Arc<App>]) -> Vec<AppUsage> {
    let mut stale = Vec::new();
    let usage = |app: &Arc<App>| {
        let cgroup = app.is_running().then(|| app.pod.cgroup.child(&app.id));
        let mut layer = app.writable_layer.lock();
        if !layer.under_way && layer.taken.is_none_or(|taken| taken.elapsed() >= MEASURE_EVERY) {
            layer.under_way = true;
            stale.push(app.clone());
        }
        let at = protocol::now();
        AppUsage {
            at,
            cpu: cgroup.as_ref().and_then(|cgroup| cgroup.cpu_usage().ok()),
            memory: cgroup.as_ref().and_then(|cgroup| cgroup.memory_usage().ok()),
            io_pressure: cgroup.and_then(|cgroup| cgroup.pressure("io")),
            writable_layer: layer.usage,
            measured_at: if layer.taken.is_some() { layer.at } else { at },
        }
    };
    let usages = apps.iter().map(usage).collect();
    if !stale.is_empty() {
        tokio::task::spawn_blocking(move || stale.iter().for_each(|app| measure(app)));
    }
    usages
}

fn measure(app: &App) {
    let measured = tree::measure(&app.bundle().join(bundle::UPPER));
    let mut layer = app.writable_layer.lock();
    (layer.taken, layer.under_way) = (Some(Instant::now()), false);
    match measured {
        Ok(usage) => (layer.usage, layer.at) = (usage, protocol::now()),
        // The app moved something under our feet; the last figure stands.
        Err(error) => tracing::debug!("{error:#}"),
    }
}
