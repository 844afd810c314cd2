//! Cases that run on nacelle and on containerd, and must observe the same on both. `lab::twin`
//! explains how they run.

mod authority;
mod calls;
mod cni;
mod execs;
mod formats;
mod generated;
mod layers;
mod mounts;
mod nri;
mod processes;
mod programs;
mod programs_in_vm;
mod registry;
