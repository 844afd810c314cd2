//! The second stage of building a bundle, in which adjusters change the base spec.
//!
//! An adjuster changes the spec, and `plugin` keeps the draft's limits and mounts in step.
//! The later stages check the changes, and pass them on to the stage1. The order is `cdi`, `hooks`,
//! `plugin` for each NRI plugin, and `unprivileged`. That one must stay last, because it turns the
//! device nodes that the others have added into mounts.

pub mod cdi;
pub mod hooks;
pub mod plugin;
pub mod unprivileged;
