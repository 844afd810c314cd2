//! Behaviour tests, one file for each topic. Each runs in a node of its own, and knows the daemon by its sockets alone.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod bad_input;
mod cdi;
mod cgroups;
mod cli;
mod cli_images;
mod confinement;
mod crictl;
mod exec_sync;
mod faults;
mod flavours;
mod formats;
mod images;
mod kernels;
mod kubectl;
mod kubelet;
mod kvm;
mod layers;
mod lifecycle;
mod limits;
mod logs;
mod monitoring;
mod network;
mod observing;
mod operating;
mod parsers;
mod protocol;
mod pulls;
mod registries;
mod restart;
mod rootless;
mod streams;
mod systemd;
mod twin;
mod user_namespaces;
mod volumes;
