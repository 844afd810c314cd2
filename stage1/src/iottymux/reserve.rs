//! Keeps a log on a tmpfs from counting against its pod's memory.
//!
//! A page of a tmpfs is charged to the cgroup that first allocates it, and stays until its file is
//! deleted. So a pod that wrote its own log there would run out of memory. Instead, the pages just
//! past the end of the file are allocated from a cgroup outside the pod, with fallocate(2), and the
//! supervisor then writes into them as it would into any file.

use std::fs::File;
use std::os::fd::AsFd;

use anyhow::{Context, Result, bail};
use linux::cgroup::Cgroup;
use linux::sys::process::{self, Spawn};
use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};
use nix::sys::wait::{WaitStatus, waitpid};
use protocol::error::warn;
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;

/// The cgroup that is charged for the logs of all pods. It is at the top of what the supervisor's
/// user may manage, and it stays, so that it needs nothing from the daemon.
const LOGS_CGROUP: &str = "nacelle.logs";
/// A quarter of a file's length is reserved beyond what is needed, within these bounds. A quiet
/// app then wastes little of the tmpfs, and a busy one seldom waits.
const MIN_SPARE: u64 = 16 << 10;
const MAX_SPARE: u64 = 1 << 20;

/// The pages that are allocated past the end of one log file.
pub struct Reserve {
    file: File,
    /// The supervisor's cgroup, in the memory controller's hierarchy alone.
    own_cgroup: Cgroup,
    /// The file's length before the last write.
    last_length: u64,
    /// The offset up to which pages have been allocated.
    end: u64,
    has_warned: bool,
}

impl Reserve {
    /// Returns an empty reserve, or `None` if `file` is not on a tmpfs or the pod's memory is not
    /// accounted.
    pub fn for_file(file: &File, own_cgroup: &Cgroup) -> Option<Self> {
        if fstatfs(file).ok()?.filesystem_type() != TMPFS_MAGIC {
            return None;
        }
        Some(Self {
            own_cgroup: own_cgroup.only_for("memory")?,
            file: file.try_clone().ok()?,
            last_length: 0,
            end: 0,
            has_warned: false,
        })
    }

    /// Makes sure of the pages for appending `count` bytes. After a failure, which is logged once,
    /// the pod is charged for them.
    pub fn prepare_for(&mut self, count: usize) {
        let Ok(length) = self.file.metadata().map(|metadata| metadata.len()) else {
            return;
        };
        // A file that has not grown may have no reserve. Either the tmpfs was full, or the file was
        // rotated by truncating it, which also frees what lies past its end.
        let has_grown = length > self.last_length;
        self.last_length = length;
        let needed = length + count as u64;
        if needed <= self.end && has_grown {
            return;
        }

        self.end = needed + (length / 4).clamp(MIN_SPARE, MAX_SPARE);
        if let Err(error) = self.allocate_outside_pod(length)
            && !self.has_warned
        {
            self.has_warned = true;
            warn(&error.context("keep a log on a tmpfs out of the pod's memory"));
        }
    }

    /// Allocates the pages from `start` to the reserve's end, as far as the tmpfs has room.
    fn allocate_outside_pod(&self, start: u64) -> Result<()> {
        let filesystem = rustix::fs::fstatvfs(&self.file)?;
        let mut length = self.end - start;
        // A tmpfs without a limit reports no blocks at all.
        if filesystem.f_blocks > 0 {
            length = length.min(filesystem.f_bavail * filesystem.f_frsize);
        }
        if length == 0 {
            return Ok(());
        }

        let allocate = || fallocate(&self.file, FallocateFlags::KEEP_SIZE, start, length);
        let logs_cgroup = self.own_cgroup.highest_writable().child(LOGS_CGROUP);
        if logs_cgroup.is_unified() {
            return run_in_child(&logs_cgroup, allocate);
        }

        // On cgroup v1, a process can leave its memory cgroup and stay in all its others.
        logs_cgroup.enter_v1()?;
        let allocated = allocate();
        self.own_cgroup.enter_v1()?;
        allocated.context("allocate its pages")
    }
}

impl Drop for Reserve {
    /// Frees the pages that were never written.
    fn drop(&mut self) {
        if let Ok(metadata) = self.file.metadata() {
            // A failure is ignored, since the pages go with the file anyway.
            let _ = self.file.set_len(metadata.len());
        }
    }
}

/// Runs `allocate` in a child that is born in the v2 `cgroup`, and waits for it. The supervisor
/// cannot go there itself, as it would leave its unit.
fn run_in_child(cgroup: &Cgroup, allocate: impl FnOnce() -> rustix::io::Result<()>) -> Result<()> {
    let dir = cgroup.create_v2()?;
    let options = Spawn {
        cgroup: dir.as_ref().map(AsFd::as_fd),
        ..Spawn::default()
    };
    let child = process::spawn(options, |_| match allocate() {
        Ok(()) => 0,
        Err(errno) => errno.raw_os_error(),
    });

    match waitpid(child.context("fork a helper")?, None)? {
        WaitStatus::Exited(_, 0) => Ok(()),
        WaitStatus::Exited(_, errno) => {
            Err(Errno::from_raw_os_error(errno)).context("allocate its pages")
        }
        _ => bail!("the helper was killed"),
    }
}
