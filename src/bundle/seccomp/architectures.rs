//! The architectures that a filter can tell apart, and the system calls that libseccomp may be too
//! old to know.

use std::ops::RangeInclusive;

use anyhow::{Context, Result};
use libseccomp::ScmpArch;

/// An x32 program has x86-64's architecture, and sets this bit in each call's number.
pub const X32_BIT: u32 = 0x4000_0000;

/// Since Linux 5.1, a new call has the same number on every architecture. These are such calls, in
/// the order of their numbers from `FIRST_COMMON`.
const COMMON_CALLS: &str = "
    pidfd_send_signal io_uring_setup io_uring_enter io_uring_register open_tree move_mount fsopen
    fsconfig fsmount fspick pidfd_open clone3 close_range openat2 pidfd_getfd faccessat2
    process_madvise epoll_pwait2 mount_setattr quotactl_fd landlock_create_ruleset
    landlock_add_rule landlock_restrict_self memfd_secret process_mrelease futex_waitv
    set_mempolicy_home_node cachestat fchmodat2 map_shadow_stack futex_wake futex_wait
    futex_requeue statmount listmount lsm_get_self_attr lsm_set_self_attr lsm_list_modules mseal
    setxattrat getxattrat listxattrat removexattrat open_tree_attr file_getattr file_setattr
    listns rseq_slice_yield";
const FIRST_COMMON: u32 = 424;

/// Parses a name such as `SCMP_ARCH_X86_64`.
pub fn parse(name: &str) -> Result<ScmpArch> {
    name.parse()
        .ok()
        .with_context(|| format!("there is no architecture {name:?}"))
}

/// Returns whether a name such as `SCMP_ARCH_X86_64` is that of this machine's architecture.
pub fn is_native(name: &str) -> bool {
    name.parse().ok() == Some(ScmpArch::native())
}

/// Returns the number of a recent call, which is the same on every architecture.
pub fn common_number(call: &str) -> Option<u32> {
    let mut calls = COMMON_CALLS.split_whitespace().zip(FIRST_COMMON..);
    calls
        .find(|(name, _)| *name == call)
        .map(|(_, number)| number)
}

/// Returns what a filter recognises an architecture's calls by: the kernel's `AUDIT_ARCH_*` value,
/// and the range of their numbers.
pub fn identify(architecture: ScmpArch) -> Option<(u32, RangeInclusive<u32>)> {
    const ALL: RangeInclusive<u32> = 0..=u32::MAX;
    Some(match architecture {
        ScmpArch::X8664 => (0xc000_003e, 0..=X32_BIT - 1),
        ScmpArch::X32 => (0xc000_003e, X32_BIT..=u32::MAX),
        ScmpArch::X86 => (0x4000_0003, ALL),
        ScmpArch::Aarch64 => (0xc000_00b7, ALL),
        // ARM's private calls have numbers above this range.
        ScmpArch::Arm => (0x4000_0028, 0..=0xe_ffff),
        ScmpArch::Ppc => (0x0000_0014, ALL),
        ScmpArch::Ppc64 => (0x8000_0015, ALL),
        ScmpArch::Ppc64Le => (0xc000_0015, ALL),
        ScmpArch::S390 => (0x0000_0016, ALL),
        ScmpArch::S390X => (0x8000_0016, ALL),
        ScmpArch::Riscv64 => (0xc000_00f3, ALL),
        ScmpArch::Loongarch64 => (0xc000_0102, ALL),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use libseccomp::ScmpSyscall;

    use super::*;

    #[test]
    fn the_common_numbers_are_those_of_libseccomp() {
        for name in COMMON_CALLS.split_whitespace() {
            if let Ok(call) = ScmpSyscall::from_name_by_arch(name, ScmpArch::X8664) {
                assert_eq!(
                    common_number(name),
                    u32::try_from(i32::from(call)).ok(),
                    "{name}"
                );
            }
        }
        assert_eq!(common_number("mseal"), Some(462));
    }
}
