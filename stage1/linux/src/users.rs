//! A pod's user namespace. The supervisor stays outside it; helpers enter it last, when the host's work is done.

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

/// Whether our own root is no real one. The first call needs `/proc`.
pub fn is_rootless() -> bool {
    static ANSWER: LazyLock<bool> = LazyLock::new(|| {
        fs::read_to_string("/proc/self/uid_map")
            .is_ok_and(|map| !map.split_whitespace().eq(["0", "0", "4294967295"]))
    });
    *ANSWER
}

/// Makes the top of a detached tree show its files' owners as the same IDs inside `namespace`. The mounts below it were
/// not asked for, so the namespace's root gets no power over their files.
pub fn idmap(tree: &OwnedFd, namespace: impl AsFd) -> io::Result<()> {
    Change::idmap(namespace.as_fd()).apply(tree)
}

pub struct UserNamespace {
    namespace: File,
    /// The host's IDs for the namespace's root.
    pub map: IdMap,
}

impl UserNamespace {
    pub fn owning(network: &File, map: IdMap) -> Result<Self> {
        Ok(Self {
            namespace: owner_of(network).context("find the pod's user namespace")?,
            map,
        })
    }

    /// The caller keeps its IDs on the host, which are nobody's inside, and loses all power outside.
    pub fn enter(&self) -> Result<()> {
        setns(&self.namespace, CloneFlags::CLONE_NEWUSER)
            .context("enter the pod's user namespace")?;
        Ok(nix::sys::prctl::set_dumpable(false)?)
    }

    /// Gives a file that we have made to the namespace's root.
    pub fn hand_over(&self, file: impl AsFd) -> io::Result<()> {
        let (uid, gid) = (
            rustix::fs::Uid::from_raw(self.map.uid),
            rustix::fs::Gid::from_raw(self.map.gid),
        );
        Ok(rustix::fs::chownat(
            file,
            "",
            Some(uid),
            Some(gid),
            rustix::fs::AtFlags::EMPTY_PATH,
        )?)
    }

    /// For a process that has entered.
    pub fn become_root(&self) -> Result<()> {
        let (uid, gid) = (Uid::from_raw(0), Gid::from_raw(0));
        let assume = setgroups(&[])
            .and_then(|()| setresgid(gid, gid, gid))
            .and_then(|()| setresuid(uid, uid, uid));
        assume
            .and_then(|()| nix::sys::prctl::set_dumpable(false))
            .context("become the pod's root")
    }
}

impl AsFd for UserNamespace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.namespace.as_fd()
    }
}
