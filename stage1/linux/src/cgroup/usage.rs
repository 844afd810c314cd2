//! Reads what a cgroup has used, in the same units on v1 and v2: bytes and nanoseconds.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use protocol::Limit;
use rustix::fs::{CWD, Mode, OFlags, openat};

use super::{Cgroup, Controller};
use crate::paths;

/// A cgroup's use of the processors.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cpu {
    /// The processor time used so far, in nanoseconds.
    pub total: u64,
    /// The time spent waiting for a processor, where the kernel reports it.
    pub pressure: Option<Pressure>,
}

/// A cgroup's use of memory. Sizes are in bytes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Memory {
    /// All memory that is charged to the cgroup, including the page cache.
    pub usage: u64,
    /// The usage without inactive file pages, which is what cannot be reclaimed at once.
    pub working_set: u64,
    /// The cgroup's own limit, if it has one.
    pub limit: Option<u64>,
    /// The anonymous memory.
    pub rss: u64,
    /// The number of page faults so far, minor and major.
    pub page_faults: u64,
    /// The number of page faults so far that had to read from storage.
    pub major_page_faults: u64,
    /// The use of swap, if the kernel accounts for it.
    pub swap: Option<Swap>,
    /// The time spent waiting for memory, where the kernel reports it.
    pub pressure: Option<Pressure>,
}

/// A cgroup's use of swap alone, without its memory.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Swap {
    /// The bytes that are swapped out.
    pub usage: u64,
    /// The most bytes that may be swapped out, if there is a limit.
    pub limit: Option<u64>,
}

/// The kernel's pressure stall information (PSI) for one resource.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pressure {
    /// The time in which at least one task was waiting.
    pub some: Stall,
    /// The time in which all tasks that were not idle were waiting.
    pub full: Stall,
}

/// Time spent waiting for a resource.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stall {
    /// The total so far, in nanoseconds.
    pub total: u64,
    /// The percentages of the last 10, 60 and 300 seconds.
    pub averages: [f64; 3],
}

impl Cgroup {
    /// Reads the processor counters. Fails if the cgroup is gone.
    pub fn cpu_usage(&self) -> io::Result<Cpu> {
        let total = match self.controller("cpuacct")? {
            Controller::V1(dir) => number(CWD, dir.join("cpuacct.usage"))?,
            Controller::V2(dir) => Table::read(CWD, dir.join("cpu.stat"))?
                .get("usage_usec")
                .saturating_mul(1000),
        };
        Ok(Cpu {
            total,
            pressure: self.pressure("cpu"),
        })
    }

    /// Reads the memory counters. One that `memory.stat` lacks is reported as zero.
    pub fn memory_usage(&self) -> io::Result<Memory> {
        let (dir, names) = match self.controller("memory")? {
            Controller::V1(dir) => (dir, V1_MEMORY),
            Controller::V2(dir) => (dir, V2_MEMORY),
        };
        // Most of the time goes on finding the files, so their long path is looked up only once.
        let dir = paths::open_dir(dir)?;
        let usage = number(&dir, names.usage_file)?;
        let stat = Table::read(&dir, "memory.stat")?;
        let memory_limit = limit(&dir, names.limit_file);
        let swap = swap_usage(&dir, &stat, memory_limit);

        Ok(Memory {
            usage,
            working_set: usage.saturating_sub(stat.get(names.inactive_file)),
            limit: memory_limit,
            rss: stat.get(names.rss),
            page_faults: stat.get(names.faults),
            major_page_faults: stat.get(names.major_faults),
            swap,
            pressure: self.pressure("memory"),
        })
    }

    /// Returns how many processes the OOM killer has killed here. The kernel counts a kill before
    /// it sends the signal.
    pub fn oom_kills(&self) -> io::Result<u64> {
        let events = match self.controller("memory")? {
            Controller::V1(dir) => Table::read(CWD, dir.join("memory.oom_control"))?,
            Controller::V2(dir) => Table::read(CWD, dir.join("memory.events"))?,
        };
        Ok(events.get("oom_kill"))
    }

    /// Returns whose limit caused an OOM kill in this cgroup, which is of an app of `pod`.
    pub fn exceeded_limit(&self, pod: &Cgroup) -> Limit {
        let has_run_out = |cgroup: &Cgroup| cgroup.has_run_out().unwrap_or(false);
        // kubelet's limits are on the cgroup above the pod's own.
        if has_run_out(self) || has_run_out(&self.delegated()) {
            Limit::App
        } else if has_run_out(pod) || has_run_out(&pod.parent()) {
            Limit::Pod
        } else {
            Limit::Node
        }
    }

    fn has_run_out(&self) -> io::Result<bool> {
        Ok(match self.controller("memory")? {
            Controller::V2(dir) => {
                Table::read(CWD, dir.join("memory.events.local"))?.get("oom") > 0
            }
            // v1 has no such counter, so a peak within one huge page of the limit counts as hitting
            // it.
            Controller::V1(dir) => {
                number(CWD, dir.join("memory.max_usage_in_bytes"))?.saturating_add(2 << 20)
                    >= number(CWD, dir.join("memory.limit_in_bytes"))?
            }
        })
    }

