//! Sets how the calling thread gets processors, disks and memory nodes.

use std::io;

use super::check;

/// The first version of the kernel's `struct sched_attr`, without its size.
#[derive(Default)]
pub struct Scheduling {
    /// One of the `SCHED_*` policies.
    pub policy: u32,
    /// A set of `SCHED_FLAG_*` bits.
    pub flags: u64,
    /// The nice value, for the policies that share processors fairly.
    pub nice: i32,
    /// The priority, for the real-time policies.
    pub priority: u32,
    /// The runtime, deadline and period in nanoseconds, for `SCHED_DEADLINE`.
    pub times: [u64; 3],
}

/// Sets the caller's scheduling policy, with sched_setattr(2).
pub fn set_scheduling(scheduling: &Scheduling) -> io::Result<()> {
    const SIZE: u32 = 48;
    const { assert!(size_of::<libc::sched_attr>() == SIZE as usize) };

    let [sched_runtime, sched_deadline, sched_period] = scheduling.times;
    let attributes = libc::sched_attr {
        size: SIZE,
        sched_policy: scheduling.policy,
        sched_flags: scheduling.flags,
        sched_nice: scheduling.nice,
        sched_priority: scheduling.priority,
        sched_runtime,
        sched_deadline,
        sched_period,
    };
    // SAFETY: the kernel reads `size` bytes, which is the size of the struct.
    check(unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0) })?;
    Ok(())
}

/// Sets the caller's class and level for disk I/O, with ioprio_set(2).
pub fn set_io_priority(class: u16, level: u16) -> io::Result<()> {
    const WHO_PROCESS: libc::c_int = 1;
    const CLASS_SHIFT: u32 = 13;

    let priority = libc::c_int::from(class) << CLASS_SHIFT | libc::c_int::from(level);
    // SAFETY: the call takes integers and touches no memory.
    check(unsafe { libc::syscall(libc::SYS_ioprio_set, WHO_PROCESS, 0, priority) })?;
    Ok(())
}

/// The number of memory nodes that Linux can be built for.
pub const MAX_MEMORY_NODES: usize = 1024;

/// Sets the caller's memory policy, with set_mempolicy(2). `mode` includes the flags, and each of
/// `nodes` must be below [`MAX_MEMORY_NODES`].
pub fn set_memory_policy(mode: i32, nodes: &[usize]) -> io::Result<()> {
    const WORD_BITS: usize = libc::c_ulong::BITS as usize;

    let mut mask: [libc::c_ulong; MAX_MEMORY_NODES / WORD_BITS] = Default::default();
    for node in nodes {
        let word = mask.get_mut(node / WORD_BITS);
        *word.ok_or(io::ErrorKind::InvalidInput)? |= 1 << (node % WORD_BITS);
    }
    let bits_plus_one = MAX_MEMORY_NODES + 1;
    // SAFETY: the kernel reads one bit fewer than it is told, which is the length of the mask.
    check(unsafe { libc::syscall(libc::SYS_set_mempolicy, mode, mask.as_ptr(), bits_plus_one) })?;
    Ok(())
}
