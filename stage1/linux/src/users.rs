//! Enters a pod's user namespace, and maps files into it. The supervisor stays outside. Helpers
//! enter it last, when their work on the host is done.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::LazyLock;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, setns};
use nix::unistd::{Gid, Uid, setgroups, setresgid, setresuid};
use protocol::IdMap;

use crate::sys::mount::Change;
use crate::sys::namespace::owner_of;

/// Returns whether this process is in a user namespace, where root is not the host's root. The
/// first call needs `/proc`.
pub fn is_rootless() -> bool {
    static ANSWER: LazyLock<bool> = LazyLock::new(|| {
        fs::read_to_string("/proc/self/uid_map")
            .is_ok_and(|map| !map.split_whitespace().eq(["0", "0", "4294967295"]))
    });
    *ANSWER
}

/// Makes the top mount of a detached tree show its files' owners as the same IDs inside
/// `namespace`. The mounts below it were not asked for, so the namespace's root gets no power over
/// their files.
pub fn idmap(tree: &OwnedFd, namespace: impl AsFd) -> io::Result<()> {
    Change::idmap(namespace.as_fd()).apply(tree)
}

/// A handle on a pod's user namespace.
pub struct UserNamespace {
    namespace: File,
    /// The host's IDs for the namespace's root.
    pub map: IdMap,
}

impl UserNamespace {
    /// Opens the user namespace that owns the network namespace `network`.
    pub fn owning(network: &File, map: IdMap) -> Result<Self> {
        Ok(Self {
            namespace: owner_of(network).context("find the pod's user namespace")?,
            map,
        })
    }

    /// Moves this process into the namespace. It keeps its host IDs, which belong to nobody inside,
    /// and loses all privileges outside.
    pub fn enter(&self) -> Result<()> {
        setns(&self.namespace, CloneFlags::CLONE_NEWUSER)
            .context("enter the pod's user namespace")?;
        Ok(nix::sys::prctl::set_dumpable(false)?)
    }

    /// Makes the namespace's root the owner of a file that this process has created.
    pub fn give_to_root(&self, file: impl AsFd) -> io::Result<()> {
        let uid = rustix::fs::Uid::from_raw(self.map.uid);
        let gid = rustix::fs::Gid::from_raw(self.map.gid);
        Ok(rustix::fs::chownat(
            file,
            "",
            Some(uid),
            Some(gid),
            rustix::fs::AtFlags::EMPTY_PATH,
        )?)
    }

    /// Takes on the IDs of the namespace's root. The process must have entered the namespace.
    pub fn become_root(&self) -> Result<()> {
        set_root_ids().context("become the pod's root")
    }
}

fn set_root_ids() -> nix::Result<()> {
    let uid = Uid::from_raw(0);
    let gid = Gid::from_raw(0);
    setgroups(&[])?;
    setresgid(gid, gid, gid)?;
    setresuid(uid, uid, uid)?;
    nix::sys::prctl::set_dumpable(false)
}

impl AsFd for UserNamespace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.namespace.as_fd()
    }
}
