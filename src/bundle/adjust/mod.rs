//! The second stage of building a bundle, in which adjusters change the base spec.
//!
//! An adjuster changes nothing but the spec. The later stages check its changes, and pass them on
//! to the stage1.

pub mod cdi;
pub mod unprivileged;

use anyhow::Result;
use oci_spec::runtime::Spec;

use super::{Builder, Request};

type Adjuster = fn(&Builder, &Request<'_>, &mut Spec) -> Result<()>;

/// The adjusters, in the order in which they run. `unprivileged` must stay last, because it turns
/// the device nodes that the others have added into mounts.
const ADJUSTERS: &[Adjuster] = &[cdi::inject, unprivileged::adapt];

/// Runs every adjuster on the spec.
pub fn apply(builder: &Builder, request: &Request<'_>, spec: &mut Spec) -> Result<()> {
    for adjust in ADJUSTERS {
        adjust(builder, request, spec)?;
    }
    Ok(())
}
