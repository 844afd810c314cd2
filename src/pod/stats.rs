//! Measures what pods and apps use.
//!
//! Counters come straight from cgroup files. No supervisor is asked, so none can delay the answer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use linux::cgroup::Cgroup;
use linux::cgroup::usage::{Cpu, Memory, Pressure};
use parking_lot::Mutex;
use protocol::bundle;

use super::{App, Interface, Pod, quota};
use crate::flavour::Feature;
use crate::support::tree::{self, Usage};

/// How old a writable layer's size may get before a reader has it measured again. kubelet's
/// eviction asks this often.
const MEASURE_EVERY: Duration = Duration::from_secs(10);

/// The shortest time that a CPU rate covers, in nanoseconds, once readings are that far apart.
const RATE_WINDOW: i64 = 10_000_000_000;

/// The counters of one cgroup. They are all `None` for a cgroup that is gone.
pub struct Counters {
    /// When they were counted, in Unix nanoseconds.
    pub at: i64,
    pub cpu: Option<Cpu>,
    /// Recent CPU use, in billionths of a core. The first reading has none.
    pub cpu_rate: Option<u64>,
    pub memory: Option<Memory>,
    pub io_pressure: Option<Pressure>,
}

/// What one app uses.
pub struct AppUsage {
    pub counters: Counters,
    pub writable_layer: Usage,
    /// When the writable layer was measured, in Unix nanoseconds.
    pub measured_at: i64,
}

/// What a whole pod uses.
pub struct PodUsage {
    pub counters: Counters,
    pub interfaces: Vec<Interface>,
    pub processes: Option<u64>,
}

/// The CPU time that a cgroup had used at one moment. Both fields are in nanoseconds.
#[derive(Clone, Copy)]
struct CpuReading {
    at: i64,
    total: u64,
}

/// Turns readings of CPU time into a rate. It keeps two earlier readings, the older first.
#[derive(Default)]
pub(super) struct CpuRate(Option<[CpuReading; 2]>);

impl CpuRate {
    /// Takes a new reading, and returns the rate since the older one, in billionths of a core.
    fn update(&mut self, at: i64, total: u64) -> Option<u64> {
        let reading = CpuReading { at, total };
        let [older, newer] = self.0.get_or_insert([reading; 2]);
        if at - newer.at >= RATE_WINDOW {
            *older = *newer;
            *newer = reading;
        }

        let used = u128::from(total.checked_sub(older.total)?);
        let elapsed = u128::try_from(at - older.at).ok()?;
        (used * 1_000_000_000).checked_div(elapsed)?.try_into().ok()
    }
}

impl Counters {
    /// Reads a cgroup's counters. `as_of` is when they were counted, if that was not just now.
    fn read(cgroup: &Cgroup, as_of: Option<i64>, rate: &Mutex<CpuRate>) -> Self {
        let at = as_of.unwrap_or_else(protocol::now);
        let cpu = cgroup.cpu_usage().ok();
        let cpu_rate = cpu
            .as_ref()
            .and_then(|cpu| rate.lock().update(at, cpu.total));
        Self {
            at,
            cpu,
            cpu_rate,
            memory: cgroup.memory_usage().ok(),
            io_pressure: cgroup.pressure("io"),
        }
    }
}

impl Pod {
    /// Returns what the whole pod uses. This reads files, so it blocks.
    pub fn usage(&self) -> PodUsage {
        PodUsage {
            counters: Counters::read(&self.outer_cgroup(), None, &self.cpu_rate),
            interfaces: self.interfaces(),
            processes: self.count_processes().ok(),
        }
    }
}

/// The last known size of an app's writable layer.
#[derive(Default)]
pub(super) struct Measurement {
    usage: Usage,
    /// When `usage` was measured, in Unix nanoseconds.
    at: i64,
    /// When the last attempt to measure ended, whether or not it succeeded.
    last_attempt: Option<Instant>,
    under_way: bool,
}

impl Measurement {
    fn is_stale(&self) -> bool {
        self.last_attempt
            .is_none_or(|ended| ended.elapsed() >= MEASURE_EVERY)
    }
}

/// Returns what each of the apps uses. This reads files, so it blocks.
///
/// A writable layer can be huge, so its last known size is returned, and a stale one is measured
/// again in the background.
pub fn usage_of(apps: &[Arc<App>]) -> Vec<AppUsage> {
    let mut usages = Vec::with_capacity(apps.len());
    let mut stale = Vec::new();
    for app in apps {
        let counters = Counters::read(&app.counters(), app.counted_at(), &app.cpu_rate);
        // A quota has the figure ready.
        if app.project.is_some() {
            measure_writable_layer(app);
        }
        let mut layer = app.writable_layer.lock();
        if !layer.under_way && layer.is_stale() {
            layer.under_way = true;
            stale.push(app.clone());
        }
        usages.push(AppUsage {
            writable_layer: layer.usage,
            // Until the layer has been measured, all that we know is that it began empty.
            measured_at: layer.at.max(app.created_at),
            counters,
        });
    }

    if !stale.is_empty() {
        tokio::task::spawn_blocking(move || {
            for app in &stale {
                measure_writable_layer(app);
            }
        });
    }
    usages
}

impl App {
    /// Returns when the app's guest last reported its counters. An app on the host's kernel has no
    /// such time, because its counters are always current.
    pub(super) fn counted_at(&self) -> Option<i64> {
        if self.pod.flavour.has(Feature::HostKernel) {
            return None;
        }
        let copy = self.pod.counters_dir.join(&self.id).join("cpu.stat");
        let modified = std::fs::metadata(copy).ok()?.modified().ok()?;
        let since_epoch = modified.duration_since(std::time::UNIX_EPOCH).ok()?;
        since_epoch.as_nanos().try_into().ok()
    }
}

fn measure_writable_layer(app: &App) {
    let measured = match app.project {
        Some(project) => quota::usage(&app.bundle(), project),
        None => tree::measure(&app.bundle().join(bundle::UPPER)),
    };

    let mut layer = app.writable_layer.lock();
    layer.last_attempt = Some(Instant::now());
    layer.under_way = false;
    match measured {
        Ok(usage) => {
            layer.usage = usage;
            layer.at = protocol::now();
        }
        // The app moved something during the walk. The last figure is kept.
        Err(error) => tracing::debug!("{error:#}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_covers_the_last_ten_to_twenty_seconds() {
        let mut rate = CpuRate::default();
        let readings = [(0, 7), (5, 12), (10, 17), (15, 17), (20, 17)];
        let rates =
            readings.map(|(at, total)| rate.update(at * 1_000_000_000, total * 1_000_000_000));
        assert_eq!(
            rates,
            [
                None,
                Some(1_000_000_000),
                Some(1_000_000_000),
                Some(666_666_666),
                Some(0)
            ]
        );
    }
}
