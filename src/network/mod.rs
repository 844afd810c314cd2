//! A pod's network: a namespace, and what the CNI plugins put in it.

mod cni;
pub mod devices;
pub mod namespace;
pub mod own_bridge;
mod shape;
mod slirp;

pub use cni::{Attachment, Cni, PodFacts, ROOT_SEARCH_PATH};
pub use shape::Shape;
