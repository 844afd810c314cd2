//! Reading the series of one cgroup. A figure that this kernel does not keep is 0, as it is with cAdvisor.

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
/// v1 spells "no limit" as nearly the largest signed number.
const UNLIMITED: u64 = 1 << 62;

/// The values of a series' own labels, and its value.
pub type Sample = (Vec<String>, u64);

pub struct Subject<'a> {
    pub cgroup: Cgroup,
    pub created_at: i64,
    pub started_at: i64,
    pub first_process: Option<i32>,
    /// Or else its PIDs mean nothing in our /proc.
    pub is_on_host: bool,
    /// As they were asked for. cgroup v2 has a weight instead.
    pub cpu_shares: Option<u64>,
    pub interfaces: Vec<Interface>,
    /// A directory on its filesystem, and its size.
    pub writable_layer: Option<(&'a Path, u64)>,
    files: RefCell<HashMap<String, Option<String>>>,
    open: OnceCell<(u64, u64)>,
}

impl Subject<'_> {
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
            open: OnceCell::new(),
        }
    }

    pub fn read(&self, source: Source) -> Vec<Sample> {
        let labelled = |labels: &[&str], value: Option<u64>| {
            Some((labels.iter().map(|it| (*it).to_owned()).collect(), value?))
        };
        let unix_seconds = |nanos: i64| Some(nanos.unsigned_abs() / NANOS);
        let value = match source {
            Source::Figure(v1, v2) => self.figure(v1, v2).or(Some(0)),
            Source::Seconds(v1, per_second, v2) => self.seconds(v1, per_second, v2).or(Some(0)),
            Source::Limit(v1, v2) => self
                .figure(v1, v2)
                .filter(|limit| *limit < UNLIMITED)
                .or(Some(0)),
            Source::CpuQuota => self
                .text("cpu.cfs_quota_us", "cpu.max")
                .and_then(|text| text.split(' ').next()?.parse().ok()),
            Source::CpuPeriod => self
                .text("cpu.cfs_period_us", "cpu.max")
                .and_then(|text| text.rsplit(' ').next()?.parse().ok()),
            Source::CpuShares => self
                .figure("cpu.shares", "")
                .or(self.cpu_shares)
                .or_else(|| self.figure("", "cpu.weight").map(shares_of))
                .or(Some(DEFAULT_SHARES)),
            Source::WorkingSet => self
                .cgroup
                .memory_usage()
                .ok()
                .map(|memory| memory.working_set),
            Source::Stalls(resource, kind) => self
                .cgroup
                .pressure(resource)
                .map(|it| if kind == "full" { it.full } else { it.some }.total / NANOS),
            Source::Processes => self
                .cgroup
                .members()
                .ok()
                .map(|members| members.len() as u64),
            Source::Descriptors => self.is_on_host.then(|| self.open().0),
            Source::Sockets => self.is_on_host.then(|| self.open().1),
            Source::Now => unix_seconds(protocol::now()),
            Source::Created => unix_seconds(self.created_at),
            Source::Started => unix_seconds(self.started_at),
            Source::CpuTotal => {
                return Vec::from_iter(labelled(
                    &["total"],
                    self.seconds("cpuacct.usage", NANOS, "cpu.stat usage_usec"),
                ));
            }
            Source::OpenFilesLimit => {
                return Vec::from_iter(labelled(&["max_open_files"], self.open_files_limit()));
            }
            Source::Network(pick) => {
                return self
                    .interfaces
                    .iter()
                    .map(|it| (vec![it.name.clone()], pick(it)))
                    .collect();
            }
            Source::PageFaults => {
                let of_kind = |kind| {
                    let count = self.figure(
                        &format!("memory.stat total_{kind}"),
                        &format!("memory.stat {kind}"),
                    );
                    ["container", "hierarchy"].map(|scope| labelled(&[kind, scope], count))
                };
                return ["pgfault", "pgmajfault"]
                    .into_iter()
                    .flat_map(of_kind)
                    .flatten()
                    .collect();
            }
            Source::Disk(file, row, key) => {
                let wanted = self
                    .disk_rows(file)
                    .into_iter()
                    .filter(|(_, name, _)| name == row || name == key);
                return wanted
                    .map(|(number, _, value)| (vec![device_path(&number)], value))
                    .collect();
            }
            Source::DiskByOperation => {
                return self
                    .disk_rows(DISK_BYTES)
                    .into_iter()
                    .filter_map(by_operation)
                    .collect();
            }
            Source::Layer(pick) => return Vec::from_iter(self.layer(pick)),
        };
        Vec::from_iter(labelled(&[], value))
    }

    /// The file, or what follows the key on its line.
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

    fn seconds(&self, v1: &str, per_second: u64, v2: &str) -> Option<u64> {
        Some(
            self.figure(v1, v2)?
                / if self.cgroup.is_unified() {
                    1_000_000
                } else {
                    per_second
                },
        )
    }

    /// A device's number, the name of a figure, and its value: `8:0 Read 1` on v1, and `8:0 rbytes=1 wbytes=2` on v2.
    fn disk_rows(&self, v1_file: &str) -> Vec<(String, String, u64)> {
        let mut rows = Vec::new();
        for line in self.text(v1_file, "io.stat").unwrap_or_default().lines() {
            let words: Vec<_> = line.split([' ', '=']).collect();
            let pairs = words[1..].as_chunks().0.iter();
            rows.extend(pairs.filter_map(|&[name, value]| {
                Some((words[0].into(), name.into(), value.parse().ok()?))
            }));
        }
        rows
    }

    fn layer(&self, pick: fn(u64, &StatVfs) -> u64) -> Option<Sample> {
        let (dir, used) = self.writable_layer?;
        let (device, filesystem) = (
            rustix::fs::stat(dir).ok()?.st_dev,
            rustix::fs::statvfs(dir).ok()?,
        );
        let device = device_path(&format!(
            "{}:{}",
            rustix::fs::major(device),
            rustix::fs::minor(device)
        ));
        Some((vec![device], pick(used, &filesystem)))
    }

    /// Descriptors, and the sockets among them.
    fn open(&self) -> (u64, u64) {
        *self.open.get_or_init(|| {
            let lists = self
                .cgroup
                .members()
                .unwrap_or_default()
                .into_iter()
                .filter_map(|pid| fs::read_dir(format!("/proc/{pid}/fd")).ok());
            let targets = lists
                .flatten()
                .filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
            targets.fold((0, 0), |(all, sockets), target| {
                (
                    all + 1,
                    sockets + u64::from(target.as_os_str().as_bytes().starts_with(b"socket:")),
                )
            })
        })
    }

    fn open_files_limit(&self) -> Option<u64> {
        let limits = fs::read_to_string(format!("/proc/{}/limits", self.first_process?)).ok()?;
        limits.lines().find_map(|line| {
            line.strip_prefix("Max open files")?
                .split_whitespace()
                .next()?
                .parse()
                .ok()
        })
    }
}

/// The inverse of kubelet's line from shares to a pod's weight.
fn shares_of(weight: u64) -> u64 {
    2 + weight.saturating_sub(1) * 262_142 / 9999
}

fn by_operation((number, name, value): (String, String, u64)) -> Option<Sample> {
    let operation = match name.as_str() {
        "rbytes" => "Read",
        "wbytes" => "Write",
        v1_name => Some(v1_name).filter(|name| name.starts_with(char::is_uppercase))?,
    };
    let (major, minor) = number.split_once(':')?;
    Some((
        vec![
            device_path(&number),
            major.into(),
            minor.into(),
            operation.into(),
        ],
        value,
    ))
}

/// The number itself, for a filesystem that is on no one block device.
fn device_path(number: &str) -> String {
    fs::read_link(format!("/sys/dev/block/{number}")).map_or_else(
        |_| number.into(),
        |target| format!("/dev/{}", disk::name(&target)),
    )
}
