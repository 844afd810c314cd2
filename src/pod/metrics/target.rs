//! Reads the series of one cgroup.
//!
//! A figure that this kernel does not keep is reported as 0, as cAdvisor does.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use linux::cgroup::Cgroup;
use rustix::fs::StatVfs;

use super::catalogue::{DISK_BYTES, Source};
use crate::pod::traffic::Interface;
use crate::support::disk;

const DEFAULT_SHARES: u64 = 1024;
const NANOS: u64 = 1_000_000_000;
/// Any limit from here up means none. cgroup v1 writes that as nearly the largest signed number.
const UNLIMITED: u64 = 1 << 62;

/// The values of a series' own labels, and its value. A duration is in nanoseconds.
pub type Sample = (Vec<String>, u64);

/// A cgroup whose series are to be read, with the facts that its files do not give.
pub struct MetricsTarget<'a> {
    pub cgroup: Cgroup,
    pub created_at: i64,
    pub started_at: i64,
    /// The PID whose limit on open files is reported.
    pub first_process: Option<i32>,
    /// Whether the processes run on the host's kernel. Otherwise their PIDs mean nothing in the
    /// daemon's `/proc`.
    pub is_on_host: bool,
    /// The CPU shares that were asked for. cgroup v2 keeps only a weight.
    pub cpu_shares: Option<u64>,
    pub interfaces: Vec<Interface>,
    /// A directory on the writable layer's filesystem, and the layer's size.
    pub writable_layer: Option<(&'a Path, u64)>,
    /// The cgroup's files that have been read so far, so that each is read only once.
    files: RefCell<HashMap<String, Option<String>>>,
    descriptors: OnceCell<DescriptorCounts>,
}

/// How many descriptors a cgroup's processes have open.
#[derive(Default)]
struct DescriptorCounts {
    all: u64,
    sockets: u64,
}

/// One figure about one disk.
struct DiskRow {
    /// The disk's number, as `major:minor`.
    device: String,
    name: String,
    value: u64,
}

