//! nacelle's daemon and command line. `docs/architecture.md` is the map.
//!
//! Dependencies point down this list: `cli`, `daemon`, `cri`, `stream`, `pod`, `spec`, `image`, `network`, `launch`, `support`.

pub mod cli;
mod cri;
mod daemon;
mod image;
mod launch;
mod network;
mod pod;
mod spec;
mod stream;
mod support;
