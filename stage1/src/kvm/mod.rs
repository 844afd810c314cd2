//! The engine of the `kvm` flavour, which runs a pod's apps in a virtual machine.
//!
//! `host` starts QEMU and passes the supervisor's commands over a serial port. `guest` is the machine's init, which
//! carries them out with the engine of the `ns` flavour. The host checks everything that the guest sends back.

pub mod guest;
pub mod host;
pub mod messages;
mod serial;
