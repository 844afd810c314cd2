//! The code that nacelle's tests, benchmark and demonstration share. It uses a runtime only through
//! that runtime's sockets and files.
//!
//! Its functions panic when something goes wrong, so that a test need not unwrap their results.
//! Those whose names begin with `try_` return the error instead.

#![warn(missing_docs)]
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

pub mod chaos;
pub mod cli;
pub mod client;
pub mod cluster;
pub mod collector;
pub mod debian;
pub mod flavour;
pub mod image;
pub mod inject;
pub mod kubeadm;
#[cfg(test)]
mod layout;
pub mod leftovers;
#[cfg(test)]
mod links;
pub mod load;
pub mod log;
pub mod node;
pub mod nri;
pub mod registry;
pub mod request;
pub mod rootless;
pub mod runtime;
pub mod shell;
pub mod standalone;
pub mod standins;
pub mod stream;
pub mod twin;

/// The messages and clients of CRI, generated from `proto/cri.proto`.
#[allow(missing_docs, clippy::all, reason = "generated")]
pub mod api {
    tonic::include_proto!("runtime.v1");
}

pub use client::Cri;
pub use node::{Init, Node, in_node};
pub use shell::{eventually, sh};
pub use tonic::{Code, Request, Status};
