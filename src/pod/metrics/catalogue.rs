//! Lists every series under cAdvisor's name for it, and says where its value comes from.

use rustix::fs::StatVfs;

use self::Source::*;
use crate::pod::traffic::Interface;

/// The description of one metric.
pub struct Series {
    /// cAdvisor's name, without the prefix `container_`.
    pub name: &'static str,
    pub help: &'static str,
    pub(super) source: Source,
}

/// Where the value of a series comes from.
///
/// A figure in a cgroup is named as `file`, or as `file key` for one line of that file. Where a
/// variant names two figures, the first is for cgroup v1 and the second for v2.
#[derive(Clone, Copy)]
pub(super) enum Source {
    /// A figure that is reported as it is.
    Figure(&'static str, &'static str),
    /// A time. The number says how many of v1's units make a second. v2 counts microseconds.
    Seconds(&'static str, u64, &'static str),
    CpuTotal,
    /// A limit, which is reported as 0 if there is none.
    Limit(&'static str, &'static str),
    CpuQuota,
    CpuPeriod,
    CpuShares,
    WorkingSet,
    PageFaults,
    /// A resource, and the line of its pressure file, which is `some` or `full`.
    Stalls(&'static str, &'static str),
    /// A figure for each disk, named by v1's file and row, and then by v2's key.
    Disk(&'static str, &'static str, &'static str),
    DiskByOperation,
    /// A figure that is worked out from the writable layer's size and its filesystem.
    Layer(fn(u64, &StatVfs) -> u64),
    /// A figure for each network interface.
    Network(fn(&Interface) -> u64),
    Processes,
    Descriptors,
    Sockets,
    OpenFilesLimit,
    Now,
    Created,
    Started,
}

impl Series {
    /// Returns whether the series is a duration, whose samples are in nanoseconds.
    pub fn is_duration(&self) -> bool {
        matches!(
            self.source,
            Source::Seconds(..) | Source::Stalls(..) | Source::CpuTotal
        )
    }

    /// Returns whether the series is a counter rather than a gauge.
    pub fn is_counter(&self) -> bool {
        (self.name.ends_with("_total") && self.name != "fs_inodes_total")
            || self.name == "memory_failcnt"
    }

    /// Returns the series' own labels, besides those that say which pod or app it is about.
    pub fn labels(&self) -> &'static [&'static str] {
        match self.source {
            CpuTotal => &["cpu"],
            PageFaults => &["failure_type", "scope"],
            Disk(..) | Layer(_) => &["device"],
            DiskByOperation => &["device", "major", "minor", "operation"],
            Network(_) => &["interface"],
            OpenFilesLimit => &["ulimit"],
            _ => &[],
        }
    }
}

const fn series(name: &'static str, source: Source, help: &'static str) -> Series {
    Series { name, help, source }
}

/// The kernel's USER_HZ, which is the same on every architecture that Kubernetes runs on.
const TICKS: u64 = 100;
const NANOS: u64 = 1_000_000_000;
/// The file in which cgroup v1 counts the bytes moved to and from each disk.
pub(super) const DISK_BYTES: &str = "blkio.throttle.io_service_bytes_recursive";
const DISK_OPERATIONS: &str = "blkio.throttle.io_serviced_recursive";

