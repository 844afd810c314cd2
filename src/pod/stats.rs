//! What pods and apps use. Counters come straight from cgroup files, so no supervisor is asked and none can hold up the answer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use linux::cgroup::Cgroup;
use linux::cgroup::usage::{Cpu, Memory, Pressure};
use parking_lot::Mutex;
use protocol::bundle;

use super::{App, Interface, Pod};
use crate::flavour::Feature;
use crate::support::tree::{self, Usage};

/// How old a writable layer's size may get before a reader has it measured again. Eviction asks this often.
const MEASURE_EVERY: Duration = Duration::from_secs(10);

/// A rate is taken over at least this long, once there are readings that far apart.
const RATE_WINDOW: i64 = 10_000_000_000;

/// Of a cgroup. One that is gone has none.
pub struct Counters {
    pub at: i64,
    pub cpu: Option<Cpu>,
    /// Billionths of a core, of late. The first reading has none.
    pub cpu_rate: Option<u64>,
    pub memory: Option<Memory>,
    pub io_pressure: Option<Pressure>,
}

pub struct AppUsage {
    pub counters: Counters,
    pub writable_layer: Usage,
    pub measured_at: i64,
}

pub struct PodUsage {
    pub counters: Counters,
    pub interfaces: Vec<Interface>,
    pub processes: Option<u64>,
}

/// Two earlier readings of time and CPU time, the older first.
#[derive(Default)]
pub(super) struct CpuRate(Option<[(i64, u64); 2]>);

impl CpuRate {
    fn update(&mut self, at: i64, total: u64) -> Option<u64> {
        let [older, newer] = self.0.get_or_insert([(at, total); 2]);
        if at - newer.0 >= RATE_WINDOW {
            *older = std::mem::replace(newer, (at, total));
        }
        let (used, elapsed) = (
            u128::from(total.checked_sub(older.1)?),
            u128::try_from(at - older.0).ok()?,
        );
        (used * 1_000_000_000).checked_div(elapsed)?.try_into().ok()
    }
}

impl Counters {
    fn read(cgroup: &Cgroup, as_of: Option<i64>, rate: &Mutex<CpuRate>) -> Self {
        let (at, cpu) = (as_of.unwrap_or_else(protocol::now), cgroup.cpu_usage().ok());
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
    /// Reads files, so it blocks.
    pub fn usage(&self) -> PodUsage {
        let processes = self
            .cgroup
            .members()
            .ok()
            .map(|members| members.len() as u64);
        PodUsage {
            counters: Counters::read(&self.outer_cgroup(), None, &self.cpu_rate),
            interfaces: self.interfaces(),
            processes,
        }
    }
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
        let counters = Counters::read(&app.counters(), app.counted_at(), &app.cpu_rate);
        let mut layer = app.writable_layer.lock();
        if !layer.under_way
            && layer
                .taken
                .is_none_or(|taken| taken.elapsed() >= MEASURE_EVERY)
        {
            layer.under_way = true;
            stale.push(app.clone());
        }
        AppUsage {
            writable_layer: layer.usage,
            // Until it has been measured, all that we know is that it began empty.
            measured_at: layer.at.max(app.record.created_at),
            counters,
        }
    };
    let usages = apps.iter().map(usage).collect();
    if !stale.is_empty() {
        tokio::task::spawn_blocking(move || stale.iter().for_each(|app| measure(app)));
    }
    usages
}

impl App {
    /// A guest's counters are as old as its last report.
    pub(super) fn counted_at(&self) -> Option<i64> {
        if self.pod.flavour.has(Feature::HostKernel) {
            return None;
        }
        let modified = std::fs::metadata(self.pod.counters_dir.join(&self.id).join("cpu.stat"))
            .ok()?
            .modified()
            .ok()?;
        modified
            .duration_since(std::time::UNIX_EPOCH)
            .ok()?
            .as_nanos()
            .try_into()
            .ok()
    }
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
