//! Cases that run on nacelle and on containerd, and must see the same. `lab::twin` says how.

mod calls;
mod cni;
mod formats;
mod layers;
mod processes;
mod programs;
mod registry;
