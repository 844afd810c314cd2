//! Behaviour tests, one file for each topic. Each runs in a node of its own, and knows the daemon by its sockets alone.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod bad_input;
mod cgroups;
mod confinement;
mod crictl;
mod exec_sync;
mod images;
mod kubelet;
mod lifecycle;
mod logs;
mod network;
mod protocol;
mod registries;
mod restart;
mod systemd;
mod volumes;
