//! The filesystems in memory that an app asks for.

use std::path::Path;

use anyhow::Result;
use oci_spec::runtime::Mount;
use protocol::bail_with_code;

use super::mounts::{clean, mount};
use crate::request::Tmpfs;

/// Docker's defaults. Of two options that conflict, the later wins.
const DEFAULTS: [&str; 3] = ["nosuid", "nodev", "noexec"];
const FLAGS: [&str; 8] = [
    "ro", "rw", "exec", "noexec", "suid", "nosuid", "dev", "nodev",
];
const SETTINGS: [&str; 5] = ["size", "mode", "uid", "gid", "nr_inodes"];

/// Checks a tmpfs in the request, and returns its mount.
pub fn to_mount(asked: &Tmpfs) -> Result<Mount> {
    let destination = clean(&asked.destination);
    if destination == Path::new("/") || destination.starts_with("/proc") {
        bail_with_code!(InvalidArgument, "a tmpfs cannot go there");
    }

    let mut options = Vec::from(DEFAULTS);
    for option in &asked.options {
        let is_known = match option.split_once('=') {
            Some((name, _)) => SETTINGS.contains(&name),
            None => FLAGS.contains(&option.as_str()),
        };
        if !is_known {
            bail_with_code!(
                InvalidArgument,
                "the option {option:?} is not one of {}, {}=",
                FLAGS.join(", "),
                SETTINGS.join("=, ")
            );
        }
        options.push(option);
    }
    Ok(mount(destination, "tmpfs", "tmpfs", &options))
}
