//! Cases that run on nacelle and on containerd, and must see the same. `lab::twin` says how.

mod authority;
mod calls;
mod cni;
mod execs;
mod formats;
mod generated;
mod layers;
mod mounts;
mod processes;
mod programs;
mod programs_in_vm;
mod registry;
