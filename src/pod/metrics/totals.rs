//! Reads the few figures about a pod or an app that the command line shows.

use linux::cgroup::Cgroup;

use super::catalogue::{DISK_BYTES, Source};
use super::target::MetricsTarget;
use crate::pod::{App, Pod};

/// The main figures of a pod or an app. Memory, disk and network figures are in bytes.
pub struct Totals {
    /// When the figures were counted, in Unix nanoseconds.
    pub at: i64,
    pub cpu_nanoseconds: u64,
    pub cpu_periods: u64,
    pub throttled_periods: u64,
    /// The working set.
    pub memory: u64,
    /// This is 0 if there is no limit.
    pub memory_limit: u64,
    /// The recent pressure on CPU, memory and I/O, if the kernel has PSI.
    pub pressure: Vec<f64>,
    pub disk_read: u64,
    pub disk_written: u64,
    pub received: u64,
    pub sent: u64,
}

impl App {
    /// Reads the app's totals. Its traffic is 0, because the network belongs to the pod.
    pub fn totals(&self) -> Totals {
        read(self.counters(), self.counted_at())
    }
}

impl Pod {
    /// Reads the totals of the whole pod.
    pub fn totals(&self) -> Totals {
        let interfaces = self.interfaces();
        Totals {
            received: interfaces.iter().map(|link| link.received.bytes).sum(),
            sent: interfaces.iter().map(|link| link.sent.bytes).sum(),
            ..read(self.outer_cgroup(), None)
        }
    }
}

fn read(cgroup: Cgroup, as_of: Option<i64>) -> Totals {
    let memory = cgroup.memory_usage().unwrap_or_default();
    let target = MetricsTarget::new(cgroup.clone(), 0);
    let sum = |source| target.read(source).iter().map(|(_, value)| value).sum();

    Totals {
        at: as_of.unwrap_or_else(protocol::now),
        cpu_nanoseconds: cgroup.cpu_usage().map_or(0, |cpu| cpu.total),
        cpu_periods: sum(Source::Figure("cpu.stat nr_periods", "cpu.stat nr_periods")),
        throttled_periods: sum(Source::Figure(
            "cpu.stat nr_throttled",
            "cpu.stat nr_throttled",
        )),
        memory: memory.working_set,
        memory_limit: memory.limit.unwrap_or(0),
        pressure: ["cpu", "memory", "io"]
            .iter()
            .filter_map(|resource| Some(cgroup.pressure(resource)?.some.averages[0]))
            .collect(),
        disk_read: sum(Source::Disk(DISK_BYTES, "Read", "rbytes")),
        disk_written: sum(Source::Disk(DISK_BYTES, "Write", "wbytes")),
        received: 0,
        sent: 0,
    }
}
