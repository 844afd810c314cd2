//! The third stage of building a bundle, which checks the final spec.
//!
//! A spec passes only if the app that a stage1 would start from it is the app that it describes.

mod fields;
mod fixed;
mod paths;
mod users;

use anyhow::Result;
use oci_spec::runtime::Spec;

use super::Request;

/// Fails, and names the field, if the spec has something that is invalid or cannot be honoured.
pub fn check(spec: &Spec, request: &Request<'_>) -> Result<()> {
    fields::check(spec)?;
    fixed::check(spec, request)?;
    paths::check(spec)?;
    users::check(spec)
}
