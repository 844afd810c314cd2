//! The few figures that a person watches.

use linux::cgroup::Cgroup;

use super::catalogue::{DISK_BYTES, Source};
use super::subject::Subject;
use crate::pod::{App, Pod};

pub struct Totals {
    pub at: i64,
    pub cpu_nanoseconds: u64,
    pub cpu_periods: u64,
    pub throttled_periods: u64,
    pub memory: u64,
    pub memory_limit: u64,
    /// For CPU, memory and I/O, where the kernel has PSI.
    pub pressure: Vec<f64>,
    pub disk_read: u64,
    pub disk_written: u64,
    pub received: u64,
    pub sent: u64,
}

impl App {
    pub fn totals(&self) -> Totals {
        read(self.counters(), self.counted_at())
    }
}

impl Pod {
    pub fn totals(&self) -> Totals {
        let interfaces = self.interfaces();
        let (received, sent) = (
            interfaces.iter().map(|it| it.received.bytes).sum(),
            interfaces.iter().map(|it| it.sent.bytes).sum(),
        );
        Totals {
            received,
            sent,
            ..read(self.outer_cgroup(), None)
        }
    }
}

fn read(cgroup: Cgroup, as_of: Option<i64>) -> Totals {
    let (memory, subject) = (
        cgroup.memory_usage().unwrap_or_default(),
        Subject::new(cgroup.clone(), 0),
    );
    let sum = |source| subject.read(source).iter().map(|(_, value)| value).sum();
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