    /// Reads the pressure on `resource`, such as `cpu`. Returns `None` on v1, and where the kernel
    /// has PSI off.
    pub fn pressure(&self, resource: &str) -> Option<Pressure> {
        if !self.is_unified() {
            return None;
        }
        let file = self.dir_in(self.v2()?).join(format!("{resource}.pressure"));
        parse_pressure(&read(CWD, file).ok()?)
    }
}

/// v1 spells "no limit" as nearly the largest signed number, rounded to the page size.
const UNLIMITED: u64 = 1 << 62;

/// The names of the memory controller's files, and of the counters in `memory.stat`.
struct MemoryNames {
    usage_file: &'static str,
    limit_file: &'static str,
    inactive_file: &'static str,
    rss: &'static str,
    faults: &'static str,
    major_faults: &'static str,
}

const V1_MEMORY: MemoryNames = MemoryNames {
    usage_file: "memory.usage_in_bytes",
    limit_file: "memory.limit_in_bytes",
    inactive_file: "total_inactive_file",
    rss: "total_rss",
    faults: "total_pgfault",
    major_faults: "total_pgmajfault",
};

const V2_MEMORY: MemoryNames = MemoryNames {
    usage_file: "memory.current",
    limit_file: "memory.max",
    inactive_file: "inactive_file",
    rss: "anon",
    faults: "pgfault",
    major_faults: "pgmajfault",
};

fn swap_usage(dir: &OwnedFd, stat: &Table, memory_limit: Option<u64>) -> Option<Swap> {
    // v1 has swap in `memory.stat`, with a limit that counts memory and swap together.
    if let Some(usage) = stat.find("total_swap") {
        let limit = match (stat.find("hierarchical_memsw_limit"), memory_limit) {
            (Some(total), Some(memory)) if total < UNLIMITED => Some(total.saturating_sub(memory)),
            _ => None,
        };
        return Some(Swap { usage, limit });
    }

    Some(Swap {
        usage: number(dir, "memory.swap.current").ok()?,
        limit: limit(dir, "memory.swap.max"),
    })
}

/// Reads a file of a cgroup. Such a file has no size, so without room made ahead it would be read
/// in many small pieces.
fn read(dir: impl AsFd, file: impl AsRef<Path>) -> io::Result<String> {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    let file = File::from(openat(dir, file.as_ref(), flags, Mode::empty())?);
    let mut text = String::with_capacity(4096);
    file.take(u64::MAX).read_to_string(&mut text)?;
    Ok(text)
}

fn number(dir: impl AsFd, file: impl AsRef<Path>) -> io::Result<u64> {
    read(dir, file)?.trim().parse().map_err(io::Error::other)
}

fn limit(dir: &OwnedFd, file: &str) -> Option<u64> {
    number(dir, file).ok().filter(|limit| *limit < UNLIMITED)
}

/// The text of a file in which each line has a name and a number.
struct Table(String);

impl Table {
    fn read(dir: impl AsFd, file: impl AsRef<Path>) -> io::Result<Self> {
        read(dir, file).map(Self)
    }

    fn find(&self, name: &str) -> Option<u64> {
        self.0
            .lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
    }

    fn get(&self, name: &str) -> u64 {
        self.find(name).unwrap_or(0)
    }
}

fn parse_pressure(text: &str) -> Option<Pressure> {
    Some(Pressure {
        some: parse_stall(text, "some")?,
        full: parse_stall(text, "full").unwrap_or_default(),
    })
}

/// Parses the line of a pressure file that starts with `kind`.
fn parse_stall(text: &str, kind: &str) -> Option<Stall> {
    let line = text.lines().find_map(|line| line.strip_prefix(kind))?;
    let field = |name: &str| line.split(' ').find_map(|field| field.strip_prefix(name));
    let average = |name| field(name)?.parse().ok();
    Some(Stall {
        total: field("total=")?.parse::<u64>().ok()?.saturating_mul(1000),
        averages: [average("avg10=")?, average("avg60=")?, average("avg300=")?],
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pressure_totals_become_nanoseconds() {
        let pressure = parse_pressure("some avg10=1.50 avg60=0.25 avg300=0.00 total=42\n").unwrap();
        assert_eq!(
            pressure.some,
            Stall {
                total: 42_000,
                averages: [1.5, 0.25, 0.0]
            }
        );
        assert_eq!(pressure.full, Stall::default());
    }

    #[test]
    fn a_name_is_not_taken_for_a_longer_one() {
        assert_eq!(
            Table("oom_kill_disable 0\nunder_oom 0\noom_kill 3\n".into()).get("oom_kill"),
            3
        );
    }
}
