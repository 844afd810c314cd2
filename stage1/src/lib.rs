//! The program that runs in a pod's unit, and the pieces of it that the daemon shares.
//!
//! The supervisor answers the daemon and keeps the apps' status files. iottymux turns their output into logs. The
//! engine confines their processes, on a root that `assemble` builds. All of it is one thread, so it may fork.

mod assemble;
pub mod cgroup;
mod connection;
pub mod cpio;
mod engine;
pub mod error;
#[doc(hidden)]
pub mod fuzzing;
pub mod inode;
mod iottymux;
mod mount_table;
pub mod mounts;
pub mod netlink;
pub mod oci;
pub mod paths;
mod poller;
pub mod protocol;
pub mod resctrl;
mod supervisor;
#[allow(unsafe_code)]
pub mod sys;
pub mod users;

pub use assemble::MAX_LAYERS;
pub use engine::guest::{MODULES as GUEST_MODULES, modprobe, run as run_guest};
pub use engine::{Accelerator, MachineOptions, check_options};
pub use supervisor::run;
