//! Thaws processes that somebody has frozen through cgroup v1.
//!
//! nacelle freezes nothing itself. But SIGKILL does not end a process that the v1 freezer holds, so
//! a pod that a tool left frozen could never be stopped. Cgroup v2 has no such problem.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use cgroups_rs::FreezerState;
use cgroups_rs::fs::freezer::FreezerController;
use linux::cgroup::Cgroup;

use crate::support::disk;

/// A process that outlasts SIGKILL by this long may be frozen.
pub const THAW_AFTER: Duration = Duration::from_millis(200);

/// Thaws a cgroup and all those below it. This blocks.
pub fn thaw(cgroup: &Cgroup) -> Result<()> {
    for hierarchy in cgroup.hierarchies() {
        if hierarchy.controllers.iter().any(|name| name == "freezer") {
            thaw_tree(cgroup.dir_in(hierarchy), Path::new(&hierarchy.mount_point))?;
        }
    }
    Ok(())
}

fn thaw_tree(top: PathBuf, mount_point: &Path) -> Result<()> {
    let mut pending = vec![top];
    while let Some(dir) = pending.pop() {
        let freezer = FreezerController::new(dir.clone(), mount_point.into(), false);
        // The state cannot be read if the cgroup has just been removed.
        let Ok(state) = freezer.state() else {
            continue;
        };
        if !matches!(state, FreezerState::Thawed) {
            freezer
                .thaw()
                .with_context(|| format!("thaw {}", dir.display()))?;
        }

        let entries = disk::list(&dir)?;
        pending.extend(entries.into_iter().filter(|entry| entry.is_dir()));
    }
    Ok(())
}
