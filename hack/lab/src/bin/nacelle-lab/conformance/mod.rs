//! Runs Kubernetes' own test suites, unmodified.

pub mod kubernetes;
pub mod node;
mod report;
mod results;
pub mod serial;
