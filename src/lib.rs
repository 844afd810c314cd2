//! nacelle's daemon and command line. `docs/architecture.md` is the map.

mod admin;
pub mod cli;
mod cri;
mod daemon;
mod flavour;
#[doc(hidden)]
pub mod fuzzing;
mod grpc;
mod image;
mod launch;
mod network;
mod pod;
mod rootless;
mod spec;
mod stream;
mod support;
