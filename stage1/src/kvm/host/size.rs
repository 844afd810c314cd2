//! Chooses how much memory and how many processors a guest gets, and how far it can grow.

use anyhow::Result;
use linux::cgroup::Cgroup;
use protocol::{Pod, PodSize, bail_with_code};

use super::options::Options;

/// The memory that the guest's kernel and init need, beyond what the apps may use. Another 64th of
/// the apps' memory is added for page tables.
const KERNEL_MIB: u64 = 128;
/// Memory is added and taken in multiples of this, which suits every kernel's virtio-mem driver.
const STEP_MIB: u64 = 4;
/// Linux uses only whole blocks of this size of the range that memory is added in.
const BLOCK_MIB: u64 = 128;
// Room to grow costs every guest a little memory, so by default it is bounded on large nodes.
const DEFAULT_MAX_ADDED_MIB: u64 = 64 << 10;
const DEFAULT_MAX_CPUS: u64 = 16;

/// A guest's memory and processors.
#[derive(Clone, Copy, PartialEq, Debug)]
pub struct Size {
    pub memory_mib: u64,
    pub cpus: u64,
}

/// The sizes that one guest can have.
#[derive(Clone, Copy)]
pub struct Sizes {
    pub boot: Size,
    pub max: Size,
    min_cpus: u64,
}

impl Sizes {
    /// Returns the sizes of a guest with these options, whose pod has no limits.
    pub fn without_limits(options: &Options) -> Self {
        let boot = Size {
            memory_mib: options.memory_mib,
            cpus: options.cpus,
        };
        Self::starting_at(boot, options)
    }

    /// Returns the sizes of a pod's guest. `cgroup` is the pod's own.
    pub fn of(pod: &Pod, cgroup: &Cgroup, options: &Options) -> Self {
        // The pod's limit is the sum over those apps that have one. kubelet limits the pod's cgroup
        // only if all of them do.
        let all_apps_are_limited = cgroup
            .parent()
            .memory_usage()
            .is_ok_and(|memory| memory.limit.is_some());

        let limit = pod.memory_limit >> 20;
        let mut memory_mib = limit + KERNEL_MIB + limit / 64;
        if limit == 0 {
            memory_mib = options.memory_mib;
        } else if !all_apps_are_limited {
            memory_mib = memory_mib.max(options.memory_mib);
        }
        let cpus = pod.millicpus.div_ceil(1000).max(options.cpus);
        Self::starting_at(Size { memory_mib, cpus }, options)
    }

    fn starting_at(boot: Size, options: &Options) -> Self {
        let mut max = boot;
        if cfg!(target_arch = "x86_64") {
            let added_mib = options
                .max_added_memory_mib
                .unwrap_or_else(|| node_memory_mib().min(DEFAULT_MAX_ADDED_MIB));
            let cpus = options
                .max_cpus
                .unwrap_or_else(|| node_cpus().min(DEFAULT_MAX_CPUS));
            max.memory_mib += added_mib.next_multiple_of(BLOCK_MIB);
            max.cpus = cpus.max(boot.cpus);
        }
        Self {
            boot,
            max,
            min_cpus: options.cpus,
        }
    }

    /// Returns the size for a pod's new limits. Fails if the guest cannot have it.
    pub fn for_limits(&self, limits: PodSize, present: Size) -> Result<Size> {
        let mut size = present;
        if limits.memory_limit != 0 {
            size.memory_mib = self.memory_for(limits.memory_limit >> 20);
        }
        if limits.millicpus != 0 {
            size.cpus = limits.millicpus.div_ceil(1000).max(self.min_cpus);
        }
        if limits.only_grow {
            size.memory_mib = size.memory_mib.max(present.memory_mib);
            size.cpus = size.cpus.max(present.cpus);
        }

        let Size { memory_mib, cpus } = self.max;
        for (needed, max, unit, key) in [
            (
                size.memory_mib,
                memory_mib,
                "MiB of memory",
                "max-added-memory-mib",
            ),
            (size.cpus, cpus, "processors", "max-cpus"),
        ] {
            if needed <= max {
                continue;
            }
            let reason = if cfg!(target_arch = "x86_64") {
                format!("see the flavour's option {key}")
            } else {
                "only on x86-64 can a guest outgrow the size that it has booted with".into()
            };
            bail_with_code!(
                FailedPrecondition,
                "the guest would need {needed} {unit}, and can have at most {max}; {reason}"
            );
        }
        Ok(size)
    }

    fn memory_for(&self, limit_mib: u64) -> u64 {
        let boot = self.boot.memory_mib;
        let needed = limit_mib + KERNEL_MIB + limit_mib / 64;
        if needed >= boot {
            return boot + (needed - boot).next_multiple_of(STEP_MIB);
        }
        // The kernel keeps its tables for all of the memory that it has booted with.
        (limit_mib + KERNEL_MIB + boot / 64).min(boot)
    }
}

fn node_memory_mib() -> u64 {
    let info = rustix::system::sysinfo();
    (info.totalram * u64::from(info.mem_unit)) >> 20
}

/// Counts the node's processors, including those that the pod's cgroup is kept from for now.
fn node_cpus() -> u64 {
    let text = std::fs::read_to_string("/proc/stat").unwrap_or_default();
    let lines = text.lines().filter(|line| line.starts_with("cpu"));
    // The first line has the sums.
    lines.skip(1).count() as u64
}
