//! Project quotas, with which XFS and ext4 limit what is stored below some directories.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::ioctl::{Getter, Opcode, Setter, ioctl, opcode};

use super::check;

const PROJECT_QUOTA: u32 = 2;
const GET_QUOTA: u32 = 0x80_0007;
const SET_QUOTA: u32 = 0x80_0008;
/// The kernel's `Q_XGETQSTATV`.
const GET_STATE: u32 = 0x5808;
/// The unit of a limit, in bytes.
const BLOCK: u64 = 1024;

/// The kernel's `struct fsxattr`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Attributes {
    flags: u32,
    extent_size: u32,
    extents: u32,
    project: u32,
    rest: [u32; 3],
}

/// The kernel's `struct if_dqblk`.
#[repr(C, align(8))]
#[derive(Default)]
struct Entry {
    hard_block_limit: u64,
    soft_block_limit: u64,
    bytes: u64,
    hard_inode_limit: u64,
    soft_inode_limit: u64,
    inodes: u64,
    grace_times: [u64; 2],
    valid_fields: u32,
}

/// The kernel's `struct fs_quota_statv`.
#[repr(C, align(8))]
struct State {
    version: i8,
    padding: u8,
    flags: u16,
    rest: [u32; 39],
}

/// What a project's files take up.
#[derive(Clone, Copy, Default)]
pub struct Used {
    /// The bytes of their blocks.
    pub bytes: u64,
    /// Their number.
    pub inodes: u64,
}

/// Puts a directory in a project, together with all that is created in it later.
pub fn set_project(dir: BorrowedFd<'_>, project: u32) -> io::Result<()> {
    const GET: Opcode = opcode::read::<Attributes>(b'X', 31);
    const SET: Opcode = opcode::write::<Attributes>(b'X', 32);
    const INHERIT_PROJECT: u32 = 0x200;

    // SAFETY: FS_IOC_FSGETXATTR fills in a whole `struct fsxattr`.
    let mut attributes = unsafe { ioctl(dir, Getter::<GET, Attributes>::new()) }?;
    attributes.flags |= INHERIT_PROJECT;
    attributes.project = project;
    // SAFETY: FS_IOC_FSSETXATTR only reads a `struct fsxattr`.
    Ok(unsafe { ioctl(dir, Setter::<SET, Attributes>::new(attributes)) }?)
}

/// Returns whether the filesystem that `file` is on enforces project quotas.
pub fn is_enforced(file: BorrowedFd<'_>) -> io::Result<bool> {
    const PROJECTS_ENFORCED: u16 = 1 << 5;

    let mut state = State {
        version: 1,
        padding: 0,
        flags: 0,
        rest: [0; 39],
    };
    // SAFETY: this command takes a `struct fs_quota_statv`.
    unsafe { control(file, GET_STATE, 0, &mut state) }?;
    Ok(state.flags & PROJECTS_ENFORCED != 0)
}

/// Returns what a project uses on the filesystem that `file` is on.
pub fn used(file: BorrowedFd<'_>, project: u32) -> io::Result<Used> {
    let mut entry = Entry::default();
    // SAFETY: this command takes a `struct if_dqblk`.
    match unsafe { control(file, GET_QUOTA, project, &mut entry) } {
        // XFS has no entry for a project that has neither files nor limits.
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        outcome => outcome?,
    }
    Ok(Used {
        bytes: entry.bytes,
        inodes: entry.inodes,
    })
}

/// Limits a project on the filesystem that `file` is on. A limit of zero is none.
pub fn set_limit(file: BorrowedFd<'_>, project: u32, bytes: u64) -> io::Result<()> {
    const BLOCK_LIMITS: u32 = 1;
    const INODE_LIMITS: u32 = 4;

    let mut entry = Entry {
        hard_block_limit: bytes.div_ceil(BLOCK),
        // Empty files take no block, but could use up the inodes of the filesystem.
        hard_inode_limit: bytes.div_ceil(BLOCK),
        valid_fields: BLOCK_LIMITS | INODE_LIMITS,
        ..Entry::default()
    };
    // SAFETY: this command takes a `struct if_dqblk`.
    unsafe { control(file, SET_QUOTA, project, &mut entry) }
}

/// Calls quotactl_fd(2), which Linux has had since 5.14.
///
/// # Safety
///
/// `T` must be the struct that `command` reads or writes.
unsafe fn control<T>(file: BorrowedFd<'_>, command: u32, id: u32, data: &mut T) -> io::Result<()> {
    /// The call has this number on every architecture that nacelle is built for.
    const QUOTACTL_FD: libc::c_long = 443;

    let command = command << 8 | PROJECT_QUOTA;
    // SAFETY: the caller has chosen the struct that the kernel expects at this address.
    check(unsafe { libc::syscall(QUOTACTL_FD, file.as_raw_fd(), command, id, &raw mut *data) })?;
    Ok(())
}