impl MetricsTarget<'_> {
    /// Returns a target on the host, with no interfaces and no writable layer.
    pub fn new(cgroup: Cgroup, created_at: i64) -> Self {
        Self {
            cgroup,
            created_at,
            started_at: created_at,
            first_process: None,
            is_on_host: true,
            cpu_shares: None,
            interfaces: Vec::new(),
            writable_layer: None,
            files: RefCell::default(),
            descriptors: OnceCell::new(),
        }
    }

    /// Returns the samples of one series. There may be none, or one for each disk or interface.
    pub fn read(&self, source: Source) -> Vec<Sample> {
        match source {
            Source::Figure(v1, v2) => single(self.figure(v1, v2).unwrap_or(0)),
            Source::Seconds(v1, per_second, v2) => {
                single(self.nanoseconds(v1, per_second, v2).unwrap_or(0))
            }
            Source::Limit(v1, v2) => single(self.limit(v1, v2)),
            Source::CpuQuota => optional(&[], self.cpu_quota()),
            Source::CpuPeriod => optional(&[], self.cpu_period()),
            Source::CpuShares => single(self.shares()),
            Source::WorkingSet => optional(&[], self.working_set()),
            Source::Stalls(resource, kind) => optional(&[], self.stalled_time(resource, kind)),
            Source::Processes => optional(&[], self.process_count()),
            Source::Descriptors | Source::Sockets if !self.is_on_host => Vec::new(),
            Source::Descriptors => single(self.descriptors().all),
            Source::Sockets => single(self.descriptors().sockets),
            Source::Now => single(unix_seconds(protocol::now())),
            Source::Created => single(unix_seconds(self.created_at)),
            Source::Started => single(unix_seconds(self.started_at)),
            Source::CpuTotal => {
                let total = self.nanoseconds("cpuacct.usage", NANOS, "cpu.stat usage_usec");
                optional(&["total"], total)
            }
            Source::OpenFilesLimit => optional(&["max_open_files"], self.open_files_limit()),
            Source::Network(pick) => self
                .interfaces
                .iter()
                .map(|interface| (vec![interface.name.clone()], pick(interface)))
                .collect(),
            Source::PageFaults => self.page_faults(),
            Source::Disk(v1_file, v1_row, v2_key) => self
                .disk_rows(v1_file)
                .into_iter()
                .filter(|row| row.name == v1_row || row.name == v2_key)
                .map(|row| (vec![device_path(&row.device)], row.value))
                .collect(),
            Source::DiskByOperation => self
                .disk_rows(DISK_BYTES)
                .iter()
                .filter_map(by_operation)
                .collect(),
            Source::Layer(pick) => Vec::from_iter(self.layer(pick)),
        }
    }

    /// Returns the text of a whole file, or what follows a key on its line. See [`Source`].
    fn text(&self, v1: &str, v2: &str) -> Option<String> {
        let place = if self.cgroup.is_unified() { v2 } else { v1 };
        let (file, key) = place.split_once(' ').unwrap_or((place, ""));

        let mut files = self.files.borrow_mut();
        let text = files
            .entry(file.into())
            .or_insert_with(|| self.cgroup.read(file).ok())
            .as_deref()?;
        if key.is_empty() {
            return Some(text.trim().into());
        }
        text.lines()
            .find_map(|line| Some(line.strip_prefix(key)?.strip_prefix(' ')?.into()))
    }

    fn figure(&self, v1: &str, v2: &str) -> Option<u64> {
        self.text(v1, v2)?.parse().ok()
    }

    fn nanoseconds(&self, v1: &str, v1_per_second: u64, v2: &str) -> Option<u64> {
        let per_second = if self.cgroup.is_unified() {
            1_000_000
        } else {
            v1_per_second
        };
        Some(self.figure(v1, v2)?.saturating_mul(NANOS / per_second))
    }

    /// Returns a limit, or 0 if there is none.
    fn limit(&self, v1: &str, v2: &str) -> u64 {
        match self.figure(v1, v2) {
            Some(limit) if limit < UNLIMITED => limit,
            _ => 0,
        }
    }

    fn cpu_quota(&self) -> Option<u64> {
        let text = self.text("cpu.cfs_quota_us", "cpu.max")?;
        text.split(' ').next()?.parse().ok()
    }

    fn cpu_period(&self) -> Option<u64> {
        let text = self.text("cpu.cfs_period_us", "cpu.max")?;
        text.rsplit(' ').next()?.parse().ok()
    }

    /// Returns v1's CPU shares, or else those that were asked for, or else those for v2's weight.
    fn shares(&self) -> u64 {
        if let Some(shares) = self.figure("cpu.shares", "").or(self.cpu_shares) {
            return shares;
        }
        match self.figure("", "cpu.weight") {
            Some(weight) => shares_of(weight),
            None => DEFAULT_SHARES,
        }
    }

    fn working_set(&self) -> Option<u64> {
        Some(self.cgroup.memory_usage().ok()?.working_set)
    }

    fn stalled_time(&self, resource: &str, kind: &str) -> Option<u64> {
        let pressure = self.cgroup.pressure(resource)?;
        let stalls = if kind == "full" {
            pressure.full
        } else {
            pressure.some
        };
        Some(stalls.total)
    }

    fn process_count(&self) -> Option<u64> {
        Some(self.cgroup.members().ok()?.len() as u64)
    }

    fn page_faults(&self) -> Vec<Sample> {
        let mut samples = Vec::new();
        for kind in ["pgfault", "pgmajfault"] {
            let v1 = format!("memory.stat total_{kind}");
            let v2 = format!("memory.stat {kind}");
            let count = self.figure(&v1, &v2);
            for scope in ["container", "hierarchy"] {
                samples.extend(optional(&[kind, scope], count));
            }
        }
        samples
    }

    /// Parses lines such as `8:0 Read 1` on v1, and `8:0 rbytes=1 wbytes=2` on v2.
    fn disk_rows(&self, v1_file: &str) -> Vec<DiskRow> {
        let mut rows = Vec::new();
        for line in self.text(v1_file, "io.stat").unwrap_or_default().lines() {
            let words: Vec<_> = line.split([' ', '=']).collect();
            let (pairs, _) = words[1..].as_chunks();
            for &[name, value] in pairs {
                if let Ok(value) = value.parse() {
                    rows.push(DiskRow {
                        device: words[0].into(),
                        name: name.into(),
                        value,
                    });
                }
            }
        }
        rows
    }

    fn layer(&self, pick: fn(u64, &StatVfs) -> u64) -> Option<Sample> {
        let (dir, used) = self.writable_layer?;
        let device = rustix::fs::stat(dir).ok()?.st_dev;
        let filesystem = rustix::fs::statvfs(dir).ok()?;

        let major = rustix::fs::major(device);
        let minor = rustix::fs::minor(device);
        let path = device_path(&format!("{major}:{minor}"));
        Some((vec![path], pick(used, &filesystem)))
    }

    fn descriptors(&self) -> &DescriptorCounts {
        self.descriptors
            .get_or_init(|| count_descriptors(&self.cgroup))
    }

    fn open_files_limit(&self) -> Option<u64> {
        let limits = fs::read_to_string(format!("/proc/{}/limits", self.first_process?)).ok()?;
        limits.lines().find_map(|line| {
            let columns = line.strip_prefix("Max open files")?;
            columns.split_whitespace().next()?.parse().ok()
        })
    }
}