/// Every series that is reported.
pub const CATALOGUE: &[Series] = &[
    // Times
    series(
        "last_seen",
        Now,
        "When it was last looked at, in Unix seconds",
    ),
    series(
        "creation_time_seconds",
        Created,
        "When it was created, in Unix seconds",
    ),
    series(
        "start_time_seconds",
        Started,
        "When it started, in Unix seconds",
    ),
    // CPU
    series(
        "spec_cpu_period",
        CpuPeriod,
        "The period of its CPU quota, in microseconds",
    ),
    series(
        "spec_cpu_quota",
        CpuQuota,
        "The microseconds of CPU that it may use in each period",
    ),
    series("spec_cpu_shares", CpuShares, "Its CPU shares"),
    series("cpu_usage_seconds_total", CpuTotal, "CPU time"),
    series(
        "cpu_user_seconds_total",
        Seconds("cpuacct.stat user", TICKS, "cpu.stat user_usec"),
        "CPU time in user mode",
    ),
    series(
        "cpu_system_seconds_total",
        Seconds("cpuacct.stat system", TICKS, "cpu.stat system_usec"),
        "CPU time in the kernel",
    ),
    series(
        "cpu_cfs_periods_total",
        Figure("cpu.stat nr_periods", "cpu.stat nr_periods"),
        "Quota periods in which it ran",
    ),
    series(
        "cpu_cfs_throttled_periods_total",
        Figure("cpu.stat nr_throttled", "cpu.stat nr_throttled"),
        "Periods in which it used up its quota",
    ),
    series(
        "cpu_cfs_throttled_seconds_total",
        Seconds("cpu.stat throttled_time", NANOS, "cpu.stat throttled_usec"),
        "Time spent waiting for more quota",
    ),
    series(
        "cpu_cfs_burst_periods_total",
        Figure("cpu.stat nr_bursts", "cpu.stat nr_bursts"),
        "Periods in which it ran over its quota",
    ),
    series(
        "cpu_cfs_burst_seconds_total",
        Seconds("cpu.stat burst_time", NANOS, "cpu.stat burst_usec"),
        "CPU time over its quota",
    ),
    // Memory
    series(
        "spec_memory_limit_bytes",
        Limit("memory.limit_in_bytes", "memory.max"),
        "Its memory limit",
    ),
    series(
        "spec_memory_swap_limit_bytes",
        Limit("memory.memsw.limit_in_bytes", "memory.swap.max"),
        "Its limit on swap, and on cgroup v1 memory with it",
    ),
    series(
        "spec_memory_reservation_limit_bytes",
        Limit("memory.soft_limit_in_bytes", "memory.min"),
        "The memory reserved for it",
    ),
    series(
        "memory_usage_bytes",
        Figure("memory.usage_in_bytes", "memory.current"),
        "Memory, cached files included",
    ),
    series(
        "memory_max_usage_bytes",
        Figure("memory.max_usage_in_bytes", "memory.peak"),
        "The most memory that it has had",
    ),
    series(
        "memory_working_set_bytes",
        WorkingSet,
        "Memory without inactive file pages",
    ),
    series(
        "memory_rss",
        Figure("memory.stat total_rss", "memory.stat anon"),
        "Anonymous memory, in bytes",
    ),
    series(
        "memory_cache",
        Figure("memory.stat total_cache", "memory.stat file"),
        "Cached files, in bytes",
    ),
    series(
        "memory_mapped_file",
        Figure("memory.stat total_mapped_file", "memory.stat file_mapped"),
        "Mapped files, in bytes",
    ),
    series(
        "memory_kernel_usage",
        Figure("memory.kmem.usage_in_bytes", "memory.stat kernel"),
        "Kernel memory, in bytes",
    ),
    series(
        "memory_swap",
        Figure("memory.stat total_swap", "memory.swap.current"),
        "Swap, in bytes",
    ),
    series(
        "memory_total_active_file_bytes",
        Figure("memory.stat total_active_file", "memory.stat active_file"),
        "File pages used lately",
    ),
    series(
        "memory_total_inactive_file_bytes",
        Figure(
            "memory.stat total_inactive_file",
            "memory.stat inactive_file",
        ),
        "File pages not used lately",
    ),
    series(
        "memory_file_dirty_bytes",
        Figure("memory.stat total_dirty", "memory.stat file_dirty"),
        "File pages waiting to be written",
    ),
    series(
        "memory_file_writeback_bytes",
        Figure("memory.stat total_writeback", "memory.stat file_writeback"),
        "File pages being written",
    ),
    series(
        "memory_pgscan_total",
        Figure("memory.stat total_pgscan", "memory.stat pgscan"),
        "Pages looked at for reclaim",
    ),
    series(
        "memory_pgsteal_total",
        Figure("memory.stat total_pgsteal", "memory.stat pgsteal"),
        "Pages reclaimed",
    ),
    series(
        "memory_workingset_refault_file_total",
        Figure(
            "memory.stat total_workingset_refault_file",
            "memory.stat workingset_refault_file",
        ),
        "Reclaimed file pages that were needed again",
    ),
    series(
        "memory_workingset_refault_anon_total",
        Figure(
            "memory.stat total_workingset_refault_anon",
            "memory.stat workingset_refault_anon",
        ),
        "Swapped pages that were needed again",
    ),
    series("memory_failures_total", PageFaults, "Page faults"),
    series(
        "memory_failcnt",
        Figure("memory.failcnt", "memory.events max"),
        "Times that it reached its memory limit",
    ),
    series(
        "memory_events_max_total",
        Figure("memory.failcnt", "memory.events max"),
        "Times that it reached its memory limit",
    ),
    series(
        "memory_events_high_total",
        Figure("", "memory.events high"),
        "Times that it was slowed down at memory.high",
    ),
    series(
        "oom_events_total",
        Figure("memory.oom_control oom_kill", "memory.events oom_kill"),
        "Processes killed for lack of memory",
    ),
    // Pressure
    series(
        "pressure_cpu_waiting_seconds_total",
        Stalls("cpu", "some"),
        "Time in which some tasks waited for CPU",
    ),
    series(
        "pressure_cpu_stalled_seconds_total",
        Stalls("cpu", "full"),
        "Time in which all tasks waited for CPU",
    ),
    series(
        "pressure_memory_waiting_seconds_total",
        Stalls("memory", "some"),
        "Time in which some tasks waited for memory",
    ),
    series(
        "pressure_memory_stalled_seconds_total",
        Stalls("memory", "full"),
        "Time in which all tasks waited for memory",
    ),
    series(
        "pressure_io_waiting_seconds_total",
        Stalls("io", "some"),
        "Time in which some tasks waited for I/O",
    ),
    series(
        "pressure_io_stalled_seconds_total",
        Stalls("io", "full"),
        "Time in which all tasks waited for I/O",
    ),
    // Filesystems and disks
    series(
        "fs_usage_bytes",
        Layer(|used, _| used),
        "The size of its writable layer",
    ),
    series(
        "fs_limit_bytes",
        Layer(|_, fs| fs.f_blocks * fs.f_frsize),
        "The size of the filesystem that has that layer",
    ),
    series(
        "fs_inodes_total",
        Layer(|_, fs| fs.f_files),
        "The inodes of that filesystem",
    ),
    series(
        "fs_inodes_free",
        Layer(|_, fs| fs.f_ffree),
        "The free inodes of that filesystem",
    ),
    series(
        "fs_reads_bytes_total",
        Disk(DISK_BYTES, "Read", "rbytes"),
        "Bytes read from a disk",
    ),
    series(
        "fs_writes_bytes_total",
        Disk(DISK_BYTES, "Write", "wbytes"),
        "Bytes written to a disk",
    ),
    series(
        "fs_reads_total",
        Disk(DISK_OPERATIONS, "Read", "rios"),
        "Reads from a disk",
    ),
    series(
        "fs_writes_total",
        Disk(DISK_OPERATIONS, "Write", "wios"),
        "Writes to a disk",
    ),
    series(
        "blkio_device_usage_total",
        DiskByOperation,
        "Bytes moved, by disk and operation",
    ),
    // Network
    series(
        "network_receive_bytes_total",
        Network(|link| link.received.bytes),
        "Bytes received",
    ),
    series(
        "network_receive_packets_total",
        Network(|link| link.received.packets),
        "Packets received",
    ),
    series(
        "network_receive_errors_total",
        Network(|link| link.received.errors),
        "Errors in receiving",
    ),
    series(
        "network_receive_packets_dropped_total",
        Network(|link| link.received.dropped),
        "Packets dropped on their way in",
    ),
    series(
        "network_transmit_bytes_total",
        Network(|link| link.sent.bytes),
        "Bytes sent",
    ),
    series(
        "network_transmit_packets_total",
        Network(|link| link.sent.packets),
        "Packets sent",
    ),
    series(
        "network_transmit_errors_total",
        Network(|link| link.sent.errors),
        "Errors in sending",
    ),
    series(
        "network_transmit_packets_dropped_total",
        Network(|link| link.sent.dropped),
        "Packets dropped on their way out",
    ),
    // Processes
    series("processes", Processes, "Processes"),
    series("threads", Figure("pids.current", "pids.current"), "Threads"),
    series(
        "threads_max",
        Limit("pids.max", "pids.max"),
        "Its limit on threads",
    ),
    series("file_descriptors", Descriptors, "Open descriptors"),
    series("sockets", Sockets, "Open sockets"),
    series(
        "ulimits_soft",
        OpenFilesLimit,
        "A soft limit of its first process",
    ),
];
