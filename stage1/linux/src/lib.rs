//! The kernel interfaces that nacelle's daemon and supervisor use.
//!
//! All of the project's `unsafe` code is in [`sys`]. Elsewhere, use `rustix` for system calls, and
//! `nix` only for epoll, timers and rlimits, and for what `rustix` lacks.

#![warn(missing_docs)]

pub mod cgroup;
pub mod cpio;
pub mod inode;
pub mod memory_nodes;
pub mod mount_table;
pub mod mounts;
pub mod netlink;
pub mod oom;
pub mod paths;
pub mod poller;
pub mod resctrl;
pub mod selinux;
#[allow(unsafe_code)]
pub mod sys;
pub mod users;
