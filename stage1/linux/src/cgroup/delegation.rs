//! Hands a part of cgroup v2 to an app.
//!
//! The app gets a child of its cgroup, and not the cgroup itself. `nsdelegate` does not keep the
//! host's root user from changing the limits of a cgroup that it can see, because that user can make
//! another cgroup namespace. The limits that count are therefore out of the app's sight.

use std::fs;
use std::os::unix::fs::chown;

use anyhow::{Context, Result};
use protocol::error::OrAbsent;

use super::{Cgroup, enable_controllers, write};

/// The kernel's list of the files that are safe to hand over. No limit is among them.
const SAFE_FILES: &str = "/sys/kernel/cgroup/delegate";
/// The bounds of an app's tree of cgroups. A node has only 65,535 IDs for memory cgroups.
const BOUNDS: [(&str, &str); 2] = [
    ("cgroup.max.descendants", "1024"),
    ("cgroup.max.depth", "32"),
];

impl Cgroup {
    /// Returns the child that [`Self::delegate_to`] hands over.
    pub fn delegated(&self) -> Self {
        self.child("delegated")
    }

    /// Creates a child of this cgroup, and returns it. The user may create cgroups below that, and
    /// move its processes among them.
    pub fn delegate_to(&self, uid: u32, gid: u32) -> Result<Self> {
        let v2 = self.v2().context("cgroup v2 is not mounted")?;
        let own_dir = self.dir_in(v2);
        for (name, value) in BOUNDS {
            let file = own_dir.join(name);
            write(&file, value).with_context(|| format!("set {}", file.display()))?;
        }
        enable_controllers(&own_dir);

        let child = self.delegated();
        child.create_v2()?;
        let names = fs::read_to_string(SAFE_FILES).with_context(|| format!("read {SAFE_FILES}"))?;
        for name in names.lines().chain(["."]) {
            let file = child.dir_in(v2).join(name);
            // A controller's file is missing if that controller is not enabled.
            chown(&file, Some(uid), Some(gid))
                .or_absent()
                .with_context(|| format!("give {} to the user {uid}", file.display()))?;
        }
        Ok(child)
    }
}
