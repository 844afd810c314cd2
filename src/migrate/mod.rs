//! Translates containerd's or CRI-O's settings into nacelle's.
//!
//! A runtime's files are read into a [`Source`]. Its translation takes the settings that carry over
//! out of that, and puts their equivalents into a [`Plan`]. Each setting that is left gets a remark,
//! unless its value is harmless. By default that means false, zero or empty.

mod apply;
mod containerd;
mod crio;
mod handlers;
mod nri;
mod plan;
mod rules;
mod source;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

pub use self::plan::{Effect, Plan};
use self::source::Source;

const CONTAINERD_FILES: [&str; 3] = [
    "/etc/containerd/config.toml",
    "/var/lib/rancher/k3s/agent/etc/containerd/config.toml",
    "/var/lib/rancher/rke2/agent/etc/containerd/config.toml",
];
const CRIO_FILE: &str = "/etc/crio/crio.conf";

/// Reads the settings in `file`, or in the usual places, and works out what to add to nacelle's
/// `config_file`. This changes nothing.
pub fn plan(file: Option<PathBuf>, config_file: &Path) -> Result<Plan> {
    let file = match file {
        Some(file) => Some(file),
        None => find_usual_file()?,
    };
    let mut plan = Plan::new(std::path::absolute(config_file)?);
    match file {
        Some(file) if crio::is_its_file(&file)? => crio::translate(crio::read(&file)?, &mut plan)?,
        Some(file) => containerd::translate(containerd::read(&file)?, &mut plan)?,
        // containerd needs no file.
        None => containerd::translate(Source::default(), &mut plan)?,
    }
    // Both runtimes have this layout, and some of the node's agents may depend on it.
    plan.set("cgroup-layout", "flat");
    plan.remarks.sort_by_key(|remark| remark.effect);
    Ok(plan)
}

fn find_usual_file() -> Result<Option<PathBuf>> {
    let mut found = Vec::from(CONTAINERD_FILES);
    found.retain(|file| Path::new(file).exists());
    if Path::new(CRIO_FILE).exists() || crio::drop_in_dir(Path::new(CRIO_FILE)).exists() {
        found.push(CRIO_FILE);
    }
    if found.len() > 1 {
        bail!("name the file to read, which may be {}", found.join(" or "));
    }
    Ok(found.pop().map(PathBuf::from))
}
