//! Hands the part of cgroup v2 that is below one cgroup to a user.

use std::fs;
use std::os::unix::fs::chown;

use anyhow::{Context, Result};
use protocol::error::OrAbsent;

use super::Cgroup;

/// The kernel's list of the files that are safe to hand over. No limit is among them.
const SAFE_FILES: &str = "/sys/kernel/cgroup/delegate";

impl Cgroup {
    /// Lets a user create cgroups below this one, and move its processes among them. This cgroup's
    /// own limits stay with their owner.
    pub fn delegate_to(&self, uid: u32, gid: u32) -> Result<()> {
        let dir = self.dir_in(self.v2().context("cgroup v2 is not mounted")?);
        let names = fs::read_to_string(SAFE_FILES).with_context(|| format!("read {SAFE_FILES}"))?;

        for name in names.lines().chain(["."]) {
            // A controller's file is missing if that controller is not enabled.
            chown(dir.join(name), Some(uid), Some(gid))
                .or_absent()
                .with_context(|| format!("give {} to the user {uid}", dir.join(name).display()))?;
        }
        Ok(())
    }
}
