//! nacelle's daemon and command line. `docs/architecture.md` is the map.

#![warn(missing_docs)]

mod admin;
mod bundle;
pub mod cli;
mod containerd;
mod cri;
mod daemon;
mod flavour;
#[doc(hidden)]
pub mod fuzzing;
mod grpc;
mod image;
mod launch;
mod length_limits;
mod migrate;
mod network;
mod nri;
mod pod;
mod request;
mod rootless;
mod services;
mod stream;
mod support;

// The tests confine a thread of their own in this way, and try to get out.
#[doc(hidden)]
pub use image::unpacker::{confine_to, mount_read_only};
