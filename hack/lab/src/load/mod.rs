//! The loads that could stall a node or kill a pod. The behaviour tests and the chaos run share
//! them.

pub mod files;
pub mod metrics;
pub mod pods;
pub mod pulls;
