//! The program that runs in a pod's unit.
//!
//! The supervisor answers the daemon and keeps the apps' status files, and iottymux turns the apps' output into logs.
//! An [`engine::Engine`] runs the processes: `ns` in namespaces on the host, and `kvm` in a virtual machine. Both run
//! them on a root that `assemble` builds. The whole program is one thread, so it may fork.
//!
//! A flavour from outside this project can pass an engine of its own to [`run`], and so reuse the supervisor and
//! iottymux. `examples/audit_flavour.rs` does that.

#![warn(missing_docs)]

mod assemble;
pub mod builtin;
pub mod engine;
#[doc(hidden)]
pub mod fuzzing;
mod iottymux;
mod kvm;
mod ns;
mod supervisor;

pub use assemble::MAX_LAYERS;
pub use kvm::guest::{modprobe, modules as guest_modules, run as run_guest};
pub use kvm::host::{Accelerator, Options as MachineOptions};
pub use supervisor::run;
