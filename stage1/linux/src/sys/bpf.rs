//! Loads a cgroup's device filter.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use super::check;

/// One eBPF instruction, laid out as `struct bpf_insn`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Instruction {
    code: u8,
    registers: u8,
    offset: i16,
    immediate: i32,
}

impl Instruction {
    /// Encodes an instruction. `destination` and `source` are the numbers of registers.
    pub const fn new(code: u8, destination: u8, source: u8, offset: i16, immediate: i32) -> Self {
        // The two registers are C bit fields, whose order follows the byte order.
        let registers = if cfg!(target_endian = "little") {
            source << 4 | destination
        } else {
            destination << 4 | source
        };
        Self {
            code,
            registers,
            offset,
            immediate,
        }
    }
}

/// Attaches `program` to a v2 cgroup for as long as the cgroup exists. The filters of its ancestors
/// and descendants apply as well.
pub fn attach_device_filter(cgroup: BorrowedFd<'_>, program: &[Instruction]) -> io::Result<()> {
    const PROG_LOAD: libc::c_int = 5;
    const PROG_ATTACH: libc::c_int = 8;
    const PROG_TYPE_CGROUP_DEVICE: u32 = 15;
    const CGROUP_DEVICE: u32 = 6;
    const ALLOW_MULTI: u32 = 2;

    #[repr(C, align(8))]
    struct Load {
        kind: u32,
        count: u32,
        instructions: u64,
        licence: u64,
    }
    #[repr(C, align(8))]
    struct Attach {
        target: libc::c_int,
        program: libc::c_int,
        kind: u32,
        flags: u32,
    }

    let load = Load {
        kind: PROG_TYPE_CGROUP_DEVICE,
        count: program.len().try_into().map_err(io::Error::other)?,
        instructions: program.as_ptr().expose_provenance() as u64,
        licence: c"Apache-2.0".as_ptr().expose_provenance() as u64,
    };
    // SAFETY: `load` is a prefix of union bpf_attr, and the kernel only reads it and the two live
    // buffers that it names.
    let fd = check(unsafe {
        libc::syscall(libc::SYS_bpf, PROG_LOAD, &raw const load, size_of::<Load>())
    })?;
    // SAFETY: the call above has just created this descriptor, and nothing else owns it.
    let loaded = unsafe { OwnedFd::from_raw_fd(fd.try_into().map_err(io::Error::other)?) };

    let attach = Attach {
        target: cgroup.as_raw_fd(),
        program: loaded.as_raw_fd(),
        kind: CGROUP_DEVICE,
        flags: ALLOW_MULTI,
    };
    // SAFETY: `attach` is a prefix of union bpf_attr without pointers, and the kernel only reads
    // it.
    check(unsafe {
        libc::syscall(
            libc::SYS_bpf,
            PROG_ATTACH,
            &raw const attach,
            size_of::<Attach>(),
        )
    })?;
    Ok(())
}
