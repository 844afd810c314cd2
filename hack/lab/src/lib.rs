//! What nacelle's tests, benchmark and demonstration share. It knows the runtime only through its sockets and files.
//!
//! Its helpers panic with a message where a test would have to unwrap.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

pub mod chaos;
pub mod cli;
pub mod client;
pub mod cluster;
pub mod debian;
pub mod flavour;
pub mod image;
#[cfg(test)]
mod layout;
pub mod leftovers;
pub mod log;
pub mod node;
pub mod registry;
pub mod request;
pub mod rootless;
pub mod runtime;
pub mod shell;
pub mod standalone;
pub mod standins;
pub mod twin;

#[allow(clippy::all, reason = "generated")]
pub mod api {
    tonic::include_proto!("runtime.v1");
}

pub use client::Cri;
pub use node::{Init, Node, in_node};
pub use shell::{eventually, sh};
pub use tonic::{Code, Request, Status};
