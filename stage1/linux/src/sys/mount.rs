//! Changes a mount's attributes, with mount_setattr(2).

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use rustix::mount::{MountAttrFlags, MountPropagationFlags};

use super::check;

/// A change to a mount's attributes, laid out as `struct mount_attr`.
#[repr(C)]
#[derive(Default)]
pub struct Change {
    set: u64,
    clear: u64,
    propagation: u64,
    user_namespace: u64,
}

impl Change {
    /// Returns a change that turns the flags in `set` on, and those in `clear` off.
    pub fn flags(set: MountAttrFlags, clear: MountAttrFlags) -> Self {
        Self {
            set: set.bits().into(),
            clear: clear.bits().into(),
            ..Self::default()
        }
    }

    /// Returns a change that makes a mount read-only.
    pub fn read_only() -> Self {
        Self::flags(MountAttrFlags::MOUNT_ATTR_RDONLY, MountAttrFlags::empty())
    }

    /// Returns a change that maps the files' owners through a user namespace, which must stay open
    /// until the change is applied.
    pub fn idmap(namespace: BorrowedFd<'_>) -> Self {
        Self {
            user_namespace: namespace.as_raw_fd().unsigned_abs().into(),
            ..Self::flags(MountAttrFlags::MOUNT_ATTR_IDMAP, MountAttrFlags::empty())
        }
    }

    /// Returns a change that sets how mounts propagate.
    pub fn propagation(propagation: MountPropagationFlags) -> Self {
        Self {
            propagation: propagation.bits().into(),
            ..Self::default()
        }
    }

    /// Changes the top mount alone.
    pub fn apply(&self, mount: impl AsFd) -> io::Result<()> {
        self.call(mount, libc::AT_EMPTY_PATH)
    }

    /// Changes the top mount and every mount below it.
    pub fn apply_recursively(&self, mount: impl AsFd) -> io::Result<()> {
        self.call(mount, libc::AT_EMPTY_PATH | libc::AT_RECURSIVE)
    }

    fn call(&self, mount: impl AsFd, flags: libc::c_int) -> io::Result<()> {
        let fd = mount.as_fd().as_raw_fd();
        // SAFETY: `Self` has the layout of struct mount_attr, and the kernel only reads it and the
        // empty path.
        let result = unsafe {
            libc::syscall(
                libc::SYS_mount_setattr,
                fd,
                c"".as_ptr(),
                flags,
                &raw const *self,
                size_of::<Self>(),
            )
        };
        check(result)?;
        Ok(())
    }
}
