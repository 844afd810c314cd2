//! Runs Kubernetes' own test suites, unmodified.

mod image_list;
pub mod kubernetes;
pub mod node;
mod report;
mod results;
pub mod serial;
