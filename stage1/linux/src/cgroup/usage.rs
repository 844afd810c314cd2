//! What a cgroup has used, in the same units on v1 and v2: bytes and nanoseconds.

use std::path::Path;
use std::{fs, io};

use protocol::Limit;

use super::{Cgroup, Controller};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cpu {
    pub total: u64,
    pub pressure: Option<Pressure>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Memory {
    pub usage: u64,
    /// What cannot be reclaimed at once: the usage without inactive file pages.
    pub working_set: u64,
    pub limit: Option<u64>,
    pub rss: u64,
    pub page_faults: u64,
    pub major_page_faults: u64,
    pub swap: Option<Swap>,
    pub pressure: Option<Pressure>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Swap {
    pub usage: u64,
    pub limit: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pressure {
    pub some: Stall,
    pub full: Stall,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stall {
    pub total: u64,
    /// Percentages, over 10, 60 and 300 seconds.
    pub averages: [f64; 3],
}

impl Cgroup {
    pub fn cpu_usage(&self) -> io::Result<Cpu> {
        let total = match self.controller("cpuacct")? {
            Controller::V1(dir) => number(&dir, "cpuacct.usage")?,
            Controller::V2(dir) => Table::read(&dir, "cpu.stat")?
                .get("usage_usec")
                .saturating_mul(1000),
        };
        Ok(Cpu {
            total,
            pressure: self.pressure("cpu"),
        })
    }

    pub fn memory_usage(&self) -> io::Result<Memory> {
        let (dir, [usage_file, limit_file], [inactive_file, rss, faults, major_faults]) =
            match self.controller("memory")? {
                Controller::V1(dir) => (
                    dir,
                    ["memory.usage_in_bytes", "memory.limit_in_bytes"],
                    [
                        "total_inactive_file",
                        "total_rss",
                        "total_pgfault",
                        "total_pgmajfault",
                    ],
                ),
                Controller::V2(dir) => (
                    dir,
                    ["memory.current", "memory.max"],
                    ["inactive_file", "anon", "pgfault", "pgmajfault"],
                ),
            };
        let (usage, stat) = (number(&dir, usage_file)?, Table::read(&dir, "memory.stat")?);
        let memory_limit = limit(&dir, limit_file);
        let swap = match stat.find("total_swap") {
            Some(usage) => {
                let total = stat
                    .find("hierarchical_memsw_limit")
                    .filter(|total| *total < UNLIMITED);
                Some(Swap {
                    usage,
                    limit: total
                        .zip(memory_limit)
                        .map(|(total, memory)| total.saturating_sub(memory)),
                })
            }
            None => number(&dir, "memory.swap.current").ok().map(|usage| Swap {
                usage,
                limit: limit(&dir, "memory.swap.max"),
            }),
        };
        Ok(Memory {
            usage,
            working_set: usage.saturating_sub(stat.get(inactive_file)),
            limit: memory_limit,
            rss: stat.get(rss),
            page_faults: stat.get(faults),
            major_page_faults: stat.get(major_faults),
            swap,
            pressure: self.pressure("memory"),
        })
    }

    /// How many processes the OOM killer has killed here. The kernel counts before it sends the signal.
    pub fn oom_kills(&self) -> io::Result<u64> {
        let events = match self.controller("memory")? {
            Controller::V1(dir) => Table::read(&dir, "memory.oom_control")?,
            Controller::V2(dir) => Table::read(&dir, "memory.events")?,
        };
        Ok(events.get("oom_kill"))
    }

    /// Whose limit an OOM kill in this app's cgroup was for. Above the pod's own cgroup is the one with kubelet's limits.
    pub fn exceeded_limit(&self) -> Limit {
        let pod = self.parent();
        match [self, &pod, &pod.parent()]
            .iter()
            .position(|cgroup| cgroup.has_run_out().unwrap_or(false))
        {
            Some(0) => Limit::App,
            Some(_) => Limit::Pod,
            None => Limit::Node,
        }
    }

    fn has_run_out(&self) -> io::Result<bool> {
        Ok(match self.controller("memory")? {
            Controller::V2(dir) => Table::read(&dir, "memory.events.local")?.get("oom") > 0,
            // v1 does not count that, but a cgroup that has been within a huge page of its limit has hit it.
            Controller::V1(dir) => {
                number(&dir, "memory.max_usage_in_bytes")?.saturating_add(2 << 20)
                    >= number(&dir, "memory.limit_in_bytes")?
            }
        })
    }

    /// `None` on v1, and where the kernel has PSI off.
    pub fn pressure(&self, resource: &str) -> Option<Pressure> {
        let dir = self.dir_in(self.v2().filter(|_| self.is_unified())?);
        parse_pressure(&fs::read_to_string(dir.join(format!("{resource}.pressure"))).ok()?)
    }
}

/// v1 spells "no limit" as nearly the largest signed number, rounded to the page size.
const UNLIMITED: u64 = 1 << 62;

fn number(dir: &Path, file: &str) -> io::Result<u64> {
    fs::read_to_string(dir.join(file))?
        .trim()
        .parse()
        .map_err(io::Error::other)
}

fn limit(dir: &Path, file: &str) -> Option<u64> {
    number(dir, file).ok().filter(|limit| *limit < UNLIMITED)
}

/// Lines of a name and a number.
struct Table(String);

impl Table {
    fn read(dir: &Path, file: &str) -> io::Result<Self> {
        fs::read_to_string(dir.join(file)).map(Self)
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
    let stall = |kind: &str| {
        let line = text.lines().find_map(|line| line.strip_prefix(kind))?;
        let field = |name: &str| line.split(' ').find_map(|field| field.strip_prefix(name));
        let average = |name| field(name)?.parse().ok();
        Some(Stall {
            total: field("total=")?.parse::<u64>().ok()?.saturating_mul(1000),
            averages: [average("avg10=")?, average("avg60=")?, average("avg300=")?],
        })
    };
    Some(Pressure {
        some: stall("some")?,
        full: stall("full").unwrap_or_default(),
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
