//! Loads a cgroup's device filter.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use super::check;

/// One eBPF instruction, laid out as `struct bpf_insn`.
#[repr(C)]
#[derive(Clone, Copy, PartialEq)]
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

/// A device filter that the kernel has verified. Any number of cgroups can share it.
pub struct DeviceFilter(OwnedFd);

impl DeviceFilter {
    /// Has the kernel verify and compile `program`.
    pub fn load(program: &[Instruction]) -> io::Result<Self> {
        const PROG_LOAD: libc::c_int = 5;
        const PROG_TYPE_CGROUP_DEVICE: u32 = 15;

        #[repr(C, align(8))]
        struct Load {
            kind: u32,
            count: u32,
            instructions: u64,
            licence: u64,
        }
        let load = Load {
            kind: PROG_TYPE_CGROUP_DEVICE,
            count: program.len().try_into().map_err(io::Error::other)?,
            instructions: program.as_ptr().expose_provenance() as u64,
            licence: c"Apache-2.0".as_ptr().expose_provenance() as u64,
        };
        // SAFETY: `load` is a prefix of union bpf_attr, and the kernel only reads it and the two
        // live buffers that it names. The call returns a new descriptor, which nothing else owns.
        unsafe {
            let fd = libc::syscall(libc::SYS_bpf, PROG_LOAD, &raw const load, size_of::<Load>());
            Ok(Self(OwnedFd::from_raw_fd(to_raw_fd(fd)?)))
        }
    }

    /// Opens the filter that has this [`id`](Self::id).
    pub fn open(id: u32) -> io::Result<Self> {
        const PROG_GET_FD_BY_ID: libc::c_int = 13;
        // SAFETY: `id` is a prefix of union bpf_attr, and the kernel only reads it. The call
        // returns a new descriptor, which nothing else owns.
        unsafe {
            let fd = libc::syscall(
                libc::SYS_bpf,
                PROG_GET_FD_BY_ID,
                &raw const id,
                size_of::<u32>(),
            );
            Ok(Self(OwnedFd::from_raw_fd(to_raw_fd(fd)?)))
        }
    }

    /// Returns the kernel's number for the filter. The kernel counts through 2^31 of them before it
    /// uses one again.
    pub fn id(&self) -> io::Result<u32> {
        let facts = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", self.0.as_raw_fd()))?;
        let id = facts.lines().find_map(|line| line.strip_prefix("prog_id:"));
        id.unwrap_or_default()
            .trim()
            .parse()
            .map_err(io::Error::other)
    }

    /// Attaches the filter to a v2 cgroup for as long as the cgroup exists. The filters of its
    /// ancestors and descendants apply as well.
    pub fn attach(&self, cgroup: BorrowedFd<'_>) -> io::Result<()> {
        const PROG_ATTACH: libc::c_int = 8;
        const CGROUP_DEVICE: u32 = 6;
        const ALLOW_MULTI: u32 = 2;

        #[repr(C, align(8))]
        struct Attach {
            target: libc::c_int,
            program: libc::c_int,
            kind: u32,
            flags: u32,
        }
        let attach = Attach {
            target: cgroup.as_raw_fd(),
            program: self.0.as_raw_fd(),
            kind: CGROUP_DEVICE,
            flags: ALLOW_MULTI,
        };
        // SAFETY: `attach` is a prefix of union bpf_attr without pointers, and the kernel only
        // reads it.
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
}

fn to_raw_fd(result: libc::c_long) -> io::Result<RawFd> {
    check(result)?.try_into().map_err(io::Error::other)
}