/// Returns one sample with no labels.
fn single(value: u64) -> Vec<Sample> {
    vec![(Vec::new(), value)]
}

/// Returns one sample with these labels, or no sample if there is no value.
fn optional(labels: &[&str], value: Option<u64>) -> Vec<Sample> {
    let Some(value) = value else {
        return Vec::new();
    };
    let labels = labels.iter().map(|label| (*label).to_owned()).collect();
    vec![(labels, value)]
}

fn unix_seconds(nanos: i64) -> u64 {
    nanos.unsigned_abs() / NANOS
}

/// Converts a weight to shares, by inverting kubelet's linear formula for a pod's weight.
fn shares_of(weight: u64) -> u64 {
    2 + weight.saturating_sub(1) * 262_142 / 9999
}

fn count_descriptors(cgroup: &Cgroup) -> DescriptorCounts {
    let mut counts = DescriptorCounts::default();
    for pid in cgroup.members().unwrap_or_default() {
        let Ok(entries) = fs::read_dir(format!("/proc/{pid}/fd")) else {
            continue;
        };
        for entry in entries.flatten() {
            let Ok(target) = fs::read_link(entry.path()) else {
                continue;
            };
            counts.all += 1;
            if target.as_os_str().as_bytes().starts_with(b"socket:") {
                counts.sockets += 1;
            }
        }
    }
    counts
}

/// Labels a count of bytes with its disk and with v1's name for the operation.
fn by_operation(row: &DiskRow) -> Option<Sample> {
    let operation = match row.name.as_str() {
        "rbytes" => "Read",
        "wbytes" => "Write",
        v1_name if v1_name.starts_with(char::is_uppercase) => v1_name,
        _ => return None,
    };
    let (major, minor) = row.device.split_once(':')?;
    let labels = vec![
        device_path(&row.device),
        major.into(),
        minor.into(),
        operation.into(),
    ];
    Some((labels, row.value))
}

/// Returns the path in `/dev` for a device's number. For a filesystem that is not on one block
/// device, this returns the number itself.
fn device_path(number: &str) -> String {
    match fs::read_link(format!("/sys/dev/block/{number}")) {
        Ok(target) => format!("/dev/{}", disk::name(&target)),
        Err(_) => number.into(),
    }
}
